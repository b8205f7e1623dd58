"""The decoding kernel with no GPU: what its compile shows, and its own PTX, executed."""

import functools
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig, backends
from anchor_jax.bench.measure import memory_of
from anchor_jax.bench.random_weights import LLAMA_8B
from anchor_jax.core.mask import Mask
from anchor_jax.core.scoring import Scoring
from anchor_jax.models import KVCache, Llama, parallel
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.runtime import cache
from anchor_jax.models.runtime.decoding import decode_step
from anchor_jax.models.runtime.prefill import prefill_step
from anchor_jax.models.runtime.sampling import Sampling
from anchor_jax.models.weights import checkpoint
from anchor_jax.op.decoding import attend_to_cache
from anchor_jax.op.dense import dense_attention
from anchor_jax.testing.few_rows import LAYER, Problem
from anchor_jax.testing.verify import relative_error
from tests import deviceless, executor, support
from tests.deviceless import HLO_ALONE, KERNELS_ALONE, run_apart
from tests.executor.compiler import compile_kernel

Array = jax.ShapeDtypeStruct
MIB, LONG = 2**20, 131072
gpu = functools.cache(executor.Gpu)

# With 700 keys there are three splits of 256. The first sequence fills them, the second leaves two
# empty, and the third has ended.
ONE_ROW = Problem(jnp.bfloat16, 128, 1, ((690, 691), (4, 5), (300, 300)))
# Two strips, the second cut short; a row's heads lie in both. The second sequence needs only one.
FEATURED = Problem(
    *(jnp.float16, 64, 30, ((640, 670), (3, 9))),
    **{"heads": 6, "cuts": (5, 77, 655), "window": 590, "cap": 5.0, "has_sink_logits": True},
)


def driver(name, backend=None):
    return gpu(name).driver(backend or ("mosaic" if name == "H100" else "mosaic_mma"))


def launches(name):
    return {kernel: counts["launches"] for kernel, counts in gpu(name).counts.items()}


