"""What a compile for a GPU shows without one: memory, spills, and the choice of backend."""

import functools
import re
import types
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig, anchor_attention, backends
from anchor_jax.bench.measure import memory_of
from anchor_jax.bench.model import LLAMA_8B
from anchor_jax.models import KVCache, Llama, cache, checkpoint, forward
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.prefill import prefill_step
from anchor_jax.pallas_kernels import mosaic
from anchor_jax.tuning import make_step, objective
from anchor_jax.tuning.data import Batch
from tests import deviceless, support

GIB = 2**30
Array = jax.ShapeDtypeStruct
LLAMA_2_7B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
# Mosaic prints ptxas's report, and XLA logs ptxas's warning about any other kernel that spills.
VERBOSE = {"MOSAIC_GPU_DUMP_PTXAS": "1", "TF_CPP_MIN_LOG_LEVEL": "0"}


def op_for(gpu, tokens, head_dim, dtype, settings):
    query, key = (Array((1, tokens, heads, head_dim), dtype) for heads in (32, 8))
    op = functools.partial(anchor_attention, config=AnchorConfig(**settings))
    with deviceless.gpus(gpu) as (device,):
        compiled = deviceless.compile_on(device, op, query, key, key)
    return compiled.memory_analysis().temp_size_in_bytes, backends_in(compiled)


def backends_in(compiled):
    text = compiled.as_text()
    targets = {"mosaic": "mosaic_gpu", "triton": "xla.gpu.triton"}
    return [name for name, x in targets.items() if re.search(f'call_target="[^"]*{x}', text)]


def attention_kernels_for(gpu, name, head_dim, changes):
    """The attention kernel alone, under the options that the sweep offers."""
    kernels = backends.driver(name).kernels
    query, key = (Array((1, 131072, heads, head_dim), jnp.bfloat16) for heads in (32, 8))
    spans, ids, per_list = (Array(x, jnp.int32) for x in ((1, 3), (1024, 131072), (1024,)))
    candidates = [kernels.Options(**changes)] if changes else kernels.CANDIDATES[1:]
    with deviceless.gpus(gpu) as (device,):
        for options in candidates:
            attend = functools.partial(kernels.attend_lists, step=4, scale=0.1, options=options)
            arguments = (query, key, key, spans, ids, per_list, per_list, query)
            deviceless.compile_on(device, attend, *arguments)
    return len(candidates)


def llama_8b_for(count, tokens):
    config = LlamaConfig.from_json(LLAMA_8B, {"max_position_embeddings": tokens})
    with deviceless.gpus("H100", count) as devices:
        mesh = jax.sharding.Mesh(devices, ("model",))
        placed = functools.partial(jax.NamedSharding, mesh)
        shape, whole = cache.shape_for(config, 1, tokens), placed(jax.P())
        store = Array(shape, jnp.bfloat16, sharding=placed(cache.specs("model").keys))
        counts = Array((1,), jnp.int32, sharding=whole)
        weights = checkpoint.abstract(config, jnp.bfloat16, mesh)
        compiled = prefill_step.lower(
            Llama(config, weights, mesh=mesh if count > 1 else None),
            Array((1, tokens), jnp.int32, sharding=whole),
            counts,
            KVCache(store, store, counts),
            False,
        ).compile()
    return memory_of(compiled)["peak_bytes"], backends_in(compiled)


def tuning_7b_for(rows, tokens, bits, full, kinds):
    """The peak bytes of each of `kinds`. First order is plain SGD, with dense attention."""
    config = LlamaConfig.from_json(LLAMA_2_7B, {"max_position_embeddings": tokens})
    weights = checkpoint.abstract(config, jnp.bfloat16, bits=bits)
    for module in () if full else checkpoint.PROJECTIONS:
        weights |= checkpoint.abstract_adapter(config, module, 8)
    names = checkpoint.QUANTIZED if full else [name for name in weights if "lora" in name]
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

    def recompute(*arguments):
        def scan(layer, *rest):
            return jax.lax.scan(jax.checkpoint(layer), *rest)

        jax.clear_caches()
        with mock.patch.object(forward, "lax", types.SimpleNamespace(scan=scan)):
            return descend(*arguments)

    step = make_step(objective.holding_loss, hold=True)
    programs = {
        "forward": (objective.loss, tuned, frozen, batch),
        "step": (step, tuned, key, Array((), jnp.float32), frozen, batch),
        "first order": (jax.jit(descend, donate_argnums=0), tuned, frozen, batch),
        "recomputed": (jax.jit(recompute, donate_argnums=0), tuned, frozen, batch),
    }
    with deviceless.gpus("H100") as (device,):
        return [memory_of(deviceless.compile_on(device, *programs[x]))["peak_bytes"] for x in kinds]


