"""What a compile for a GPU shows without one: memory, spills, and the choice of backend."""

import dataclasses
import functools
import itertools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig, anchor_attention, backends
from anchor_jax.bench.measure import memory_of
from anchor_jax.bench.random_weights import LLAMA_8B
from anchor_jax.models import KVCache, Llama, parallel
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder.forward import forward
from anchor_jax.models.runtime import cache
from anchor_jax.models.runtime.prefill import prefill_step
from anchor_jax.models.weights import checkpoint
from anchor_jax.pallas_kernels.blocks import Operands, Residuals
from anchor_jax.pallas_kernels.mosaic.options import Tiling
from anchor_jax.tuning import make_step, merge, objective
from anchor_jax.tuning.data import Batch
from tests import deviceless
from tests.deviceless import HLO_ALONE, KERNELS_ALONE, VERBOSE, run_apart
from tests.models.recompute_test import abstract_parts
from tests.tuning import guided_test

GIB = 2**30
Array = jax.ShapeDtypeStruct
BIASES = Array((1024, 131072), jnp.float32)
LLAMA_2_7B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def op_for(gpu, tokens, head_dim, dtype, settings):
    query, key = (Array((1, tokens, heads, head_dim), dtype) for heads in (32, 8))
    op = functools.partial(anchor_attention, config=AnchorConfig(**settings))
    with deviceless.gpus(gpu) as (device,):
        compiled = deviceless.compile_on(device, op, query, key, key)
    return compiled.memory_analysis().temp_size_in_bytes, launches_in(compiled.as_text())


def launches_in(program):
    """Of a compiled program's outermost computation. A loop counts as one."""
    free = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
    lines = program[program.index("\nENTRY") :].splitlines()
    kinds = (re.search(r" = .*? ([a-z-]+)\(", x) for x in lines if "AllocateBuffer" not in x)
    return [kind[1] for kind in kinds if kind and kind[1] not in free]


def exported_op_for(gpu):
    """Lowered with no more than the GPU's name, and compiled later."""
    x = Array((1, 1024, 1, 64), jnp.bfloat16)
    named = jax.sharding.AbstractDevice(f"NVIDIA {gpu}", None, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=named)):
        lowered = deviceless.export(anchor_attention, x, x, x)
    with deviceless.gpus(gpu) as (device,):
        deviceless.compile_on(device, lowered.call, x, x, x)


def attention_kernels_for(gpu, name, head_dims, forced=None):
    """The attention kernel alone, under each tiling that the sweep offers, or a forced one."""
    spans, ids, per_list = (Array(x, jnp.int32) for x in ((1, 3), (1024, 131072), (1024,)))
    count = 0
    with deviceless.gpus(gpu) as (device,):
        driver = backends.named(name).configured()
        if forced:
            type(driver.options).offers = lambda *_: [Tiling(*forced)]
        for head_dim in head_dims:
            query, key = (Array((1, 131072, n, head_dim), jnp.bfloat16) for n in (32, 8))
            operands = Operands(
                query, key, key, spans, ids, per_list, per_list, query, None, BIASES
            )
            for tiling in driver.options.offers(head_dim):
                options = dataclasses.replace(driver.options, tiling=tiling)
                attend = functools.partial(driver.kernels.attend_lists, step=4, scale=0.1)
                deviceless.compile_on(device, functools.partial(attend, options=options), operands)
                count += 1
    return count


def featured_kernels_for(gpu, name, head_dims):
    """Attention, and its gradients if there are kernels for them: plain, and with every feature."""
    spans, ids, per_list, lows = (
        Array(x, jnp.int32) for x in ((1, 3), (1024, 131072), (1024,), (1024, 512))
    )
    with deviceless.gpus(gpu) as (device,):
        driver = backends.named(name).configured()

        def run(operands, residuals, sums):
            cap = None if operands.first_entries is None else 30.0
            settings = {"step": 4, "scale": 0.1, "cap": cap, "options": driver.options}
            found = [driver.kernels.attend_lists(operands, **settings)] if cap else []
            if name == "mosaic":
                found += [driver.kernels.query_gradients(operands, residuals, **settings)]
                found += [driver.kernels.key_gradients(operands, residuals, sums, sums, **settings)]
            return found

        for head_dim, given in itertools.product(head_dims, (None, lows)):
            query, key = (Array((1, 131072, n, head_dim), jnp.bfloat16) for n in (32, 8))
            operands = Operands(
                query, key, key, spans, ids, per_list, per_list, query, given, BIASES
            )
            residuals = Residuals(query, *[Array(lows.shape, jnp.float32)] * 2)
            deviceless.compile_on(device, run, operands, residuals, Array(key.shape, jnp.float32))


