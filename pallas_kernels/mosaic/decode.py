"""The decoding kernel: dense attention of a few rows over many keys, which it reads where they lie.

In: `query` [B, T, N, D], a cache's `keys` and `values` [L, B, S, K, D], and what each row may see.
Out: an unfinished softmax for each split, which XLA joins into `Sums` [B, T, N].
Grid: (B, splits, K, strips), as one axis.

The query heads of one KV head all read the same keys, so they are rows of the same matmul. Here a
*query* is one row of one such head: a KV head has `T * N / K`, and takes them in strips of 64.

So few strips cannot fill a GPU, and the keys are cut into *splits*. The splits divide the keys that
a strip can see, and not the whole cache. So a short sequence fills the GPU too, and nothing past
its length is read.

One warpgroup gathers and multiplies. Tiles of keys and of values are gathered in turn, three ahead
of the matmul that is running. Each wait ends in a barrier, after which the slot before is free.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels.blocks import LOG2_E, STRIP, div, div_up, rem
from anchor_jax.pallas_kernels.mosaic import layouts, softmax
from anchor_jax.pallas_kernels.mosaic.compat import load_uncoalesced, store_uncoalesced
from anchor_jax.pallas_kernels.mosaic.layouts import PER_ROW, ROW_IDS, along_rows, iota
from anchor_jax.pallas_kernels.mosaic.options import THREAD_BLOCKS, Options
from anchor_jax.pallas_kernels.mosaic.softmax import Running, Scaling

_STAGES = 2  # Tiles of keys, and of values, that shared memory holds at once.
_LEAST_KEYS = 256  # In a split. With fewer, starting and ending would take longer than the keys.
_MOST_THREAD_BLOCKS = 4 * THREAD_BLOCKS  # Beyond this, a batch fills the GPU with fewer splits.
_LOW, _HIGH = 0, 1  # Along the second axis of the bounds.


class Sums(NamedTuple):
    """A softmax before its division, in float32. A row that saw no key has a `total` of 0."""

    top: jax.Array  # In nats.
    total: jax.Array
    weighted: jax.Array  # With a last axis of D.


class _Sizes(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    queries: int  # Of one KV head.
    strips: int  # Of those.
    splits: int


class _Inputs[A](NamedTuple):
    """The first three have the four axes that a gather takes."""

    query: A  # [B, T * N, 1, D]
    keys: A  # [L * B, S, K, D]
    values: A  # [L * B, S, K, D]
    layer: A  # int32 [1]
    bounds: A  # int32 [B, 2, strips * 64]


class _Outputs[A](NamedTuple):
    """Each split's `Sums`."""

    weighted: A  # [B * splits, queries, K, D]
    top: A  # [B * splits, K, strips * 64]
    total: A  # [B * splits, K, strips * 64]


class _Scratch[A](NamedTuple):
    """In shared memory. Tile t takes slot `t % 2`."""

    queries: A  # [64, D]
    keys: A  # [2, key_tile, D]
    values: A  # [2, key_tile, D]


