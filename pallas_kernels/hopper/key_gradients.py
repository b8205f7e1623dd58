"""The backward kernel for keys and values: 64 entries of a list stay put while its rows pass.

The scores are transposed, with a key in each row, so the sums stay in registers until the group's
rows are done. Many lists hold the same key, so the sums then go to global memory by atomic adds,
and their last bits differ from run to run.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels.blocks import BLOCK, LOG2_E, Operands, Ref, Residuals, div, rem
from anchor_jax.pallas_kernels.hopper.options import Options
from anchor_jax.pallas_kernels.mosaic.layouts import (
    PER_COLUMN,
    PER_ROW,
    WGMMA_ROWS,
    along_columns,
    along_rows,
    filled,
    iota,
    swizzled,
)
from anchor_jax.pallas_kernels.mosaic.lists import Work
from anchor_jax.pallas_kernels.mosaic.options import THREAD_BLOCKS, Tiling
from anchor_jax.pallas_kernels.mosaic.softmax import Scale, weighed

_SIDE = WGMMA_ROWS  # Keys in a tile, and rows in a strip.


def key_gradients(
    operands: Operands,
    residuals: Residuals,
    d_key: jax.Array,
    d_value: jax.Array,
    *,
    step: int,
    scale: float,
    cap: float | None,
    options: Options,
) -> tuple[jax.Array, jax.Array]:
    """Adds one launch's share to `d_key` and `d_value`, float32 [B, S, K, D]."""
    head_dim, dtype, lists = operands.query.shape[3], operands.query.dtype, len(operands.ids)
    splits = 1 if options.interpret else min(pl.cdiv(8 * THREAD_BLOCKS, lists), 2 * step)
    tiling, sums = Tiling(step * BLOCK, _SIDE, 2), (jax.new_ref(d_key), jax.new_ref(d_value))
    pair = swizzled((2, _SIDE, head_dim), dtype)
    both_fit = head_dim <= 128  # In registers.
    for wanted in [sums] if both_fit else [(sums[0], None), (None, sums[1])]:
        options.kernel_of_trees(
            functools.partial(_body, tiling, splits, Scale(scale, cap), options),
            "anchor_dkeys",
            out_type=(),
            scratch_types=(pair, pair, pair),
            grid=(splits, lists),
            grid_names=("split", "program"),
        )(operands._replace(out=None), residuals, wanted)
    return jax.freeze(sums[0]), jax.freeze(sums[1])


def _body(
    tiling: Tiling,
    splits: int,
    scaling: Scale,
    options: Options,
    refs: Operands,
    saved: Residuals,
    outs: tuple[Ref, Ref],
    resident: Ref,
    *rings: Ref,
) -> None:
    moves, split = options.moves, lax.axis_index("split")
    find_work = functools.partial(Work, refs, saved.lse, tiling, moves)
    work = find_work()
    is_mixed = refs.lows is not None

    def fetch(strip: jax.Array) -> None:
        for source, ring in zip((refs.query, saved.d_out), rings, strict=True):
            work.gather_queries(strip * _SIDE, ring.at[rem(strip, 2)], source)

    def strips_that_see(tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        block = work.block
        first = div(jnp.maximum(tile * _SIDE + work.dropped, block.offset) - block.first, _SIDE)
        first, stop = jnp.maximum(first, 0), div(block.stop - block.first + (_SIDE - 1), _SIDE)
        if refs.lows is None:
            return first, stop

        def extend(strip: jax.Array, end: jax.Array) -> jax.Array:
            return jnp.where(work.low(strip * _SIDE) < (tile + 1) * _SIDE, strip + 1, end)

        return first, lax.fori_loop(first + 1, stop, extend, first + 1)

    def one_strip(tile: jax.Array, stop: jax.Array, strip: jax.Array, sums: Any) -> Any:
        (d_keys, d_values), row = sums, strip * _SIDE
        # A wgmma's descriptors are cheap to make, and would take registers if they were kept.
        keys, values = (resident.at[moves.afresh(jnp.int32(i))] for i in range(2))
        queries, d_outs = (x.at[rem(strip, 2)] for x in rings)
        # The wait ends in a warpgroup barrier, so every warp has also left the other slot.
        moves.wait_gathers(fence=True)
        pl.when(strip + 1 < stop)(lambda: fetch(strip + 1))

        def per_column(ref: Ref) -> jax.Array:
            return work.per_row(ref, row, _SIDE, PER_COLUMN)

        squashed = scaling.squashed(options.scores((keys, queries)))
        entries = iota(_SIDE, PER_ROW)
        scores = moves.mask_before(squashed, entries - work.lead(row, tile))
        if is_mixed:
            lows = along_columns(work.lows(row, _SIDE, tile, PER_COLUMN))
            scores = jnp.where(along_rows(entries, _SIDE) >= lows, scores, -jnp.inf)
        weights = jnp.exp2(scores * scaling.factor - along_columns(per_column(saved.lse) * LOG2_E))
        if is_mixed:  # Another segment's row may have a NaN for its log-sum-exp.
            weights = jnp.where(scores == -jnp.inf, 0.0, weights)
        if d_values is not None:
            d_values = options.multiply_add(d_values, weights.astype(keys.dtype), d_outs)
        if d_keys is not None:
            weights = scaling.slopes(weights, squashed, is_mixed)
            d_weights = options.scores((values, d_outs)) - along_columns(per_column(saved.delta))
            slopes = weighed(weights, d_weights, is_mixed)
            d_keys = options.multiply_add(d_keys, slopes.astype(keys.dtype), queries)
        return d_keys, d_values

    def one_tile(number: jax.Array) -> None:
        tile = split + number * splits
        (first, stop), ids = strips_that_see(tile), work.load_ids(tile)
        moves.sync_warpgroup()  # Every warp has left the tile before.
        work.gather(refs.key, ids, tile, resident.at[0])
        work.gather(refs.value, ids, tile, resident.at[1])
        fetch(first)
        empty = tuple(
            None if x is None else filled(resident.shape[1:], 0, jnp.float32) for x in outs
        )
        sums = lax.fori_loop(first, stop, functools.partial(one_strip, tile, stop), empty)

        again = find_work()
        ids = again.in_bounds(again.load_ids(tile, PER_ROW), tile, PER_ROW)
        if refs.biases is not None:
            # A stripe's weight is a factor of its whole row, so the loop needs no register for it.
            bits = again.load_biases(tile, PER_ROW) * scaling.factor
            # A list's lead-in has sums of 0, and biases that may be NaN or huge.
            weights = along_rows(jnp.where(bits < 32, jnp.exp2(bits), 0), resident.shape[2])
            sums = tuple(None if x is None else x * weights for x in sums)
        for out, total, factor in zip(outs, sums, (scaling.scale, 1.0), strict=True):
            if out is not None:
                moves.add_rows(out, again.batch, again.kv_head, ids, total * factor)

    tiles = jnp.where(work.block.is_live, work.tiles, 0)
    pl.loop(0, div(tiles - split + (splits - 1), splits))(one_tile)
