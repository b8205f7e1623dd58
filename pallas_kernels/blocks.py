"""What the kernels and their driver agree on: the sizes, and the arrays that pass between them.

This file does not import Mosaic, which is slow to import.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax

BLOCK = 128  # Query rows in a block; also the width of the sink and of the window's overhang.
STRIP = 64  # Rows that a warpgroup multiplies at once: those of one wgmma instruction.
WORD = 32  # Keys in one word of a bitmask.
LOG2_E = math.log2(math.e)  # Turns nats into bits. A GPU has an instruction for exp2, not for exp.
# A finite start for a running maximum, so that `old - new` is never `inf - inf`.
LOWEST = -1e30

type Index = jax.Array | int  # A scalar, which may be known while tracing.


class Rows(NamedTuple):
    """The query rows that a thread block takes. Each field is a position."""

    offset: jax.Array  # Of the query array's first row. No row before it is real.
    first: jax.Array
    stop: jax.Array  # One past the last real one.

    @classmethod
    def load(cls, spans: Ref, batch: jax.Array, number: jax.Array, count: int) -> "Rows":
        """The `number`-th run of `count` rows in a launch. See `Operands.spans`."""
        launch_start = spans[batch, 2]
        first = launch_start + number * count
        offset = spans[batch, 0]
        sequence_stop = spans[batch, 1]
        return cls(offset, first, jnp.minimum(sequence_stop, first + count))

    @property
    def is_live(self) -> jax.Array:
        """Whether any of them is real."""
        return jnp.maximum(self.first, self.offset) < self.stop

    def nearest_real(self, positions: jax.Array) -> jax.Array:
        """From positions to rows of the query array. Each is real, so padding is never read."""
        return jnp.minimum(jnp.maximum(positions, self.offset), self.stop - 1) - self.offset


class Group(NamedTuple):
    """Where a group lies. Each field is a position. A *table* of them is int32 [B, G, 6].

    It sees the sink `[low - 128, low)`, some of its candidates `[low, high)`, and its window
    `[high, stop)`.
    """

    offset: jax.Array  # Of the query array's first row.
    start: jax.Array  # Of its own first row, which may lie before `offset`.
    stop: jax.Array  # One past its last real row.
    say_stop: jax.Array  # One past its last row that has a say: a later segment's rows have none.
    low: jax.Array
    high: jax.Array

    @classmethod
    def load(cls, table: Ref, batch: jax.Array, number: jax.Array) -> "Group":
        """`number` counts the groups of all the launches."""
        return cls(*(table[batch, number, field] for field in range(len(cls._fields))))

    @property
    def sink(self) -> jax.Array:
        """The first key that any of its rows sees."""
        return self.low - BLOCK


class Anchored[A](NamedTuple):
    """What the anchor kernel finds. Each is float32 [B, K, G, N / K, step, ...].

    The last four are the `selection.estimate.Statistics` of the scaled queries. Rows with no say
    hold anything, and so do blocks with no such row or with no candidates.
    """

    anchors: A  # [..., 128], in nats.
    centre_scores: A  # [..., 128]
    spread: A  # [..., 128]
    mean: A  # [..., D]
    variance: A  # [..., D]


class Lists[A](NamedTuple):
    """All that each group of each head sees, in order: sink, stripes, window.

    A launch's lists run over (B, N, its groups). Each has `room` for every key, which is S rounded
    up to whole blocks. Entries past a list's end hold anything.
    """

    ids: A  # int32 [lists, room]: the position of each entry's key.
    dropped: A  # int32 [lists]: how many keys before its window are not in it.
    ranks: A  # int32 [lists]: those with the lowest should start first.
    # float32 [lists, room]: the log of each entry's weight, over the soft cap or else the scale.
    # None under a theta, where every weight is 1.
    biases: A | None


class Operands[A](NamedTuple):
    """Of one launch of an attention kernel, forward or backward. See `Lists`."""

    query: A  # [B, T, N, D]
    key: A  # [B, S, K, D]
    value: A  # [B, S, K, D]
    # int32 [B, 3], positions: of the query array's first row, one past its last real row, and of
    # the launch's first row.
    spans: A
    ids: A  # int32 [lists, room]
    shifts: A  # int32 [lists]: the window's key at position p is entry `p - shift`.
    order: A  # int32 [lists]: the lists, in the order in which to start them.
    out: A | None  # [B, T, N, D], of which the launch writes its own rows; or None, to write none.
    # int32 [lists, step * 128]: the first entry that each row sees. None if all are 0.
    first_entries: A | None = None
    biases: A | None = None  # float32 [lists, room]


class Residuals[A](NamedTuple):
    """What the backward kernels need as well."""

    d_out: A  # [B, T, N, D]
    lse: A  # float32 [lists, step * 128]. Infinite in rows that are not real.
    delta: A  # float32 [lists, step * 128]: `out . d_out - d_lse`, and 0 in those rows.


def pad_to(x: jax.Array, axis: int, size: int) -> jax.Array:
    """With zeros at the end of `axis`."""
    return jnp.pad(x, [(0, size - x.shape[d] if d == axis else 0) for d in range(x.ndim)])


def div(x: jax.Array, by: int) -> jax.Array:
    """`x // by` for `x >= 0`, without the sign fix-up that `//` would put in a kernel."""
    return lax.div(x, jnp.int32(by))


def div_up(x: jax.Array, by: int) -> jax.Array:
    """`div`, rounded up."""
    return div(x + (by - 1), by)


def rem(x: jax.Array, by: int) -> jax.Array:
    """`x % by` for `x >= 0`."""
    return lax.rem(x, jnp.int32(by))
