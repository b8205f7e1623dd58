"""The backward kernel for the queries: 64 rows stay put while their list streams past them.

One warpgroup gathers the next tile while it multiplies this one. Up to head size 128 two thread
blocks share an SM, so one's elementwise work runs under the other's matmuls.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels.blocks import BLOCK, LOG2_E, Operands, Ref, Residuals, rem
from anchor_jax.pallas_kernels.hopper.options import Options
from anchor_jax.pallas_kernels.mosaic.layouts import (
    PER_COLUMN,
    PER_ROW,
    along_columns,
    along_rows,
    filled,
    swizzled,
)
from anchor_jax.pallas_kernels.mosaic.lists import Work
from anchor_jax.pallas_kernels.mosaic.options import Tiling
from anchor_jax.pallas_kernels.mosaic.softmax import Scale, weighed

_TILING = Tiling(rows=64, key_tile=64, stages=2)


def query_gradients(
    operands: Operands,
    residuals: Residuals,
    *,
    step: int,
    scale: float,
    cap: float | None,
    options: Options,
) -> jax.Array:
    """`operands.out`, with the gradients of the launch's rows written into it."""
    head_dim, dtype = operands.query.shape[3], operands.query.dtype
    (rows, key_tile, stages), scaling, moves = _TILING, Scale(scale, cap), options.moves

    def body(refs: Operands, saved: Residuals, resident: Ref, *rings: Ref) -> None:
        work, slot = Work(refs, saved.lse, _TILING, moves), resident.at[0]

        def fetch(ids: jax.Array, tile: jax.Array) -> None:
            for source, ring in zip((refs.key, refs.value), rings, strict=True):
                work.gather(source, ids, tile, ring.at[rem(tile, stages)])

        @pl.when(~work.block.is_live)
        def _() -> None:
            work.store_rows(0, slot, filled(slot.shape, 0, jnp.float32))

        @pl.when(work.block.is_live)
        def _() -> None:
            zero = jnp.int32(0)
            work.gather_queries(0, slot)
            work.gather_queries(0, resident.at[1], saved.d_out)
            fetch(work.load_ids(zero), zero)
            lse = work.per_row(saved.lse, 0, rows, PER_ROW) * LOG2_E
            delta = work.per_row(saved.delta, 0, rows, PER_ROW)

            def one_tile(
                tile: jax.Array, state: tuple[jax.Array, ...], masked: bool
            ) -> tuple[jax.Array, ...]:
                (ids, total), (keys, values) = state, (x.at[rem(tile, stages)] for x in rings)
                # The wait ends in a warpgroup barrier, so every warp has also left the other slot.
                moves.wait_gathers(fence=True)
                pl.when(tile + 1 < work.tiles)(lambda: fetch(ids, tile + 1))
                following = work.load_ids(tile + 2)
                biases = None if refs.biases is None else work.load_biases(tile, PER_COLUMN)

                # A wgmma's descriptors are cheap to make, and would take registers if kept.
                queries, d_outs = (resident.at[moves.afresh(jnp.int32(i))] for i in range(2))
                squashed = scaling.squashed(options.scores((queries, keys)))
                scores = squashed if biases is None else squashed + along_columns(biases)
                scores = work.masked(scores, 0, tile) if masked else scores
                weights = jnp.exp2(scores * scaling.factor - along_rows(lse, key_tile))
                is_mixed = masked and refs.lows is not None
                weights = scaling.slopes(weights, squashed, is_mixed)
                d_weights = options.scores((d_outs, values)) - along_rows(delta, key_tile)
                slopes = weighed(weights, d_weights, is_mixed)
                return following, options.multiply_add(total, slopes.astype(dtype), keys)

            state: tuple[jax.Array, ...] = (
                work.load_ids(zero + 1),
                filled(slot.shape, 0, jnp.float32),
            )
            _, total = work.over_tiles(0, (0, rows - 1), one_tile, state)
            moves.sync_warpgroup()  # Every warp has read the queries, whose slot the result takes.
            work.store_rows(0, slot, total * scale)

    out_ref = jax.new_ref(operands.out)
    resident, ring = (
        swizzled((2, rows, head_dim), dtype),
        swizzled((stages, key_tile, head_dim), dtype),
    )
    options.kernel_of_trees(
        body,
        "anchor_dquery",
        out_type=(),
        scratch_types=(resident, ring, ring),
        grid=(len(operands.ids) * step * BLOCK // rows,),
        grid_names=("program",),
    )(operands._replace(out=out_ref), residuals)
    return jax.freeze(out_ref)