def training_step_for(gpu):
    query, key = (Array((1, 131072, heads, 128), jnp.bfloat16) for heads in (32, 8))
    slopes = jax.grad(lambda *x: jnp.square(anchor_attention(*x)).sum(), (0, 1, 2))
    with deviceless.gpus(gpu) as (device,):
        return memory_of(deviceless.compile_on(device, slopes, query, key, key))["temporary_bytes"]


def llama_8b_for(count, tokens, shares=1):
    config = LlamaConfig.from_dict(LLAMA_8B, {"max_position_embeddings": tokens})
    with deviceless.gpus("H100", count) as devices:
        mesh = jax.sharding.Mesh(devices.reshape(shares, -1), ("sequence", "model"))
        placed = functools.partial(jax.NamedSharding, mesh)
        shape, whole = cache.shape_for(config, 1, tokens), placed(jax.P())
        store = Array(shape, jnp.bfloat16, sharding=placed(parallel.cache_specs(mesh).keys))
        counts = Array((1,), jnp.int32, sharding=whole)
        weights = checkpoint.abstract(config, jnp.bfloat16, mesh)
        compiled = prefill_step.lower(
            Llama(config, weights, mesh=mesh if count > 1 else None),
            Array((1, tokens), jnp.int32, sharding=whole),
            counts,
            KVCache(store, store, counts),
            "start",
            counts,
        ).compile()
    return memory_of(compiled)["peak_bytes"], "mosaic_gpu" in compiled.as_text()


def tuning_7b_for(rows, tokens, bits, full, kinds):
    """The peak bytes of each of `kinds`. First order is plain SGD, with dense attention."""
    config = LlamaConfig.from_dict(LLAMA_2_7B, {"max_position_embeddings": tokens})
    weights = checkpoint.abstract(config, jnp.bfloat16, bits=bits)
    for module in () if full else checkpoint.projections(config):
        weights |= checkpoint.abstract_adapter(config, module, 8)
    names = [name for name in weights if ("proj.weight" if full else "lora") in name]
    tuned = {name: weights[name] for name in names}
    frozen = Llama(config, weights | dict.fromkeys(names))
    ids = Array((rows, tokens), jnp.int32)
    batch, key = (
        Batch(ids, Array((rows,), jnp.int32), ids, Array((rows, 0), jnp.int32)),
        Array((2,), jnp.uint32),
    )

    def descend(tuned, frozen, batch):
        slopes = jax.grad(objective.loss)(tuned, frozen.with_attention(None), batch)
        return jax.tree.map(lambda x, slope: x - 1e-4 * slope, tuned, slopes)

    def forward_keeping_all(*arguments, recompute, **options):
        return forward(*arguments, recompute=False, **options)

    def descend_keeping_all(*arguments):
        with mock.patch.object(objective, "forward", forward_keeping_all):
            return descend(*arguments)

    step = make_step(objective.holding_loss, hold=True)
    programs = {
        "forward": (objective.loss, tuned, frozen, batch),
        "step": (step, tuned, key, Array((), jnp.float32), frozen, batch),
        "first order": (jax.jit(descend_keeping_all, donate_argnums=0), tuned, frozen, batch),
        "recomputed": (jax.jit(descend, donate_argnums=0), tuned, frozen, batch),
    }

    def peak(kind):
        jax.clear_caches()  # Or one kind's trace of the layers would serve the next.
        with deviceless.gpus("H100") as (device,):
            return memory_of(deviceless.compile_on(device, *programs[kind]))["peak_bytes"]

    return [peak(kind) for kind in kinds]


def guided_7b_for(rows, tokens):
    """The peak bytes of a forward pass and of a guided step, on two labels."""
    config = LlamaConfig.from_dict(LLAMA_2_7B, {"max_position_embeddings": tokens})
    both = guided_test.programs(config, jnp.bfloat16, rows, tokens).values()
    with deviceless.gpus("H100") as (device,):
        return [memory_of(deviceless.compile_on(device, *x))["peak_bytes"] for x in both]


