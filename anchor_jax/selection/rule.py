"""All that differs between the selection rules."""

import dataclasses

import jax
import jax.numpy as jnp

from anchor_jax.core.online_softmax import Softmax


@dataclasses.dataclass(frozen=True)
class Rule:
    sums_anchors: bool  # A row's anchor is its exact region's log-sum-exp, or else its top score.
    counts_spread: bool  # An estimate has a term for the variance of the block's queries.
    budget_probes: int  # By default, under a budget.
    default_theta: float | None = None  # A rule has one of these two.
    default_budget: float | None = None

    def anchors(self, exact_region: Softmax) -> jax.Array:
        return exact_region.lse if self.sums_anchors else exact_region.top

    def with_sink_logits(self, anchors: jax.Array, sink_logits: jax.Array) -> jax.Array:
        return (jnp.logaddexp if self.sums_anchors else jnp.maximum)(anchors, sink_logits)


RULES = {
    "variance": Rule(sums_anchors=True, counts_spread=True, budget_probes=4, default_budget=0.015),
    # The paper's. Its estimates are too low to stand for a mass, so it keeps the paper's theta.
    "mean": Rule(sums_anchors=False, counts_spread=False, budget_probes=0, default_theta=12.0),
}
