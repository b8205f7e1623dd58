"""One more key and value for each block, which stand for the candidates that it dropped.

The block's mean query attends to the dropped keys. The log of their mass is convex in the query,
so its tangent at that mean is a lower bound for every row, and is exact for a row at the mean.
The tangent's slope is the mean key. Capping that bound gives one for capped scores.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from anchor_jax.core.online_softmax import Softmax
from anchor_jax.core.scoring import Scoring


class Summary(NamedTuple):
    """All float32."""

    query: jax.Array  # [..., D], scaled.
    key: jax.Array  # [..., D]: the mean, by that query's softmax.
    value: jax.Array
    lse: jax.Array  # [...]. -inf if nothing was dropped.
    variance: jax.Array  # [..., D], of the candidates.

    @classmethod
    def of(cls, query: jax.Array, state: Softmax, variance: jax.Array) -> "Summary":
        """From the softmax of `query`, over keys and values that lie side by side."""
        is_used = (state.total > 0) & jnp.isfinite(state.weighted).all(-1)
        state = state._replace(total=jnp.where(is_used, state.total, 1))
        key, value = jnp.split(jnp.where(is_used[..., None], state.out, 0), 2, -1)
        return cls(query, key, value, jnp.where(is_used, state.lse, -jnp.inf), variance)

    def scores(self, rows: jax.Array, has_say: jax.Array, scoring: Scoring) -> jax.Array:
        """Of scaled `rows` [..., D], which the summary and `has_say` broadcast to."""
        away, is_used = rows - self.query, has_say & (self.lse > -jnp.inf)
        # For a small spread this is the second-order term. That one overshoots for a large spread.
        curve = jnp.log1p((jnp.square(away) * self.variance).sum(-1)) / 2
        score = jnp.where(is_used, self.lse, 0) + (away * self.key).sum(-1) + curve
        return jnp.where(is_used, scoring.capped(score), -jnp.inf)

    def added_to(
        self, scores: jax.Array, out: jax.Array, lse: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The output and log-sum-exp of rows that give it those `scores`."""
        total = jnp.logaddexp(lse, scores)
        return out + jnp.exp(scores - total)[..., None] * (self.value - out), total
