"""Plain XLA loops over the keys that one sequence's rows attend to, a tile at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.core import bits
from anchor_jax.core.mask import Mask
from anchor_jax.pallas_kernels import sampling
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD

# Keys in one step: wide while they last, since XLA's matmuls run fastest there, then narrow, so
# that little of the last tile is wasted.
_STRIPE_WIDTHS, _EXACT_WIDTHS = (2048, 512, 256), (256, BLOCK)

# Takes a tile's keys, which are all real, and what the rows make of them.
type Visit[T] = Callable[[jax.Array, jax.Array, T], T]


def over_exact_region[T](mask: Mask, step: int, first: jax.Array, visit: Visit[T], state: T) -> T:
    """Of the block at `first`, less the tiles that no row sees. It gives what each row sees."""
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
    return _wide_then_narrow(begin, count, _EXACT_WIDTHS, add, state)


def over_stripes[T](planes: jax.Array, filler: jax.Array, visit: Visit[T], state: T) -> T:
    """Of one list, [planes, W]. It gives the log of each key's weight.

    The last tile is filled up with the key `filler`, at a weight of 0.
    """
    words = bits.union(planes)
    ends = jnp.cumsum(lax.population_count(words).astype(jnp.int32))

    def add(first: jax.Array, width: int, state: T) -> T:
        ranks = first + jnp.arange(width)
        is_stripe = ranks < ends[-1]
        ids = jnp.where(is_stripe, _nth_key(words, ends, ranks), filler)
        log_weights = sampling.log_weights(bits.numbers_at(planes, ids))
        log_weights = jnp.where(is_stripe, log_weights, -jnp.inf)
        # The barrier keeps XLA from looking a weight up again for every row.
        return visit(ids, lax.optimization_barrier(log_weights), state)

    # Each width is compiled, so leave out those that few lists of so short a sequence would fill.
    widths = [x for x in _STRIPE_WIDTHS[:-1] if 2 * x < WORD * len(words)]
    return _wide_then_narrow(0, ends[-1], (*widths, _STRIPE_WIDTHS[-1]), add, state)


def gather(x: jax.Array, ids: jax.Array) -> jax.Array:
    return x.at[ids].get(mode="promise_in_bounds")


def _wide_then_narrow[T](
    begin: jax.Array | int,
    count: jax.Array,
    widths: tuple[int, ...],
    add: Callable[[jax.Array, int, T], T],
    state: T,
) -> T:
    """Whole tiles of each width in turn. Those of the last width cover all that is left."""
    for width in widths:
        tiles = -(-count // width) if width == widths[-1] else count // width

        def one_tile(i: jax.Array, state: T, begin: Any = begin, width: int = width) -> T:
            return add(begin + i * width, width, state)

        state = lax.fori_loop(0, tiles, one_tile, state)
        begin, count = begin + tiles * width, count - tiles * width
    return state


def _nth_key(words: jax.Array, ends: jax.Array, ranks: jax.Array) -> jax.Array:
    """The key of each rank among the set bits: find its word, then halve the word five times."""
    index = jnp.minimum(jnp.searchsorted(ends, ranks, "right", method="scan"), len(words) - 1)
    word, left = words[index], (ends[index] - ranks).astype(jnp.uint32)  # Set bits from it upwards.
    bit = jnp.zeros_like(word)
    for half in (16, 8, 4, 2, 1):
        bit = jnp.where(lax.population_count(word >> (bit + half)) >= left, bit + half, bit)
    return index * WORD + bit.astype(jnp.int32)