def attend_in_splits(
    query: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    layer: jax.Array,
    bounds: jax.Array,
    *,
    reach: int,
    scale: float,
    cap: float | None,
    options: Options,
) -> Sums:
    """`query` [B, T, N, D] over `keys` and `values` [L, B, S, K, D], as sums [B, T, N].

    Args:
        layer: int32 [1]. One that is out of range is taken for the nearest.
        bounds: int32 [B, 2, strips * 64]. Each query sees the keys from its first bound up to its
            second, which are within `[0, S]` and never fall along a strip. Row t has the queries
            from `t * N / K` on.
        reach: The most keys that a strip can span. It only sets the number of splits.
    """
    batch_size, length, heads, head_dim = query.shape
    layers, _, _, kv_heads, _ = keys.shape
    heads_per_kv = heads // kv_heads
    queries = length * heads_per_kv
    strips = bounds.shape[2] // STRIP
    splits = _count_splits(batch_size, kv_heads * strips, reach)
    sizes = _Sizes(layers, heads, kv_heads, queries, strips, splits)

    weighted = jax.ShapeDtypeStruct((batch_size * splits, queries, kv_heads, head_dim), jnp.float32)
    per_query = jax.ShapeDtypeStruct((batch_size * splits, kv_heads, strips * STRIP), jnp.float32)
    slots = layouts.swizzled((_STAGES, options.decoding_tile(head_dim), head_dim), query.dtype)
    found = options.run(
        functools.partial(_body, sizes, Scaling(scale, cap), options),
        "anchor_decode",
        inputs=_Inputs(
            query.reshape(batch_size, length * heads, 1, head_dim),
            lax.collapse(keys, 0, 2),
            lax.collapse(values, 0, 2),
            layer,
            bounds,
        ),
        outputs=_Outputs(weighted, top=per_query, total=per_query),
        scratch=_Scratch(layouts.swizzled((STRIP, head_dim), query.dtype), slots, slots),
        grid={"program": batch_size * splits * kv_heads * strips},
    )

    def by_split(x: jax.Array) -> jax.Array:
        """[B * splits, queries, K, ...] to [B, splits, queries, K, ...]."""
        return x.reshape(batch_size, splits, *x.shape[1:])

    def by_head(x: jax.Array) -> jax.Array:
        """[B, queries, K, ...] to [B, T, N, ...]."""
        x = x.reshape(batch_size, length, heads_per_kv, *x.shape[2:])
        return lax.collapse(x.swapaxes(2, 3), 2, 4)

    top = found.top[:, :, :queries].swapaxes(1, 2)  # [B * splits, queries, K]
    total = found.total[:, :, :queries].swapaxes(1, 2)
    joined = _joined(Sums(by_split(top), by_split(total), by_split(found.weighted)))
    return Sums(*map(by_head, joined))


