"""What a call's rows may see, and which keys are candidates for them.

All positions are absolute. A group that starts at `g`, and whose first row sees the keys from `f`
on, always attends to the sink, `[f, f + 128)`, and to its window, from `g - 128` on. The keys
between the two are its candidates. Under a sliding window there are none: nothing is dropped.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from anchor_jax.pallas_kernels.blocks import BLOCK

ENDLESS = 2**30  # A sliding window that is longer than any sequence.

type Integers = jax.Array | np.ndarray  # In NumPy, they are known while tracing.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Mask:
    """The real query rows are at `[start, stop)`, and each sees from its first key to its own.

    Attributes:
        start, stop: int32 [B]. A `start` that is known while tracing is a NumPy array.
        segments: int32 [B, S]: where each position's segment starts.
        sliding_window: How many keys before its own a row may see.
        axis: In a `shard_map`, the mesh axis whose devices each hold a share of the query rows, in
            order. Keys and values are whole.
        traced_window: int32 [B], all alike: a sliding window that is not known while tracing.
            `ENDLESS` means that there is none. See `op/traced_window.py`.
    """

    start: Any
    stop: Any
    segments: jax.Array | None = None
    sliding_window: int | None = dataclasses.field(default=None, metadata={"static": True})
    axis: Any = dataclasses.field(default=None, metadata={"static": True})
    traced_window: jax.Array | None = None

    @classmethod
    def causal(cls, counts: Integers) -> "Mask":
        """Of sequences that start at 0."""
        return cls(np.zeros(len(counts), np.int32), counts)

    @property
    def known_start(self) -> np.ndarray | None:
        return self.start if isinstance(self.start, np.ndarray) else None

    @property
    def starts_at_zero(self) -> bool:
        """Whether that is known to be so."""
        return self.known_start is not None and not self.known_start.any()

    @property
    def is_plain(self) -> bool:
        """Whether every row is known to see the keys from 0 on."""
        return self.segments is None and self.sliding_window is None and self.traced_window is None

    def of_sequence(self, sequence: jax.Array | int) -> "Mask":
        """With no batch axis."""
        return jax.tree.map(lambda x: x[sequence], self)

    @property
    def shares(self) -> int:
        """How many devices the query rows are split over."""
        return 1 if self.axis is None else lax.axis_size(self.axis)

    def positions(self, length: int) -> jax.Array:
        """[B, length], of the query rows that this device holds."""
        first = 0 if self.axis is None else lax.axis_index(self.axis) * length
        return self.start[:, None] + (first + jnp.arange(length))[None]

    def is_real(self, positions: jax.Array) -> jax.Array:
        """Whether each of `positions` [..., n] is that of a query row, and not of padding."""
        return (positions >= self.start[..., None]) & (positions < self.stop[..., None])

    def firsts(self, positions: jax.Array) -> jax.Array:
        """The first key of the real row nearest to each of `positions` [..., n]."""
        positions = jnp.clip(positions, self.start[..., None], self.stop[..., None] - 1).clip(0)
        firsts = jnp.zeros_like(positions)
        if self.segments is not None:
            firsts = jnp.take_along_axis(self.segments, positions, -1, mode="clip")
        if self.sliding_window is not None:
            firsts = jnp.maximum(firsts, positions - self.sliding_window)
        if self.traced_window is not None:
            firsts = jnp.maximum(firsts, positions - self.traced_window[..., None].clip(0))
        return firsts

    def has_say(self, step: int, positions: jax.Array) -> jax.Array:
        """Whether each is a real row that sees its group's candidates."""
        starts = positions - positions % (step * BLOCK)
        return self.is_real(positions) & (self.firsts(positions) == self.firsts(starts))

    def group_starts(self, step: int, groups: jax.Array) -> jax.Array:
        """Where each of `groups`, counted from the first query's, starts: [..., len(groups)]."""
        size = step * BLOCK
        return (self.start[..., None] // size + groups) * size

    def candidates(self, step: int, starts: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each group's are `[low, high)`. A group with no real row has none."""
        low = self.firsts(starts) + BLOCK
        if self.sliding_window is not None:
            return low, low
        is_live = jnp.maximum(starts, self.start[..., None]) < self.stop[..., None]
        if self.traced_window is not None:
            is_live &= self.traced_window[..., None] == ENDLESS
        return low, jnp.where(is_live, jnp.maximum(starts - BLOCK, low), low)

    def density(self, step: int, kept: jax.Array, dense_from: jax.Array | None = None) -> jax.Array:
        """Attended pairs over visible pairs, [B, N], from the stripes' counts [B, N, groups].

        The rows from `dense_from` [B] on drop nothing.
        """
        groups = kept.shape[-1]
        group_rows = step * BLOCK
        starts = self.group_starts(step, jnp.arange(groups))  # [B, G]
        low, high = self.candidates(step, starts)
        dropped = jnp.maximum((high - low)[:, None] - kept, 0)  # [B, N, G] keys
        positions = starts[:, :1] + jnp.arange(groups * group_rows)  # [B, G * group_rows]
        sparse = self if dense_from is None else self.before(dense_from)
        # [B, 1, G]: the rows that would have seen a group's dropped keys.
        rows = sparse.has_say(step, positions).reshape(-1, 1, groups, group_rows).sum(-1)
        seen = jnp.where(self.is_real(positions), positions + 1 - self.firsts(positions), 0)
        visible = jnp.maximum(seen.astype(jnp.float32).sum(-1, keepdims=True), 1)  # [B, 1] pairs
        density = 1 - (dropped.astype(jnp.float32) * rows).sum(-1) / visible
        if self.traced_window is None:
            return density
        return jnp.where(self.traced_window[:, None] < 0, jnp.nan, density)

    def before(self, position: jax.Array) -> "Mask":
        """With only the rows before `position` [B] left real."""
        return dataclasses.replace(self, stop=jnp.clip(position, self.start, self.stop))


def run_starts(continues: jax.Array) -> jax.Array:
    """`Mask.segments`, from whether each position after the first continues the one before."""
    positions = jnp.arange(1, continues.shape[1] + 1, dtype=jnp.int32)
    return lax.cummax(jnp.pad(jnp.where(continues, 0, positions), ((0, 0), (1, 0))), 1)


def run_stops(segments: jax.Array) -> jax.Array:
    """[B, S]: where the next segment starts. The last one never stops."""
    never = np.iinfo(np.int32).max
    positions = jnp.arange(1, segments.shape[1], dtype=jnp.int32)[None]
    stops = jnp.where(segments[:, 1:] == positions, positions, never)
    return lax.cummin(jnp.pad(stops, ((0, 0), (0, 1)), constant_values=never), 1, reverse=True)


def hull(low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least range that holds those along the last axis; `(0, 0)` if they are all empty."""
    stop = jnp.where(high > low, high, 0).max(-1)
    return jnp.where(high > low, low, stop[..., None]).min(-1), stop
