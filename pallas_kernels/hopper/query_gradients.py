"""The backward kernel for the queries: 64 rows stay put while their list streams past them.

In: one launch's `Operands` and `Residuals`.
Out: `d_query` [B, T, N, D], with the launch's rows written in place.
Grid: a thread block for every 64 rows of every list, as in `mosaic/lists.py`.

A row that gave the value `v` the weight `p` has `d_score = p * (d_out . v - delta)`, and its
gradient is the sum of `scale * d_score * k` over its list.

One warpgroup gathers the next tile while it multiplies this one. Up to head size 128 two thread
blocks fit in an SM, so one's elementwise work runs under the other's matmuls.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels.blocks import BLOCK, LOG2_E, STRIP, Operands, Residuals, rem
from anchor_jax.pallas_kernels.hopper.options import Options
from anchor_jax.pallas_kernels.mosaic.layouts import (
    PER_COLUMN,
    PER_ROW,
    along_columns,
    along_rows,
    swizzled,
    zeros,
)
from anchor_jax.pallas_kernels.mosaic.lists import Work
from anchor_jax.pallas_kernels.mosaic.options import Tiling
from anchor_jax.pallas_kernels.mosaic.softmax import Scaling, weighed

_TILING = Tiling(rows=STRIP, key_tile=64, stages=2)
_QUERIES, _D_OUTS = 0, 1  # In `_Scratch.resident`.


class _Scratch[A](NamedTuple):
    """In shared memory. Tile t takes slot `t % 2`."""

    resident: A  # [2, 64, D]: the rows' queries, and their `d_out`.
    keys: A  # [2, key_tile, D]
    values: A  # [2, key_tile, D]


class _State(NamedTuple):
    """In registers, from one tile to the next."""

    ids: jax.Array  # int32 [key_tile], of the tile to gather next.
    d_queries: jax.Array  # float32 [64, D], without the scale.


def query_gradients(
    operands: Operands[jax.Array],
    residuals: Residuals[jax.Array],
    *,
    step: int,
    scale: float,
    cap: float | None,
    options: Options,
) -> jax.Array:
    """`operands.out`, with the gradients of the launch's rows written into it."""
    query = operands.query
    slots = swizzled((_TILING.stages, _TILING.key_tile, query.shape[3]), query.dtype)
    resident = swizzled((2, _TILING.rows, query.shape[3]), query.dtype)
    out = jax.new_ref(operands.out)
    options.run(
        functools.partial(_body, Scaling(scale, cap), options),
        "anchor_dquery",
        inputs=(operands._replace(out=out), residuals),  # type: ignore[arg-type]
        scratch=_Scratch(resident, keys=slots, values=slots),
        grid={"program": len(operands.ids) * step * BLOCK // _TILING.rows},
    )
    return jax.freeze(out)


def _body(
    scaling: Scaling,
    options: Options,
    inputs: tuple[Operands[Ref], Residuals[Ref]],
    _no_outputs: None,
    scratch: _Scratch[Ref],
) -> None:
    operands, residuals = inputs
    work = Work(operands, residuals.lse, _TILING, options)
    out_slot = scratch.resident.at[_QUERIES]

    @pl.when(~work.rows.is_live)
    def _() -> None:
        work.store_rows(0, out_slot, zeros(out_slot.shape))

    @pl.when(work.rows.is_live)
    def _() -> None:
        d_queries = _over_the_list(work, residuals, scratch, scaling, options)
        work.moves.sync_warpgroup()  # Every warp has read the queries, whose slot the result takes.
        work.store_rows(0, out_slot, d_queries * scaling.scale)


def _over_the_list(
    work: Work,
    residuals: Residuals[Ref],
    scratch: _Scratch[Ref],
    scaling: Scaling,
    options: Options,
) -> jax.Array:
    """float32 [64, D]: the sum of `d_score * k`."""
    rows, key_tile, stages = _TILING
    moves = work.moves

    def gather(ids: jax.Array, tile: jax.Array) -> None:
        work.gather(work.refs.key, ids, tile, scratch.keys.at[rem(tile, stages)])
        work.gather(work.refs.value, ids, tile, scratch.values.at[rem(tile, stages)])

    zero = jnp.int32(0)
    work.gather_own_rows(work.refs.query, 0, scratch.resident.at[_QUERIES])
    work.gather_own_rows(residuals.d_out, 0, scratch.resident.at[_D_OUTS])
    gather(work.load_ids(zero), zero)
    lse = work.per_row(residuals.lse, 0, rows, PER_ROW) * LOG2_E  # [64], in bits.
    delta = work.per_row(residuals.delta, 0, rows, PER_ROW)  # [64]

    def one_tile(tile: jax.Array, state: _State, masked: bool) -> _State:
        keys = scratch.keys.at[rem(tile, stages)]
        values = scratch.values.at[rem(tile, stages)]
        # The wait ends in a warpgroup barrier, so every warp has also left the other slot.
        moves.wait_gathers(fence=True)
        pl.when(tile + 1 < work.tiles)(lambda: gather(state.ids, tile + 1))
        next_ids = work.load_ids(tile + 2)
        biases = work.load_biases(tile, PER_COLUMN) if work.has_biases else None

        # A wgmma's descriptors are cheap to make, and would take registers if they were kept.
        queries = scratch.resident.at[moves.afresh(jnp.int32(_QUERIES))]
        d_outs = scratch.resident.at[moves.afresh(jnp.int32(_D_OUTS))]

        # The forward pass's weights again, [64, key_tile].
        squashed = scaling.squashed(options.products((queries, keys)))
        scores = squashed if biases is None else squashed + along_columns(biases)
        if masked:
            scores = work.masked(scores, 0, tile)
        weights = jnp.exp2(scores * scaling.factor - along_rows(lse, key_tile))

        is_mixed = masked and work.has_first_entries
        weights = scaling.through_cap(weights, squashed, is_mixed)
        d_weights = options.products((d_outs, values)) - along_rows(delta, key_tile)
        d_scores = weighed(weights, d_weights, is_mixed).astype(keys.dtype)
        return _State(next_ids, options.multiply_add(state.d_queries, d_scores, keys))

    state = _State(work.load_ids(zero + 1), zeros(scratch.resident.shape[1:]))
    return work.over_tiles(one_tile, state, last_row=rows - 1).d_queries