def backprop_for(fields, rows, tokens, bits=None, is_packed=False):
    """The memory of a step of Adam on adapters, in bfloat16, and whether kernels serve it."""
    config = LlamaConfig.from_dict(fields, {"max_position_embeddings": tokens})
    frozen, tuned = abstract_parts(config, jnp.bfloat16, bits)
    adam = optax.adam(1e-4)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(tuned, state, frozen, tokens, segment_ids):
        slopes = jax.grad(lambda x: merge(x, frozen).loss(tokens, segment_ids=segment_ids))(tuned)
        moves, state = adam.update(slopes, state)
        return optax.apply_updates(tuned, moves), state

    state, ids = jax.eval_shape(adam.init, tuned), Array((rows, tokens), jnp.int32)
    with deviceless.gpus("H100") as (device,):
        segment_ids = ids if is_packed else None
        compiled = deviceless.compile_on(device, step, tuned, state, frozen, ids, segment_ids)
    return memory_of(compiled), "mosaic_gpu" in compiled.as_text()


def spills(log):
    return [int(x) for x in re.findall(r"(\d+) bytes spill (?:stores|loads)", log)]


def kernels_in(log):
    return set(re.findall(r"Compiling entry function 'anchor_([a-z]+)\w*' for '(\w+)'", log))