@deviceless.needs_compiler
class ExecutedTest(parameterized.TestCase):
    """The executor raises at a race, a deadlock or a bad address."""

    def run_on(self, name, problem, backend=None):
        gpu(name).counts.clear()
        problem.verify(driver(name, backend))
        self.assertEqual(launches(name), {"anchor_decode": 1})
        self.assertEqual(gpu(name).last["anchor_decode"][0].spilled_bytes, 0)
        return gpu(name).counts["anchor_decode"]

    @parameterized.parameters(*deviceless.GPUS)
    def test_a_ragged_batch_with_empty_splits(self, name):
        counts = self.run_on(name, ONE_ROW)
        self.assertEqual(gpu(name).last["anchor_decode"][0].grid, (3 * 3 * 2, 1, 1))
        # For each KV head: a strip of queries in the four splits that have keys, and twelve tiles.
        self.assertEqual(counts["bytes gathered"], 2 * (4 + 2 * (11 + 1)) * 64 * 256)

    @parameterized.parameters("H100", "A100")
    @pytest.mark.oldest_jax
    def test_several_rows_with_every_feature(self, name):
        self.run_on(name, FEATURED)

    @parameterized.parameters("L4", "B200", "RTX 5090")
    def test_several_rows_with_every_feature_on_other_gpus(self, name):
        self.run_on(name, FEATURED)

    @parameterized.parameters(
        ("H100", "mosaic", 96), ("H100", "mosaic", 256), ("H100", "mosaic_mma", 32),
        ("L4", "mosaic_mma", 16), ("L4", "mosaic_mma", 96), ("L4", "mosaic_mma", 256),
    )  # fmt: skip
    def test_other_head_sizes(self, name, backend, head_dim):
        problem = Problem(jnp.bfloat16, head_dim, 5, ((300, 305),), 1, 1, capacity=305)
        self.run_on(name, problem, backend)

    def test_a_window_costs_what_it_attends(self):
        problem = Problem(jnp.bfloat16, 64, 1, ((4000, 4001),), 2, 1, 4096, window=127)
        self.assertEqual(self.run_on("H100", problem)["bytes gathered"], (1 + 2 * 2) * 64 * 128)

    def test_a_layer_or_a_length_outside_the_cache_reads_nothing_outside_it(self):
        query, held, _, mask, scoring = ONE_ROW.arguments
        attend = jax.jit(functools.partial(attend_to_cache, implementation=driver("H100")))
        beyond = Mask(np.int32([5000, -9, 699]), np.int32([5001, -8, 2**30]))
        for layer in (-1, 2):
            jax.block_until_ready(attend(query, held, layer, beyond, scoring))
        ONE_ROW.verify_output(attend(query, held, 7, mask, scoring))

    def test_keys_past_4_gib(self):
        """The cache is zeros that the system never has to find memory for."""
        random, length = np.random.default_rng(0), 2**23 + 100
        query = np.asarray(jnp.bfloat16(random.normal(size=(1, 1, 1, 128))))
        store = np.zeros((2, 1, length, 1, 128), jnp.bfloat16)
        store[1, 0, -50:] = random.normal(size=(50, 1, 128))
        bounds = np.int32([[[length - 50] * 64, [length] * 64]])
        arrays = (query, store, store, np.int32([1]), bounds)
        with deviceless.gpus("H100"):
            it = backends.named("mosaic").configured()
        settings = {"reach": 50, "scale": 0.1, "cap": None, "options": it.options}
        attend = functools.partial(it.kernels.attend_in_splits, **settings)
        kernel, _ = compile_kernel("H100", attend, *(Array(x.shape, x.dtype) for x in arrays))
        weighted, top, total = (np.zeros(x, np.float32) for x in (128, 64, 64))
        executor.Machine(kernel).launch([*arrays, weighted, top, total])

        keys = np.float32(store[1, 0, -50:, 0])
        want = jax.nn.softmax(0.1 * keys @ np.float32(query.ravel())) @ keys
        self.assertLess(relative_error(weighted / total[0], want), 1e-2)

    def test_dense_attention_keeps_a_nan_in_its_segment(self):
        query, held, _, mask, scoring = FEATURED.arguments
        values = held.values.copy()
        values[LAYER, 0, 650] = np.nan  # The rows from 655 on are another segment's.
        attend = jax.jit(dense_attention, static_argnums=4)
        gpu("H100").counts.clear()
        clean, spoilt = (
            np.float32(attend(query, held.keys, x, mask, driver("H100"), scoring, LAYER))
            for x in (held.values, values)
        )
        self.assertEqual(launches("H100"), {"anchor_decode": 2})
        FEATURED.verify_output(clean)
        clean[0, 10:15] = np.nan
        np.testing.assert_array_equal(spoilt[0], clean[0])


def tiny_model(attention, implementation, mesh=None):
    """Two layers, with head size 16."""
    config = LlamaConfig.from_dict(support.TINY | {"head_dim": 16})
    random, weights = np.random.default_rng(0), {}
    for name, x in checkpoint.abstract(config, jnp.bfloat16, mesh).items():
        noise = ("norm" in name) + random.normal(size=x.shape) / math.sqrt(x.shape[-1])
        weights[name] = jax.device_put(noise.astype(x.dtype), x.sharding)
    return Llama(config, weights, attention, implementation=implementation, mesh=mesh)


