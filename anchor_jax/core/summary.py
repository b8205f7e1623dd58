"""One more key and value for each block, which stand for the candidates that it dropped.

The block's mean query attends to the dropped keys. The log of their mass is convex in the query,
so its tangent at that mean is a lower bound for every row, and is exact for a row at the mean.
The tangent's slope is the mean key.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from anchor_jax.core.online_softmax import Softmax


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

    def added_to(
        self, rows: jax.Array, out: jax.Array, lse: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The output and log-sum-exp of scaled `rows`, which the summary broadcasts to."""
        away = rows - self.query
        # For a small spread this is the second-order term. That one overshoots for a large spread.
        curve = jnp.log1p((jnp.square(away) * self.variance).sum(-1)) / 2
        score = self.lse + (away * self.key).sum(-1) + curve
        score = jnp.where(self.lse > -jnp.inf, score, -jnp.inf)
        total = jnp.logaddexp(lse, score)
        return out + jnp.exp(score - total)[..., None] * (self.value - out), total