@deviceless.needs_compiler
class CompileTest(parameterized.TestCase):
    def compile(self, function, *arguments, env=VERBOSE):
        result, log = run_apart(env, function, *arguments)
        reports = re.findall(r"(anchor_\w+)\s+\d+ bytes stack frame, (.*)", log)
        self.assertNotEmpty(reports)
        self.assertEqual([x for x in reports if any(spills(x[1]))], [])
        self.assertLessEqual(max(spills(log)), 16, re.findall(".*spill.*", log))  # XLA's own.
        self.assertEmpty(re.findall("Performance Loss.*", log))  # ptxas has serialised the wgmmas.
        return result, log

    def check_op(self, gpu, architecture, tokens, head_dim, dtype, settings):
        (temporaries, _), log = self.compile(op_for, gpu, tokens, head_dim, dtype, settings)
        self.assertLessEqual(temporaries, GIB if tokens <= 131072 else 4 * GIB)
        names = ["score", "select", "expand", "attend"]
        self.assertEqual(kernels_in(log), {(name, architecture) for name in names})

    @parameterized.named_parameters(("hopper", "H100", "sm_90a"), ("ampere", "A100", "sm_80"))
    @pytest.mark.oldest_jax
    def test_op_by_default_on(self, gpu, architecture):
        self.check_op(gpu, architecture, 131072, 128, "bfloat16", {})

    @parameterized.named_parameters(
        ("hopper_theta", "H100", "sm_90a", 131072, 128, "bfloat16", {"theta": 10}),
        ("hopper_most_probes", "H100", "sm_90a", 131072, 128, "bfloat16", {"probes": 8}),
        ("ampere_most_probes", "A100", "sm_80", 131072, 128, "float16", {"probes": 8}),
        ("hopper_paper", "H100", "sm_90a", 131072, 64, "float16", {"rule": "mean", "step": 16}),
        ("hopper_widest_step", "H100", "sm_90a", 131072, 128, "float16", {"step": 32}),
        ("hopper_million", "H100", "sm_90a", 1048576, 128, "bfloat16", {}),
        ("hopper_small_heads", "H100", "sm_90a", 131072, 32, "bfloat16", {}),
        ("ampere_million", "A100", "sm_80", 1048576, 64, "float16", {}),
        ("ada_theta", "L4", "sm_89", 131072, 128, "bfloat16", {"theta": 10}),
        ("blackwell_default", "B200", "sm_100a", 131072, 128, "bfloat16", {}),
        ("consumer_blackwell_theta", "RTX 5090", "sm_120a", 131072, 128, "float16", {"theta": 10}),
    )
    def test_op(self, *case):
        self.check_op(*case)

    def test_a_short_call_makes_few_launches(self):
        (_, launches), _ = self.compile(op_for, "H100", 8192, 128, "bfloat16", {})
        self.assertEqual(launches.count("custom-call"), 4)
        self.assertNoCommonElements(launches, ("while", "conditional"))
        self.assertLessEqual(len(launches), 22)

    def test_every_tiling_on_hopper(self):
        count, log = self.compile(
            attention_kernels_for, "H100", "mosaic", (64, 96, 128, 256), env=KERNELS_ALONE
        )
        # The producer and consumers trade registers, which needs all 168 a thread at the launch.
        self.assertEqual(log.count("Used 168 registers"), count)

    @parameterized.parameters("A100", "L4", "H100", "B200", "RTX 5090")
    def test_every_tiling_with_mma(self, gpu):
        sizes = (16, 32, 64, 96, 128) + (256,) * (gpu != "RTX 5090")
        count, log = self.compile(
            attention_kernels_for, gpu, "mosaic_mma", sizes, env=KERNELS_ALONE
        )
        self.assertEqual(log.count("Compiling entry function 'anchor_attend"), count)

    @parameterized.parameters(("H100", "mosaic"), ("A100", "mosaic_mma"), ("B200", "mosaic_mma"))
    def test_segments_caps_and_gradients(self, gpu, name):
        sizes = (64, 96, 128) + (256,) * (gpu != "B200")
        self.compile(featured_kernels_for, gpu, name, sizes, env=KERNELS_ALONE)

    @parameterized.parameters(
        ((attention_kernels_for, "RTX 5090", "mosaic_mma", (256,)), 92),
        ((featured_kernels_for, "B200", "mosaic_mma", (256,)), 56),
        ((op_for, "A100", 131072, 256, "bfloat16", {}), 180),
    )
    def test_heads_of_256_spill_with_mma_but_no_more_than_this(self, call, ceiling):
        """See docs/performance.md. The sums alone take half of a thread's registers."""
        _, log = run_apart(VERBOSE, *call)
        self.assertBetween(max(spills(log)), 1, ceiling, re.findall(r"anchor_\w+\s+\d+ by.*", log))

    def test_a_training_step_on_hopper(self):
        temporaries, log = self.compile(training_step_for, "H100")
        self.assertLessEqual(temporaries, 6 * GIB)  # One head's T x T, in bfloat16, would be 32.
        self.assertContainsSubset({("dquery", "sm_90a"), ("dkeys", "sm_90a")}, kernels_in(log))

    def test_a_spill_would_be_seen(self):
        with self.assertRaisesRegex(AssertionError, "bytes spill stores"):
            self.compile(attention_kernels_for, "A100", "mosaic_mma", (128,), (128, 64, 1))

    def test_exported_for_ampere_by_name(self):
        _, log = self.compile(exported_op_for, "A100")
        self.assertIn(("attend", "sm_80"), kernels_in(log))

    @parameterized.parameters((1, 131072), (8, 1048576), (32, 4194304, 4))
    def test_llama_8b_fits_h100s(self, *sizes):
        (peak, has_kernels), _ = run_apart(HLO_ALONE, llama_8b_for, *sizes)
        self.assertTrue(has_kernels)
        self.assertBetween(peak, 30e9, 80e9)

    def test_adapters_on_llama_8b_at_128k_fit_an_h100(self):
        (memory, has_kernels), _ = run_apart(HLO_ALONE, backprop_for, LLAMA_8B, 1, 131072)
        self.assertTrue(has_kernels)
        self.assertBetween(memory["peak_bytes"], 50e9, 80e9)  # Weights and layers' inputs are 50.

    def test_a_step_on_the_integers_takes_the_memory_of_a_forward_pass(self):
        kinds = ("forward", "step")
        (forward_pass, step), _ = run_apart(HLO_ALONE, tuning_7b_for, 1, 32768, 4, True, kinds)
        self.assertBetween(forward_pass, 4e9, 7e9)  # The weights are 13.5 GB in bfloat16.
        self.assertLessEqual(step, 1.2 * forward_pass)

    def test_a_guided_step_takes_the_memory_of_a_forward_pass(self):
        (forward_pass, step), _ = run_apart(HLO_ALONE, guided_7b_for, 8, 256)
        self.assertLessEqual(step, 1.2 * forward_pass)

    def test_a_step_on_adapters_takes_less_than_first_order(self):
        kinds = ("step", "recomputed", "first order")
        peaks, _ = run_apart(HLO_ALONE, tuning_7b_for, 8, 256, 4, False, kinds)
        self.assertEqual(peaks, sorted(set(peaks)))


if __name__ == "__main__":
    absltest.main()