def step_on_a_mesh():
    """The error of a decoding step whose heads and cache are both split, and its launches."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("sequence", "model"))
    tokens, found = support.random_tokens(2, 41), []
    is_real = np.arange(40) < np.array([[40], [7]])  # The second has no key in the second share.
    _, held = tiny_model(None, "xla", mesh).prefill(tokens[:, :40], mask=is_real, max_length=64)
    for implementation in (driver("L4"), "xla"):
        model = tiny_model(None, implementation, mesh)
        found.append(
            prefill_step(model, tokens[:, 40:], np.int32([1, 1]), held.copy(), "decode")[0]
        )
    return relative_error(*map(np.asarray, found)), launches("L4")


@deviceless.needs_compiler
class ModelTest(absltest.TestCase):
    def test_a_follow_up_and_a_decoding_step_use_the_kernel(self):
        tokens, found = support.random_tokens(1, 330), []
        _, held = tiny_model(None, "xla").prefill(tokens[:, :300], max_length=384)
        gpu("L4").counts.clear()
        for implementation in (driver("L4"), "xla"):
            model = tiny_model(AnchorConfig(), implementation)
            first, longer = model.prefill(tokens[:, 300:329], cache=held.copy())
            second, _ = prefill_step(model, tokens[:, 329:], np.int32([1]), longer, "decode")
            found.append(np.concatenate([first, second]))
        self.assertEqual(launches("L4"), {"anchor_decode": 2 * 2})
        self.assertLess(relative_error(*found), 2e-2)

    def test_a_mesh_that_splits_the_heads_and_the_cache(self):
        (error, counts), _ = support.finish(support.start(step_on_a_mesh, JAX_NUM_CPU_DEVICES="4"))
        self.assertEqual(counts, {"anchor_decode": 2 * 4})
        self.assertLess(error, 2e-2)


def kernels_for(name, backend, head_dims):
    """A decoded token, and a prompt's last block with a soft cap, at 128k."""
    with deviceless.gpus(name) as (device,):
        for head_dim, (rows, cap) in itertools.product(head_dims, ((1, None), (128, 30.0))):
            store = Array((2, 1, LONG, 8, head_dim), jnp.bfloat16)
            query, one = Array((1, rows, 32, head_dim), jnp.bfloat16), Array((1,), jnp.int32)
            attend = functools.partial(attend_to_cache, implementation=backend)
            given = (KVCache(store, store, one), Array((), jnp.int32), Mask(one, one))
            deviceless.compile_on(device, attend, query, *given, Scoring(0.1, cap))


def llama_8b_for(call, implementation, ways, shares):
    """The temporaries and the HLO of a call on a cache of 128k tokens, compiled for H100s."""
    config = LlamaConfig.from_dict(LLAMA_8B)
    with deviceless.gpus("H100", ways * shares) as devices:
        mesh = jax.sharding.Mesh(devices.reshape(shares, ways), ("sequence", "model"))
        placed = functools.partial(jax.NamedSharding, mesh)

        def whole(*shape, dtype=jnp.int32):
            return Array(shape, dtype, sharding=placed(jax.P()))

        shape, spec = cache.shape_for(config, 1, LONG), parallel.cache_specs(mesh).keys
        held = KVCache(*[Array(shape, jnp.bfloat16, sharding=placed(spec))] * 2, whole(1))
        weights = checkpoint.abstract(config, jnp.bfloat16, mesh)
        model = Llama(config, weights, None, implementation, mesh if mesh.size > 1 else None)
        if call == "decode":
            sampling = jax.eval_shape(Sampling.checked)
            sampling = jax.tree.map(lambda x: whole(dtype=x.dtype), sampling)
            lowered = decode_step.lower(model, whole(1), whole(1), held, sampling, whole())
        else:
            lowered = prefill_step.lower(model, whole(1, 64), whole(1), held, "continue")
        compiled = lowered.compile()
    return memory_of(compiled)["temporary_bytes"], compiled.as_text()


def dense_for(dtype, rows):
    """The HLO of rows that continue 8k tokens."""
    query, key = (Array((1, n, heads, 128), dtype) for n, heads in ((rows, 4), (8192, 2)))
    with deviceless.gpus("H100") as (device,):
        mask = Mask(*[Array((1,), jnp.int32)] * 2)
        return deviceless.compile_on(device, dense_attention, query, key, key, mask).as_text()


def fallbacks_for():
    """The HLO of calls that get no kernel: heads that the compiler splits, and float32."""
    with deviceless.gpus("H100", 2) as devices:
        placed = functools.partial(jax.NamedSharding, jax.sharding.Mesh(devices, "heads"))

        def by_head(*shape):
            spec = jax.P(*[None] * (len(shape) - 1), "heads")
            return Array((*shape, 128), jnp.bfloat16, sharding=placed(spec))

        store = by_head(2, 2, LONG, 2)
        one, layer = (Array(x, jnp.int32, sharding=placed(jax.P())) for x in ((2,), ()))
        given = (by_head(2, 1, 4), KVCache(store, store, one), layer)
        decoded = [
            jax.jit(attend_to_cache).lower(*given, mask, Scoring(0.1)).compile().as_text()
            for mask in (Mask(one, one), Mask(one, one, None, 1000))
        ]
    return [*decoded, dense_for(jnp.float32, 64), dense_for(jnp.float32, 1024)]


