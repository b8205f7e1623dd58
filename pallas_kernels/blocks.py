"""What every kernel knows of the geometry: where its block of query rows lies."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

BLOCK = 128  # Query rows in a block; also the width of the sink and of the window's overhang.
STRIP = 64  # Rows that a thread block of the decoding kernel takes, counted over its query heads.
WORD = 32  # Keys in one word of a bitmask.
LOG2_E = math.log2(math.e)
# A finite start for a running maximum, so that `old - new` is never `inf - inf`.
LOWEST = -1e30

type Ref = Any  # Pallas has no public type that covers both a ref and a view of one.


class Block(NamedTuple):
    """The rows that a thread block takes, on absolute positions."""

    offset: jax.Array  # Position of the query array's first row.
    first: jax.Array  # Position of the block's first row.
    stop: jax.Array  # One past the block's last real row.

    @classmethod
    def load(cls, spans: Ref, batch: jax.Array, index: jax.Array, rows: int = BLOCK) -> "Block":
        """`spans[b]` is (first query, one past the last real query, start of the launch)."""
        first = spans[batch, 2] + index * rows
        return cls(spans[batch, 0], first, jnp.minimum(spans[batch, 1], first + rows))

    @property
    def is_live(self) -> jax.Array:
        return jnp.maximum(self.first, self.offset) < self.stop

    def real_rows(self, positions: jax.Array) -> jax.Array:
        """The nearest real row of the query array to each position: padding is never read."""
        return jnp.minimum(jnp.maximum(positions, self.offset), self.stop - 1) - self.offset


class Group(NamedTuple):
    """Where a group lies, on absolute positions. A *table* of them is int32 [B, groups, 6]."""

    offset: jax.Array  # Position of the query array's first row.
    start: jax.Array
    stop: jax.Array  # One past its last real row.
    say_stop: jax.Array  # One past its last row that has a say.
    low: jax.Array  # Its candidates are `[low, high)`.
    high: jax.Array

    @classmethod
    def load(cls, table: Ref, batch: jax.Array, number: jax.Array) -> "Group":
        return cls(*(table[batch, number, field] for field in range(len(cls._fields))))

    @property
    def sink(self) -> jax.Array:
        """The first key that any of its rows sees."""
        return self.low - BLOCK


class Lists(NamedTuple):
    """All that each group of each head sees, in order. Entries outside a list hold anything."""

    ids: Ref  # int32 [lists, capacity]
    dropped: Ref  # int32 [lists]: how many keys before its window are not in it.
    ranks: Ref  # int32 [lists]: those with the lowest should start first.
    biases: Ref  # See `Operands`. None under a theta.


class Operands(NamedTuple):
    """Of one launch of an attention kernel, as arrays or as refs. Lists run over (B, N, groups)."""

    query: Ref  # [B, T, N, D]
    key: Ref  # [B, S, K, D]
    value: Ref
    spans: Ref  # int32 [B, 3]: see `Block.load`.
    ids: Ref  # int32 [lists, capacity]
    dropped: Ref  # int32 [lists]: the key at position p of the window is entry `p - dropped`.
    order: Ref  # int32 [lists]: the order in which to start them.
    out: Ref  # [B, T, N, D], of which the launch writes its own rows.
    lows: Ref = None  # int32 [lists, step * 128]: each row's first entry, if not all are 0.
    # float32, like the ids: the log of each entry's weight, over the soft cap or else the scale.
    biases: Ref = None


class Residuals(NamedTuple):
    """What the backward kernels need as well."""

    d_out: Ref  # [B, T, N, D]
    lse: Ref  # float32 [lists, step * 128]. Infinite in rows that are not real.
    delta: Ref  # Likewise, but 0 there.


def pad_to(x: jax.Array, axis: int, size: int) -> jax.Array:
    return jnp.pad(x, [(0, size - x.shape[d] if d == axis else 0) for d in range(x.ndim)])


def div(x: jax.Array, by: int) -> jax.Array:
    """`x // by` for `x >= 0`, without the sign fix-up that `//` would put in a kernel."""
    return lax.div(x, jnp.int32(by))


def rem(x: jax.Array, by: int) -> jax.Array:
    return lax.rem(x, jnp.int32(by))