def spills(log):
    return [int(x) for x in re.findall(r"(\d+) bytes spill (?:stores|loads)", log)]


@deviceless.needs_compiler
class CompileTest(parameterized.TestCase):
    def compile(self, function, *arguments):
        result, log = support.finish(support.start(function, *arguments, **VERBOSE))
        self.assertLessEqual(max(spills(log), default=0), 16, re.findall(".*spill.*", log))
        self.assertNotIn("Performance Loss", log)  # ptxas has serialised the wgmmas.
        return result, log

    @parameterized.parameters(
        (131072, 128, "bfloat16", {"theta": float(10**9)}, 1 * GIB),
        (131072, 64, "float16", {"rule": "mean", "budget": 0.01, "step": 16}, 1 * GIB),
        (1048576, 128, "bfloat16", {"budget": 0.01}, 4 * GIB),
    )
    def test_hopper(self, tokens, head_dim, dtype, settings, most):
        (temporaries, used), log = self.compile(op_for, "H100", tokens, head_dim, dtype, settings)
        self.assertEqual(used, ["mosaic"])
        self.assertLessEqual(temporaries, most)
        kernels = set(
            re.findall(r"Compiling entry function 'anchor_([a-z]+)\w*' for 'sm_90a'", log)
        )
        self.assertContainsSubset({"score", "select", "expand", "attend"}, kernels)

    def test_hopper_under_every_offered_option(self):
        _, log = self.compile(attention_kernels_for, "H100", "mosaic", 128, {})
        # The producer and consumers trade registers, which needs all 168 a thread at the launch.
        self.assertEqual(log.count("Used 168 registers"), len(mosaic.CANDIDATES) - 1)

    @parameterized.parameters(
        ("A100", 1048576, 64, "float16", 4 * GIB), ("L4", 131072, 128, "bfloat16", 1 * GIB)
    )
    def test_triton(self, gpu, tokens, head_dim, dtype, most):
        (temporaries, used), _ = self.compile(op_for, gpu, tokens, head_dim, dtype, {"budget": 0.1})
        self.assertEqual(used, ["triton"])
        self.assertLessEqual(temporaries, most)

    def test_triton_under_every_offered_option(self):
        count, _ = self.compile(attention_kernels_for, "L4", "triton", 128, {})
        self.assertGreater(count, 0)

    def test_a_triton_spill_would_be_seen(self):
        too_wide = {"key_tile": 512, "stages": 1}
        process = support.start(attention_kernels_for, "A100", "triton", 32, too_wide, **VERBOSE)
        self.assertGreater(max(spills(support.finish(process)[1]), default=0), 16)

    @parameterized.parameters((1, 131072), (8, 1048576))
    def test_llama_8b_fits_h100s(self, count, tokens):
        (peak, used), _ = support.finish(support.start(llama_8b_for, count, tokens))
        self.assertEqual(used, ["mosaic"])
        self.assertBetween(peak, 30e9, 80e9)

    def test_a_step_on_the_integers_takes_the_memory_of_a_forward_pass(self):
        process = support.start(tuning_7b_for, 1, 32768, 4, True, ("forward", "step"))
        (forward_pass, step), _ = support.finish(process)
        self.assertBetween(forward_pass, 4e9, 7e9)  # The weights are 13.5 GB in bfloat16.
        self.assertLessEqual(step, 1.2 * forward_pass)


if __name__ == "__main__":
    absltest.main()