def waits_for_the_host(hlo):
    """Its conditionals, and its loops whose length is not known, but for those of sampling."""
    lines = (x for x in hlo.splitlines() if re.search(r" (while|conditional)\(", x))
    return [x for x in lines if "known_trip_count" not in x and "jit(sample)" not in x]


def kernels_in(hlo):
    return re.findall(r'custom_call_target="mosaic_gpu.*?anchor_([a-z]+)', hlo)


def makers_of(hlo, sizes):
    """The operations, in fusions or not, that give an array of one of these sizes."""
    found = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", hlo)
    return {kind for shape, kind in found if math.prod(map(int, shape.split(","))) in sizes}


@deviceless.needs_compiler
class CompileTest(parameterized.TestCase):
    @parameterized.parameters(
        ("H100", "mosaic", "sm_90a"),
        ("H100", "mosaic_mma", "sm_90a"),
        ("A100", "mosaic_mma", "sm_80"),
        ("L4", "mosaic_mma", "sm_89"),
        ("B200", "mosaic_mma", "sm_100a"),
        ("RTX 5090", "mosaic_mma", "sm_120a"),
    )
    def test_the_widest_heads_do_not_spill(self, name, backend, architecture):
        sizes = (128, 256)  # `ExecutedTest` sees to the narrower ones.
        _, log = run_apart(KERNELS_ALONE, kernels_for, name, backend, sizes)
        compiled = re.findall(r"Compiling entry function 'anchor_decode\w*' for '(\w+)'", log)
        self.assertEqual(compiled, [architecture] * 2 * len(sizes))
        spilt = re.findall(r"anchor_decode\w*\s+\d+ bytes stack frame, (\d+) bytes spill", log)
        self.assertEqual(spilt, ["0"] * len(compiled))
        self.assertNotIn("Performance Loss", log)  # ptxas has serialised the wgmmas.

    @parameterized.named_parameters(
        ("a_decoding_step", "decode", None, 1, 1),
        ("a_decoding_step_with_no_kernel", "decode", "xla", 1, 1),
        ("a_follow_up", "continue", None, 1, 1),
        ("a_decoding_step_on_a_mesh", "decode", None, 2, 2),
    )
    def test_llama_8b_reads_its_cache_in_place(self, call, implementation, ways, shares):
        (temporaries, hlo), _ = run_apart(
            HLO_ALONE, llama_8b_for, call, implementation, ways, shares
        )
        self.assertEqual(kernels_in(hlo), [] if implementation else ["decode"])
        self.assertLess(temporaries, 256 * MIB)
        # The keys, or one layer's, are never made again. The new rows are written in place.
        layer = LONG * 8 * 128 // (ways * shares)
        makers = makers_of(hlo, (layer, 32 * layer))
        views, writes = {"parameter", "bitcast", "get-tuple-element"}, {"scatter", "fusion"}
        self.assertContainsSubset(makers, views | writes | {"dynamic-update-slice"})
        self.assertIn("parameter", makers)
        self.assertEmpty(waits_for_the_host(hlo))

    def test_dense_attention_takes_the_kernels_of_its_target(self):
        few, many = (run_apart(HLO_ALONE, dense_for, "bfloat16", n)[0] for n in (128, 300))
        self.assertEqual(kernels_in(few), ["decode"])
        self.assertIn("attend", kernels_in(many))
        self.assertEmpty(waits_for_the_host(few + many))

    def test_plain_xla_does_not_wait_for_the_host_either(self):
        for hlo in run_apart(HLO_ALONE, fallbacks_for)[0]:
            self.assertEmpty(kernels_in(hlo))
            self.assertNotIn("all-gather", hlo)
            self.assertEmpty(waits_for_the_host(hlo))


if __name__ == "__main__":
    absltest.main()
