"""What a gradient keeps of each layer: its work, its result and its memory."""

import collections
from unittest import mock

import jax
import jax.extend
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax._src.interpreters import partial_eval

from anchor_jax import AnchorConfig
from anchor_jax.bench import adapters
from anchor_jax.models import Llama, LlamaConfig
from anchor_jax.models.decoder import forward, recompute
from anchor_jax.models.weights import checkpoint
from anchor_jax.tuning import merge, split
from tests import support
from tests.models.loss_test import assert_trees_close

SPARSE = AnchorConfig(theta=0.5, step=1)
TOKENS = support.random_tokens(1, 900)
SMOLLM2_135M = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 81920,
    "tie_word_embeddings": True,
}


def abstract_parts(config, dtype, bits=None):
    """The shapes of a frozen model, and of its adapters."""
    tuned = {}
    for module in checkpoint.projections(config):
        tuned |= checkpoint.abstract_adapter(config, module, adapters.RANK)
    return Llama(
        config, checkpoint.abstract(config, dtype, bits=bits) | dict.fromkeys(tuned)
    ), tuned


def new_step(attention, **given):
    """A function that JAX has not traced yet, and the adapters to call it on."""
    tuned, frozen = split(Llama.from_pretrained(support.tiny_folder(), "float32", attention))
    return jax.value_and_grad(lambda x: merge(x, frozen).loss(TOKENS, **given)), tuned


def tasks_in(jaxpr):
    """The op's tasks, by name. A loop's count once."""
    found = collections.Counter()
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith("anchor_attention"):
            found[equation.params["tree"].node_data()[0].__name__] += 1
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            found += tasks_in(inner)
    return found


class RecomputeTest(parameterized.TestCase):
    def setUp(self):
        jax.clear_caches()  # A trace of the loss holds its policy.
        self.addCleanup(jax.clear_caches)

    @parameterized.named_parameters(
        ("sparse", SPARSE, False, True, {"Select": 1, "AttendOnStripes": 1}),
        ("packed", SPARSE, True, True, {"Select": 1, "AttendOnStripes": 1}),
        ("with_no_room", SPARSE, False, False, {"Select": 1, "AttendOnStripes": 2}),
        ("dense", None, False, True, {"AttendOnStripes": 1}),
    )
    def test_it_never_selects_twice(self, attention, is_packed, has_room, wanted):
        segment_ids = np.int32(np.arange(900) >= 100)[None] if is_packed else None
        step, tuned = new_step(attention, segment_ids=segment_ids)
        with mock.patch.object(recompute, "_MOST_NUMBERS", TOKENS.size * 2 * 64 - (not has_room)):
            jaxpr = jax.make_jaxpr(step)(tuned).jaxpr
        live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        self.assertEqual(tasks_in(live), wanted | {"Backward": 1})

    @pytest.mark.slow
    def test_the_gradient_is_that_of_keeping_everything(self):
        def found(attention):
            jax.clear_caches()
            step, tuned = new_step(attention)
            return jax.jit(step)(tuned)[1]

        with mock.patch.object(forward, "recomputed", lambda body, *_, **__: body):
            wanted = found(SPARSE)
        with mock.patch.object(recompute, "_MOST_NUMBERS", 0):  # It attends again, on kept stripes.
            assert_trees_close(found(SPARSE), wanted, 1e-5)

        model = Llama.from_pretrained(support.tiny_folder(), "float32", SPARSE)
        densities = forward.forward(model, TOKENS, np.array([900]), densities=True).records
        self.assertLess(densities.mean(), 0.95)


class MemoryTest(parameterized.TestCase):
    @parameterized.named_parameters(("sparse", AnchorConfig()), ("dense", None))
    @pytest.mark.slow
    def test_an_adapter_step_of_smollm2(self, attention):
        frozen, tuned = abstract_parts(LlamaConfig.from_dict(SMOLLM2_135M), np.float32)

        def temporaries(length):
            tokens = jax.ShapeDtypeStruct((1, length), np.int32)
            compiled = adapters.step.lower(
                frozen.with_attention(attention), tuned, tokens
            ).compile()
            return compiled.memory_analysis().temp_size_in_bytes

        short = temporaries(8192)
        self.assertLessEqual(short, 2e9)
        self.assertLessEqual(temporaries(81920), 12 * short)


if __name__ == "__main__":
    absltest.main()
