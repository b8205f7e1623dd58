"""Where a call's rows lie, and which keys are candidates for them.

All positions are absolute. A group that starts at `g` always attends to the sink, `[0, 128)`, and
to its window, from `g - 128` on. The keys between the two are its candidates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from anchor_jax.pallas_kernels.blocks import BLOCK


class Span(NamedTuple):
    """The positions of the real query rows, `[start, stop)`. No real row sees a key past them."""

    start: jax.Array
    stop: jax.Array

    def group_starts(self, step: int, groups: jax.Array) -> jax.Array:
        """Where each of `groups`, counted from the first query's, starts: [..., len(groups)]."""
        size = step * BLOCK
        return (self.start[..., None] // size + groups) * size

    def real_rows(self, step: int, starts: jax.Array) -> jax.Array:
        """How many real rows each group has."""
        high = jnp.minimum(starts + step * BLOCK, self.stop[..., None])
        return jnp.maximum(high - jnp.maximum(starts, self.start[..., None]), 0)

    def candidates(self, step: int, starts: jax.Array) -> jax.Array:
        """How many candidates each group has. A group with no real row has none."""
        return jnp.where(self.real_rows(step, starts) > 0, jnp.maximum(starts - 2 * BLOCK, 0), 0)

    def density(self, step: int, kept: jax.Array) -> jax.Array:
        """Attended pairs over causal pairs, from the stripes' counts [B, N, groups]."""
        starts = self.group_starts(step, jnp.arange(kept.shape[-1]))
        dropped = (self.candidates(step, starts)[:, None] - kept).astype(jnp.float32)
        dropped_pairs = (dropped * self.real_rows(step, starts)[:, None]).sum(-1)
        start, stop = self.start.astype(jnp.float32), self.stop.astype(jnp.float32)
        causal_pairs = (stop - start) * (stop + start + 1) / 2
        return 1 - dropped_pairs / jnp.maximum(causal_pairs, 1)[:, None]


def ceil_div(x: int, by: int) -> int:
    return -(-x // by)


def spanned(length: int, size: int, lead: int | None = None) -> int:
    """How many tiles `length` rows touch, from `lead` rows into one; None is the worst case."""
    return ceil_div(length + (size - 1 if lead is None else lead), size)
