"""Plain XLA loops over the keys that one sequence's rows attend to, a tile at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.core import bits
from anchor_jax.core.mask import Mask
from anchor_jax.pallas_kernels import sampling
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, Index

# Keys in a tile: wide while they last, since XLA's matmuls run fastest there, then narrow, so that
# little of the last tile is wasted.
_STRIPE_WIDTHS = (2048, 512, 256)
_EXACT_WIDTHS = (256, BLOCK)

# Takes the positions of a tile's keys, int32 [width], which are all real; what the rows make of
# those keys; and the state so far.
type Visit[State] = Callable[[jax.Array, jax.Array, State], State]


def over_exact_region[State](
    mask: Mask, step: int, first: jax.Array, visit: Visit[State], state: State
) -> State:
    """Over the sink and the window of the block at the position `first`, as far as its rows see.

    `visit` also gets which of the keys each row sees, bool [128, width].
    """
    positions = first + jnp.arange(BLOCK)
    first_keys = mask.firsts(positions)
    group_start = first[None] - first % (step * BLOCK)
    low, high = (x[0] for x in mask.candidates(step, group_start))

    # An entry is a key's position with the candidates cut out, so that the window follows the sink.
    def entry_of(position: jax.Array) -> jax.Array:
        return position - jnp.where(position < low, 0, high - low)

    def one_tile(first_entry: jax.Array, width: int, state: State) -> State:
        entries = first_entry + jnp.arange(width)
        ids = entries + jnp.where(entries < low, 0, high - low)  # Back to positions.
        is_visible = (ids >= first_keys[:, None]) & (ids <= positions[:, None])
        return visit(jnp.minimum(ids, mask.stop - 1), is_visible, state)

    start = entry_of(first_keys[0])
    stop = entry_of(jnp.minimum(positions[-1], mask.stop - 1)) + 1
    count = jnp.where(mask.is_real(positions).any(), stop - start, 0)
    return _wide_then_narrow(start, count, _EXACT_WIDTHS, one_tile, state)


def over_stripes[State](
    planes: jax.Array, filler: jax.Array, visit: Visit[State], state: State
) -> State:
    """Over the stripes of one list, whose codes are `planes`, uint32 [planes, W].

    `visit` also gets the log of each key's weight, float32 [width]. The last tile is filled up with
    the key `filler`, at a weight of 0.
    """
    words = bits.union(planes)  # [W]
    counts = jnp.cumsum(lax.population_count(words).astype(jnp.int32))  # Up to each word's end.

    def one_tile(first_rank: jax.Array, width: int, state: State) -> State:
        ranks = first_rank + jnp.arange(width)  # A stripe's rank is how many lie before it.
        is_stripe = ranks < counts[-1]
        ids = jnp.where(is_stripe, _position_of(ranks, words, counts), filler)
        log_weights = sampling.log_weights(bits.numbers_at(planes, ids))
        log_weights = jnp.where(is_stripe, log_weights, -jnp.inf)
        # The barrier keeps XLA from looking a weight up again for every row.
        return visit(ids, lax.optimization_barrier(log_weights), state)

    # Each width is compiled, so leave out those that few lists of so short a sequence would fill.
    *wide, narrowest = _STRIPE_WIDTHS
    wide = [width for width in wide if 2 * width < WORD * len(words)]
    return _wide_then_narrow(0, counts[-1], (*wide, narrowest), one_tile, state)


def gather(x: jax.Array, ids: jax.Array) -> jax.Array:
    """`x[ids]`, for ids that are all in bounds."""
    return x.at[ids].get(mode="promise_in_bounds")


def _wide_then_narrow[State](
    start: Index,
    count: jax.Array,
    widths: tuple[int, ...],
    one_tile: Callable[[jax.Array, int, State], State],
    state: State,
) -> State:
    """Covers `count` places from `start` on, by `one_tile(its first place, width, state)`.

    It takes whole tiles of each width in turn. Those of the last width cover all that is left.
    """

    def nth_tile(start: Index, width: int, number: jax.Array, state: State) -> State:
        return one_tile(start + number * width, width, state)

    for width in widths:
        tiles = -(-count // width) if width == widths[-1] else count // width
        state = lax.fori_loop(0, tiles, functools.partial(nth_tile, start, width), state)
        start = start + tiles * width
        count = count - tiles * width
    return state


def _position_of(ranks: jax.Array, words: jax.Array, counts: jax.Array) -> jax.Array:
    """That of the set bit of each rank: find its word, and then halve the word five times."""
    index = jnp.searchsorted(counts, ranks, "right", method="scan")
    index = jnp.minimum(index, len(words) - 1)
    word = words[index]
    from_it_up = (counts[index] - ranks).astype(jnp.uint32)  # Of the word's set bits.
    bit = jnp.zeros_like(word)
    for half in (16, 8, 4, 2, 1):
        is_higher = lax.population_count(word >> (bit + half)) >= from_it_up
        bit = jnp.where(is_higher, bit + half, bit)
    return index * WORD + bit.astype(jnp.int32)
