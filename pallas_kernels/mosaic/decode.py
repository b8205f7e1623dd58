"""The decoding kernel: dense attention of a few rows over many keys, which it reads where they lie.

A few rows cannot fill a GPU, so the keys are cut into *splits*. A thread block takes one split of
one KV head, and a *strip* of 64 of that head's *entries*: an entry is one row of one of the query
heads that share it. It leaves an unfinished softmax, and XLA joins those of the splits.

The splits divide the keys that a strip can see, and not the whole cache. So a short sequence fills
the GPU too, and nothing past its length is read.

One warpgroup gathers and multiplies. Tiles of keys and of values are gathered in turn, three ahead
of the matmul that is running. Each wait ends in a barrier, after which the slot before is free.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith, vector

from anchor_jax.pallas_kernels.blocks import LOG2_E, STRIP, Ref, div, rem
from anchor_jax.pallas_kernels.mosaic import softmax, standins
from anchor_jax.pallas_kernels.mosaic.addresses import advance, like, start_of, thread_bits
from anchor_jax.pallas_kernels.mosaic.compat import store_uncoalesced
from anchor_jax.pallas_kernels.mosaic.layouts import (
    MATRIX,
    PER_ROW,
    ROW_IDS,
    SCALAR,
    along_rows,
    filled,
    iota,
    swizzled,
)
from anchor_jax.pallas_kernels.mosaic.options import THREAD_BLOCKS, Options

_STAGES = 2  # Tiles of keys, and of values, that shared memory holds at once.
_LEAST_KEYS = 256  # In a split. With fewer, starting and ending would take longer than the keys.
_MOST_BLOCKS = 4 * THREAD_BLOCKS  # Beyond this, a batch fills the GPU with fewer splits.

type _State = tuple[jax.Array, jax.Array, jax.Array]  # The result, its maximum and its sum.


class Sums(NamedTuple):
    """A softmax before its division, in float32. A row that saw no key has a `total` of 0."""

    top: jax.Array  # In nats.
    total: jax.Array
    weighted: jax.Array  # With a last axis of D.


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
    """`query` [B, T, N, D] over `keys` and `values` [layers, B, S, K, D], as sums [B, T, N].

    Args:
        layer: int32 [1]. One that is out of range is taken for the nearest.
        bounds: int32 [B, 2, strips * 64]. Each entry sees the keys from its first bound up to its
            second, which are within `[0, S]` and never fall along a strip. Row t has the entries
            from `t * N / K` on.
        reach: The most keys that a strip can span. It only sets the number of splits.
    """
    batch_size, length, heads, head_dim = query.shape
    layers, _, _, kv_heads, _ = keys.shape
    shared, strips = heads // kv_heads, bounds.shape[2] // STRIP
    entries, splits = length * shared, _count_splits(batch_size, kv_heads * strips, reach)
    moves, scaling = options.moves, softmax.Scale(scale, cap)
    key_tile = options.decoding_tile(head_dim)
    store_rows = standins.scatter_rows if options.interpret else _store_rows

    def body(
        q_ref: Ref, k_ref: Ref, v_ref: Ref, layer_ref: Ref, bounds_ref: Ref, *refs: Ref
    ) -> None:
        weighted_ref, top_ref, total_ref, queries, key_slots, value_slots = refs
        # Thread blocks that start together read the same keys, or those of the next head.
        program = lax.axis_index("program")
        strip, kv_head = rem(program, strips), rem(div(program, strips), kv_heads)
        part = div(program, strips * kv_heads)
        batch, split = div(part, splits), rem(part, splits)
        sequence = jnp.minimum(jnp.maximum(layer_ref[0], 0), layers - 1) * batch_size + batch

        # The strip sees keys in `[low, high)`, and all of its entries see `[all_low, all_high)`.
        entry = strip * STRIP
        low, all_high = (bounds_ref[batch, side, entry] for side in range(2))
        all_low, high = (bounds_ref[batch, side, entry + (STRIP - 1)] for side in range(2))
        first, tiles = _share_of(split, splits, low, high, key_tile)

        def bring_queries() -> None:
            mine = jnp.minimum(entry + iota(STRIP, ROW_IDS), entries - 1)
            rows = lax.div(mine, jnp.int32(shared))
            ids = mine + rows * (heads - shared) + kv_head * shared
            moves.gather_rows(q_ref, batch, jnp.int32(0), ids, queries)

        def bring(source: Ref, slots: Ref, tile: jax.Array) -> None:
            @pl.when(tile < tiles)
            def _() -> None:
                # Past the end, the last key again. Its weight is 0, but 0 times padding may be NaN.
                ids = jnp.minimum(first + tile * key_tile + iota(key_tile, ROW_IDS), high - 1)
                moves.gather_rows(source, sequence, kv_head, ids, slots.at[rem(tile, _STAGES)])

            moves.commit_gathers()

        def masked(scores: jax.Array, start: jax.Array) -> jax.Array:
            mine = (bounds_ref.at[batch, side, pl.ds(entry, STRIP)] for side in range(2))
            lows, highs = (plgpu.load(x, layout=PER_ROW, optimized=False) - start for x in mine)
            columns = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX)
            is_seen = (columns >= along_rows(lows, key_tile)) & (
                columns < along_rows(highs, key_tile)
            )
            return jnp.where(is_seen, scores, -jnp.inf)

        def one_tile(tile: jax.Array, state: _State) -> _State:
            result, top, total = state
            slot, start = rem(tile, _STAGES), first + tile * key_tile
            moves.wait_gathers(but=2 * _STAGES - 2, fence=options.needs_fence)
            bring(v_ref, value_slots, tile + _STAGES - 1)
            scores = scaling.squashed(options.scores((queries, key_slots.at[slot])))

            moves.wait_gathers(but=2 * _STAGES - 2, fence=options.needs_fence)
            bring(k_ref, key_slots, tile + _STAGES)
            is_at_edge = (start < all_low) | (start + key_tile > all_high)
            scores = lax.cond(is_at_edge, lambda: masked(scores, start), lambda: scores)
            weights, decay, top, total = softmax.update(scores, top, total, scaling.factor)
            result = options.multiply_add(
                options.scale_rows(result, decay),
                weights.astype(query.dtype),
                value_slots.at[moves.afresh(slot)],
            )
            return result, top, total

        pl.when(tiles > 0)(bring_queries)
        for tile in range(_STAGES):
            bring(k_ref, key_slots, jnp.int32(tile))
            if tile < _STAGES - 1:
                bring(v_ref, value_slots, jnp.int32(tile))

        empty = (filled(queries.shape, 0, jnp.float32), *softmax.start(STRIP))
        result, top, total = lax.fori_loop(0, tiles, one_tile, empty)
        store_rows(result, weighted_ref, part, kv_head, entry)
        store_uncoalesced(top_ref.at[part, kv_head, pl.ds(entry, STRIP)], top * (1 / LOG2_E))
        store_uncoalesced(total_ref.at[part, kv_head, pl.ds(entry, STRIP)], total)

    parts = batch_size * splits
    per_entry = jax.ShapeDtypeStruct((parts, kv_heads, strips * STRIP), jnp.float32)
    slots = swizzled((_STAGES, key_tile, head_dim), query.dtype)
    weighted, top, total = options.kernel(
        body,
        "anchor_decode",
        out_type=(
            jax.ShapeDtypeStruct((parts, entries, kv_heads, head_dim), jnp.float32),
            per_entry,
            per_entry,
        ),
        scratch_types=(swizzled((STRIP, head_dim), query.dtype), slots, slots),
        grid=(parts * kv_heads * strips,),
        grid_names=("program",),
    )(
        query.reshape(batch_size, length * heads, 1, head_dim),
        lax.collapse(keys, 0, 2),
        lax.collapse(values, 0, 2),
        layer,
        bounds,
    )

    def by_head(x: jax.Array) -> jax.Array:
        """[B, entries, K, ...] to [B, T, N, ...]."""
        x = x.reshape(batch_size, length, shared, *x.shape[2:])
        return lax.collapse(x.swapaxes(2, 3), 2, 4)

    top, total = (x[:, :, :entries].swapaxes(1, 2) for x in (top, total))
    by_split = (x.reshape(batch_size, splits, *x.shape[1:]) for x in (top, total, weighted))
    return Sums(*map(by_head, _joined(Sums(*by_split))))


def _joined(splits: Sums) -> Sums:
    """Along axis 1."""
    top = splits.top.max(1)
    shares = jnp.exp(splits.top - top[:, None])
    return Sums(top, (splits.total * shares).sum(1), (splits.weighted * shares[..., None]).sum(1))


def _count_splits(batch_size: int, blocks_per_split: int, reach: int) -> int:
    """Enough for each sequence to fill the GPU alone, since the others may be short."""
    blocks = min(THREAD_BLOCKS, _MOST_BLOCKS // batch_size)
    return max(min(blocks // blocks_per_split, pl.cdiv(reach, _LEAST_KEYS)), 1)


def _share_of(
    split: jax.Array, splits: int, low: jax.Array, high: jax.Array, key_tile: int
) -> tuple[jax.Array, jax.Array]:
    """One split's first key of those in `[low, high)`, and how many tiles it has."""
    tiles = div(jnp.maximum(high - low, 0) + (key_tile - 1), key_tile)
    each = jnp.maximum(div(tiles + (splits - 1), splits), _LEAST_KEYS // key_tile)
    before = split * each
    return low + before * key_tile, jnp.minimum(jnp.maximum(tiles - before, 0), each)


def _store_rows(
    rows: jax.Array, dst: Ref, batch: jax.Array, head: jax.Array, first: jax.Array
) -> None:
    """`dst[batch, first + r, head] = rows[r]`, in float32, for those of 64 that fall inside."""
    _, length, heads, width = dst.shape

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR, PER_ROW, MATRIX))
    def store(_: Any, dst: Any, batch: Any, head: Any, ids: Any, rows: Any) -> None:
        base = advance(start_of(dst, 64), batch.registers.item(), 4 * length * heads * width)
        base = advance(advance(base, head.registers.item(), 4 * width), thread_bits(0, 2), 8)
        # A thread holds pairs of neighbouring columns, in every eighth column of two rows.
        mine = [vector.extract(x, [], [0]) for x in ids.registers.flat]
        for (eighth, half), pair in np.ndenumerate(rows.registers.reshape(-1, 2)):
            utils.inline_ptx(
                f"st.global.v2.f32 [$0+{32 * eighth}], {{$1, $2}};",
                advance(base, mine[half], 4 * heads * width),
                *(vector.extract(pair, [], [i]) for i in range(2)),
                predicate=arith.cmpi(arith.CmpIPredicate.ult, mine[half], like(mine[half], length)),
            )

    store(dst, batch, head, first + iota(STRIP, PER_ROW), rows)
