"""Gradients through the loop over the layers: their values, and their memory at any depth."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax.models import Llama
from anchor_jax.models.decoder import layers
from anchor_jax.models.decoder.experts import Experts
from anchor_jax.models.decoder.layers import Scanned, Stream
from studies import expert_gradients as study
from tests import support
from tests.models.experts_test import plainly_mixed
from tests.models.loss_test import assert_trees_close, from_whole_logits


def unrolled(config, stacked, body, stream, per_layer, around):
    """`layers.scan` as a loop in Python, with no records."""
    for number, spec in enumerate(config.layers):
        layer, given = jax.tree.map(lambda x, at=number: x[at], (stacked, per_layer))
        stream, _ = body(stream, Scanned(number, layers._of_kind(layer, config, spec), given))
    return stream, None


def plain_experts(layer, stack, x):
    return plainly_mixed(layer, x[0])[None]


class LayersTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_the_loss_of_a_mixture_has_the_gradients_of_a_plain_loop(self):
        model = Llama.from_pretrained(support.DATA / "qwen3_moe", "float32", None)
        tokens = support.random_tokens(1, 40) % model.config.vocab_size
        got = jax.jit(jax.grad(Llama.loss))(model, tokens)
        with (
            mock.patch.object(layers, "scan", unrolled),
            mock.patch.object(Experts, "mixed", plain_experts),
        ):
            plain = jax.jit(jax.grad(from_whole_logits))
            wanted = plain(model, tokens, np.array([40]), np.ones(tokens.shape))
        assert_trees_close(got, wanted)

    @parameterized.parameters(True, False)
    def test_layers_of_two_kinds_have_the_gradients_of_a_plain_loop(self, recompute):
        config = study.of_two_kinds(8).model  # Two whole repeats, and two layers more.
        random = np.random.default_rng(0)
        weights, gains = random.standard_normal((2, 8, 4, 4), np.float32)

        def body(stream, scanned):
            matrix, spec = scanned.layer
            x = jnp.sin(stream.x @ matrix) * (1 if spec.sliding_window else 0.5)
            return Stream(stream.x + x * scanned.given, None), None

        def gradients(scan):
            def loss(weights, gains, x):
                around = jax.checkpoint if recompute else lambda x: x
                return scan(config, weights, body, Stream(x, None), gains, around)[0].x.sum()

            return jax.jit(jax.grad(loss, (0, 1, 2)))(weights / 4, gains, np.eye(4))

        with mock.patch.object(layers, "_of_kind", lambda matrix, _, spec: (matrix, spec)):
            assert_trees_close(gradients(layers.scan), gradients(unrolled))

    @parameterized.parameters(
        (study.mixture(2, 4, 32), study.Job(256)),
        (study.mixture(24, 4, 32), study.Job(32)),
        (study.mixture(24, 4, 32), study.Job(32, adapters=True, bits=4)),
        (study.of_two_kinds(48), study.Job(32)),
    )
    @pytest.mark.slow
    def test_a_gradient_takes_at_most_twice_the_memory_of_a_plain_models(self, pair, job):
        own, plain = (study.temporaries(study.compiled_gradient(x, job)) for x in pair[1:])
        self.assertLess(own, 2 * plain)


if __name__ == "__main__":
    absltest.main()
