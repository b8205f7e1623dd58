"""What a call's rows may see, and which keys are candidates for them.

All positions are absolute. A group that starts at `g` always attends to the sink, `[0, 128)`, and
to its window, from `g - 128` on. The keys between the two are its candidates.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.pallas_kernels.blocks import BLOCK


class Mask(NamedTuple):
    """The real query rows are at `[start, stop)`, and each sees the keys up to its own.

    Both are int32 [B]. A `start` that is known while tracing is a NumPy array.
    """

    start: Any
    stop: Any

    @classmethod
    def causal(cls, counts: Any) -> "Mask":
        """Of sequences that start at 0."""
        return cls(np.zeros(len(counts), np.int32), counts)

    @property
    def known_start(self) -> np.ndarray | None:
        return self.start if isinstance(self.start, np.ndarray) else None

    @property
    def starts_at_zero(self) -> bool:
        """Whether that is known to be so."""
        return self.known_start is not None and not self.known_start.any()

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

    def density(
        self, step: int, kept: jax.Array, summaries: bool, dense_from: jax.Array | None = None
    ) -> jax.Array:
        """Attended pairs over causal pairs, from the stripes' counts [B, N, groups].

        A summary is one pair for each row. The rows from `dense_from` [B] on drop nothing.
        """
        starts = self.group_starts(step, jnp.arange(kept.shape[-1]))
        dropped = jnp.maximum(self.candidates(step, starts)[:, None] - kept - int(summaries), 0)
        sparse = self if dense_from is None else self.before(dense_from)
        dropped_pairs = (dropped.astype(jnp.float32) * sparse.real_rows(step, starts)[:, None]).sum(
            -1
        )
        start, stop = (jnp.asarray(x, jnp.float32) for x in self)
        causal_pairs = (stop - start) * (stop + start + 1) / 2
        return 1 - dropped_pairs / jnp.maximum(causal_pairs, 1)[:, None]

    def before(self, position: jax.Array) -> "Mask":
        return self._replace(stop=jnp.clip(position, self.start, self.stop))
