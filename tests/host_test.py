"""The manual's recipe for a MaxText model, run as it is printed."""

import functools
import math
import re
import types

import jax
import numpy as np
import pytest
from absl.testing import absltest
from flax import nnx

from anchor_jax import AnchorConfig, anchor_attention
from anchor_jax.evaluation import measure
from tests import support

HEADING = "## Measure and calibrate a MaxText model"


@functools.cache
def recipe():
    """The names that it defines."""
    section = (support.ROOT / "docs/recipes.md").read_text().split(HEADING)[1]
    names = {}
    for example in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
        exec(example, names)
    return types.SimpleNamespace(**names)


@nnx.jit
def own_logits(model, tokens, **inputs):
    return model(tokens, **inputs)


def dense(query, key, value, layer, **arguments):
    return anchor_attention(query, key, value, config=None, **arguments)


class MaxTextTest(absltest.TestCase):
    @pytest.mark.slow
    def test_the_recipe(self):
        """One test, since each process that got a part of it would run the whole recipe."""
        self.check_dense_attention_gives_the_hosts_own_logits()
        self.check_keeping_every_key_costs_nothing()
        self.check_the_plan_has_its_density_and_the_cost_that_was_reported()

    def check_dense_attention_gives_the_hosts_own_logits(self):
        """On two packed documents, which also shows that their ids reach the op."""
        host = recipe()
        tokens = host.tokens[:, :256]
        packed = {
            "decoder_segment_ids": np.repeat([[1, 2]], [100, 156], axis=1),
            "decoder_positions": np.concatenate([np.arange(100), np.arange(156)])[None],
        }
        ours = jax.jit(host.logits, static_argnums=1)(tokens, dense, **packed)
        np.testing.assert_allclose(ours, own_logits(host.model, tokens, **packed), atol=1e-4)

    def check_keeping_every_key_costs_nothing(self):
        host = recipe()
        report = measure(host.logits, host.tokens, attention=AnchorConfig(theta=math.inf))
        self.assertLess(report.kl, 1e-6)
        self.assertAlmostEqual(report.density, 1, places=5)

    def check_the_plan_has_its_density_and_the_cost_that_was_reported(self):
        host = recipe()
        self.assertAlmostEqual(host.report.density, 0.7, delta=0.02)
        self.assertEqual(host.report.densities.shape, (2, 4))

        # The report's KL, found again from the run with the plan and from MaxText alone.
        theirs = jax.nn.log_softmax(own_logits(host.model, host.tokens))  # [1, T, V]
        ours = jax.nn.log_softmax(host.out)
        kl = (np.exp(theirs) * (theirs - ours)).sum(-1)[0, host.report.from_position :].mean()
        self.assertGreater(kl, 1e-5)
        self.assertAlmostEqual(kl / host.report.kl, 1, delta=0.01)


if __name__ == "__main__":
    absltest.main()
