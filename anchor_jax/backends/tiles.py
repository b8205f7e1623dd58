"""Plain XLA loops over the keys that one sequence's rows attend to, a tile at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.core.mask import Mask
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD

# Keys in one step: wide while they last, since XLA's matmuls run fastest there, then narrow, so
# that little of the last tile is wasted.
_WIDE, _NARROW = 512, 256

# Takes a tile's keys, which are all real, and which of them count.
type Visit[T] = Callable[[jax.Array, jax.Array | None, T], T]


def over_exact_region[T](mask: Mask, step: int, first: jax.Array, visit: Visit[T], state: T) -> T:
    """Of the block at `first`, less the tiles that no row sees. Counts are [128, keys]."""
    positions = first + jnp.arange(BLOCK)
    firsts = mask.firsts(positions)
    low, high = (x[0] for x in mask.candidates(step, first[None] - first % (step * BLOCK)))

    def entry_of(key: jax.Array) -> jax.Array:
        return key - jnp.where(key < low, 0, high - low)

    def add(entry: jax.Array, width: int, state: T) -> T:
        entries = entry + jnp.arange(width)
        ids = entries + jnp.where(entries < low, 0, high - low)
        is_visible = (ids >= firsts[:, None]) & (ids <= positions[:, None])
        return visit(jnp.minimum(ids, mask.stop - 1), is_visible, state)

    begin, end = entry_of(firsts[0]), entry_of(jnp.minimum(positions[-1], mask.stop - 1)) + 1
    count = jnp.where(mask.is_real(positions).any(), end - begin, 0)
    return _wide_then_narrow(begin, count, (_NARROW, BLOCK), add, state)


def over_stripes[T](words: jax.Array, filler: jax.Array, visit: Visit[T], state: T) -> T:
    """Of one list. The last tile is filled up with the key `filler`. Counts are [keys], or None."""
    ends = jnp.cumsum(lax.population_count(words).astype(jnp.int32))

    def add(first: jax.Array, width: int, state: T) -> T:
        ranks = first + jnp.arange(width)
        ids = jnp.where(ranks < ends[-1], _nth_key(words, ends, ranks), filler)
        return visit(ids, None if width == _WIDE else ranks < ends[-1], state)

    return _wide_then_narrow(0, ends[-1], (_WIDE, _NARROW), add, state)


def gather(x: jax.Array, ids: jax.Array) -> jax.Array:
    return x.at[ids].get(mode="promise_in_bounds")


def _wide_then_narrow[T](
    begin: jax.Array | int,
    count: jax.Array,
    widths: tuple[int, int],
    add: Callable[[jax.Array, int, T], T],
    state: T,
) -> T:
    wide, narrow = widths
    state = lax.fori_loop(0, count // wide, lambda i, x: add(begin + i * wide, wide, x), state)
    rest = (count // wide * (wide // narrow), -(-count // narrow))
    return lax.fori_loop(*rest, lambda i, x: add(begin + i * narrow, narrow, x), state)


def _nth_key(words: jax.Array, ends: jax.Array, ranks: jax.Array) -> jax.Array:
    """The key of each rank among the set bits: find its word, then halve the word five times."""
    index = jnp.minimum(jnp.searchsorted(ends, ranks, "right", method="scan"), len(words) - 1)
    word, left = words[index], (ends[index] - ranks).astype(jnp.uint32)  # Set bits from it upwards.
    bit = jnp.zeros_like(word)
    for half in (16, 8, 4, 2, 1):
        bit = jnp.where(lax.population_count(word >> (bit + half)) >= left, bit + half, bit)
    return index * WORD + bit.astype(jnp.int32)
