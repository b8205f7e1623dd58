"""Ampere's attention kernel: one warpgroup gathers and multiplies. See `mosaic/lists.py`.

Tiles of keys and of values are gathered in turn, `2 * stages - 1` ahead of the matmul that is
running. Each wait ends in a barrier, after which the slot of the tile before is free.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.ampere.options import Options
from anchor_jax.pallas_kernels.blocks import Operands, Ref, rem
from anchor_jax.pallas_kernels.mosaic import lists, softmax
from anchor_jax.pallas_kernels.mosaic.layouts import filled, swizzled

type _State = tuple[jax.Array, ...]  # The next values' ids; the result, its maximum and its sum.


def attend_lists(
    operands: Operands, *, step: int, scale: float, cap: float | None = None, options: Options
) -> tuple[jax.Array, jax.Array]:
    head_dim, dtype = operands.query.shape[3], operands.query.dtype
    rows, key_tile, stages = tiling = options.tiling_for(
        head_dim, step, operands.lows is None and cap is None
    )
    scaling = softmax.Scale(scale, cap)

    def body(find_work: lists.Finder, queries: Ref, keys: Ref, values: Ref, biases: Ref) -> None:
        work = find_work()

        def bring_keys(ids: jax.Array, tile: jax.Array) -> None:
            slots = (x.at[rem(tile, stages)] for x in (keys, biases))
            pl.when(tile < work.tiles)(lambda: work.gather_keys(ids, tile, *slots))
            work.moves.commit_gathers()

        def bring_values(ids: jax.Array, tile: jax.Array) -> None:
            slot = values.at[rem(tile, stages)]
            pl.when(tile < work.tiles)(lambda: work.gather(work.refs.value, ids, tile, slot))
            work.moves.commit_gathers()

        def scores_of(slot: jax.Array) -> jax.Array:
            if work.refs.biases is not None and cap is None:
                start = lists.biases_in(biases.at[slot], rows)
                return options.multiply_add(start, queries, keys.at[slot], transposed=True)
            scores = scaling.squashed(options.scores((queries, keys.at[slot])))
            if work.refs.biases is None:
                return scores
            return scores + lists.biases_in(biases.at[slot], rows)

        def one_tile(tile: jax.Array, state: _State, masked: bool) -> _State:
            ids, result, top, total = state
            work.moves.wait_gathers(but=2 * stages - 2)
            bring_values(ids, tile + stages - 1)
            ids = work.load_ids(tile + stages)  # The matmul hides the load's latency.
            scores = scores_of(rem(tile, stages))

            work.moves.wait_gathers(but=2 * stages - 2)
            bring_keys(ids, tile + stages)
            if masked:
                scores = work.masked(scores, 0, tile)
            weights, decay, top, total = softmax.update(scores, top, total, scaling.factor)
            result = options.multiply_add(
                options.scale_rows(result, decay),
                weights.astype(dtype),
                values.at[work.moves.afresh(rem(tile, stages))],
            )
            return ids, result, top, total

        pl.when(~work.block.is_live)(lambda: work.finish_empty(0, queries))

        @pl.when(work.block.is_live)
        def _() -> None:
            work.gather_queries(0, queries)
            for tile in range(stages):
                ids = work.load_ids(jnp.int32(tile))
                bring_keys(ids, jnp.int32(tile))
                if tile < stages - 1:
                    bring_values(ids, jnp.int32(tile))

            state: _State = (ids, filled(queries.shape, 0, jnp.float32), *softmax.start(rows))
            state = work.over_tiles(0, (0, rows - 1), one_tile, state)
            find_work().finish(0, queries, *state[1:])

    slots = swizzled((stages, key_tile, head_dim), dtype)
    scratch = (
        swizzled((rows, head_dim), dtype),
        slots,
        slots,
        plgpu.SMEM((stages, key_tile), jnp.float32),
    )
    return lists.launch(body, operands, step, tiling, options, scratch_types=scratch)