def _body(
    sizes: _Sizes,
    scaling: Scaling,
    options: Options,
    inputs: _Inputs[Ref],
    outputs: _Outputs[Ref],
    scratch: _Scratch[Ref],
) -> None:
    moves = options.moves
    key_tile = scratch.keys.shape[1]
    later_gathers = 2 * _STAGES - 2  # Those in flight behind the one that is needed now.

    # Thread blocks that start together read the same keys, or those of the next head.
    program = lax.axis_index("program")
    strip = rem(program, sizes.strips)
    kv_head = rem(div(program, sizes.strips), sizes.kv_heads)
    batch_and_split = div(program, sizes.strips * sizes.kv_heads)
    batch = div(batch_and_split, sizes.splits)
    split = rem(batch_and_split, sizes.splits)
    layer = jnp.minimum(jnp.maximum(inputs.layer[0], 0), sizes.layers - 1)
    layer_and_batch = layer * inputs.query.shape[0] + batch

    # The strip sees keys in `[low, high)`, and all of its queries see `[all_low, all_high)`.
    first_query = strip * STRIP
    low = inputs.bounds[batch, _LOW, first_query]
    all_high = inputs.bounds[batch, _HIGH, first_query]
    all_low = inputs.bounds[batch, _LOW, first_query + (STRIP - 1)]
    high = inputs.bounds[batch, _HIGH, first_query + (STRIP - 1)]
    first_key, tiles = _keys_of(split, sizes.splits, low, high, key_tile)

    def gather_queries() -> None:
        heads_per_kv = sizes.heads // sizes.kv_heads
        queries = jnp.minimum(first_query + iota(STRIP, ROW_IDS), sizes.queries - 1)
        rows = div(queries, heads_per_kv)
        # From a count over (T, N / K) to one over (T, N): each row before has other KV heads' too.
        ids = queries + rows * (sizes.heads - heads_per_kv) + kv_head * heads_per_kv
        moves.gather_rows(inputs.query, batch, jnp.int32(0), ids, scratch.queries)

    def gather(source: Ref, slots: Ref, tile: jax.Array) -> None:
        @pl.when(tile < tiles)
        def _() -> None:
            # Past the end, the last key again. Its weight is 0, but 0 times padding may be NaN.
            ids = jnp.minimum(first_key + tile * key_tile + iota(key_tile, ROW_IDS), high - 1)
            moves.gather_rows(source, layer_and_batch, kv_head, ids, slots.at[rem(tile, _STAGES)])

        moves.commit_gathers()  # Even with nothing to copy: the waits count the commits.

    def masked(scores: jax.Array, tile_start: jax.Array) -> jax.Array:
        def bounding_columns(side: int) -> jax.Array:
            bounds = inputs.bounds.at[batch, side, pl.ds(first_query, STRIP)]
            return load_uncoalesced(bounds, PER_ROW) - tile_start  # [64]

        lows = bounding_columns(_LOW)
        highs = bounding_columns(_HIGH)
        columns = layouts.matrix_iota(scores.shape, 1)
        is_seen = (columns >= along_rows(lows, key_tile)) & (columns < along_rows(highs, key_tile))
        return jnp.where(is_seen, scores, -jnp.inf)

    def one_tile(tile: jax.Array, running: Running) -> Running:
        slot = rem(tile, _STAGES)
        tile_start = first_key + tile * key_tile

        # Q @ K. All warps have left the last tile's values, so that slot takes the next ones.
        moves.wait_gathers(but=later_gathers, fence=options.needs_fence)
        gather(inputs.values, scratch.values, tile + _STAGES - 1)
        products = options.products((scratch.queries, scratch.keys.at[slot]))  # [64, key_tile]
        scores = scaling.squashed(products)

        # The softmax, and P @ V. All warps have left this tile's keys.
        moves.wait_gathers(but=later_gathers, fence=options.needs_fence)
        gather(inputs.keys, scratch.keys, tile + _STAGES)
        is_at_edge = (tile_start < all_low) | (tile_start + key_tile > all_high)
        scores = lax.cond(is_at_edge, lambda: masked(scores, tile_start), lambda: scores)
        update = softmax.update(scores, running.top, running.total, scaling.factor)
        result = options.scale_rows(running.result, update.decay)
        weights = update.weights.astype(scratch.values.dtype)
        result = options.multiply_add(result, weights, scratch.values.at[moves.afresh(slot)])
        return Running(result, update.top, update.total)

    # Fill every slot but the last of the values. The queries land with the first keys.
    pl.when(tiles > 0)(gather_queries)
    for tile in range(_STAGES):
        gather(inputs.keys, scratch.keys, jnp.int32(tile))
        if tile < _STAGES - 1:
            gather(inputs.values, scratch.values, jnp.int32(tile))

    running = lax.fori_loop(0, tiles, one_tile, Running.empty(scratch.queries.shape))

    moves.store_rows(running.result, outputs.weighted, batch_and_split, kv_head, first_query)
    my_strip = (batch_and_split, kv_head, pl.ds(first_query, STRIP))
    store_uncoalesced(outputs.top.at[my_strip], running.top * (1 / LOG2_E))  # From bits to nats.
    store_uncoalesced(outputs.total.at[my_strip], running.total)


def _joined(splits: Sums) -> Sums:
    """[B, splits, ...] to [B, ...]."""
    top = splits.top.max(1)
    decays = jnp.exp(splits.top - top[:, None])
    total = (splits.total * decays).sum(1)
    weighted = (splits.weighted * decays[..., None]).sum(1)
    return Sums(top, total, weighted)


def _count_splits(batch_size: int, thread_blocks_per_split: int, reach: int) -> int:
    """Enough for each sequence to fill the GPU alone, since the others may be short."""
    per_sequence = min(THREAD_BLOCKS, _MOST_THREAD_BLOCKS // batch_size)
    return max(min(per_sequence // thread_blocks_per_split, pl.cdiv(reach, _LEAST_KEYS)), 1)


def _keys_of(
    split: jax.Array, splits: int, low: jax.Array, high: jax.Array, key_tile: int
) -> tuple[jax.Array, jax.Array]:
    """One split's first key of those in `[low, high)`, and how many tiles it has: maybe none."""
    all_tiles = div_up(jnp.maximum(high - low, 0), key_tile)
    per_split = jnp.maximum(div_up(all_tiles, splits), _LEAST_KEYS // key_tile)
    tiles_before = split * per_split
    first_key = low + tiles_before * key_tile
    return first_key, jnp.minimum(jnp.maximum(all_tiles - tiles_before, 0), per_split)
