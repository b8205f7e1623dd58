"""Ampere's attention kernel: one warpgroup gathers and multiplies.

In: one launch's `Operands`.
Out: `out` [B, T, N, D] with the launch's rows written, and their log-sum-exp [lists, step * 128].
Grid: a thread block for every `Tiling.rows` rows of every list. See `mosaic/lists.py`.

Tiles of keys and of values are gathered in turn, K0 V0 K1 V1 ..., `2 * stages - 1` ahead of the
matmul that is running. Each wait ends in a barrier, after which the slot before is free.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.ampere.options import Options
from anchor_jax.pallas_kernels.blocks import Operands, rem
from anchor_jax.pallas_kernels.mosaic import lists, softmax
from anchor_jax.pallas_kernels.mosaic.layouts import swizzled
from anchor_jax.pallas_kernels.mosaic.options import Tiling
from anchor_jax.pallas_kernels.mosaic.softmax import Running, Scaling


class _Scratch[A](NamedTuple):
    """In shared memory. Tile t takes slot `t % stages`."""

    queries: A  # [rows, D]. At the end, the output leaves through it.
    keys: A  # [stages, key_tile, D]
    values: A  # [stages, key_tile, D]
    biases: A  # float32 [stages, key_tile]


class _State(NamedTuple):
    """In registers, from one tile to the next."""

    ids: jax.Array  # int32 [key_tile], of the tile whose values are gathered next.
    running: Running


def attend_lists(
    operands: Operands[jax.Array],
    *,
    step: int,
    scale: float,
    cap: float | None = None,
    options: Options,
) -> tuple[jax.Array, jax.Array]:
    """Attention for one launch, by `mma`. Returns the output and the log-sum-exp."""
    tiling = lists.tiling_for(operands, step, cap, options)
    query = operands.query
    slots = swizzled((tiling.stages, tiling.key_tile, query.shape[3]), query.dtype)
    scratch = _Scratch(
        queries=swizzled((tiling.rows, query.shape[3]), query.dtype),
        keys=slots,
        values=slots,
        biases=plgpu.SMEM((tiling.stages, tiling.key_tile), jnp.float32),
    )

    def body(find_work: lists.Finder, scratch: _Scratch[Ref]) -> None:
        work = find_work()

        @pl.when(~work.rows.is_live)
        def _() -> None:
            work.finish_empty(0, scratch.queries)

        @pl.when(work.rows.is_live)
        def _() -> None:
            running = _Pipeline(work, scratch, tiling, Scaling(scale, cap), options).run()
            find_work().finish(0, scratch.queries, running)

    return lists.launch(body, operands, scratch, step=step, tiling=tiling, options=options)


@dataclasses.dataclass(frozen=True)
class _Pipeline:
    """One thread block's way through its list."""

    work: lists.Work
    scratch: _Scratch[Ref]
    tiling: Tiling
    scaling: Scaling
    options: Options

    def run(self) -> Running:
        work, queries = self.work, self.scratch.queries
        stages = self.tiling.stages

        # Fill every slot but the last of the values. The queries land with the first keys.
        work.gather_own_rows(work.refs.query, 0, queries)
        for tile in range(stages):
            ids = work.load_ids(jnp.int32(tile))
            self._gather_keys(ids, jnp.int32(tile))
            if tile < stages - 1:
                self._gather_values(ids, jnp.int32(tile))

        state = _State(ids, Running.empty(queries.shape))
        return work.over_tiles(self._one_tile, state, last_row=self.tiling.rows - 1).running

    def _one_tile(self, tile: jax.Array, state: _State, masked: bool) -> _State:
        work, options = self.work, self.options
        stages = self.tiling.stages
        later_gathers = 2 * stages - 2  # Those in flight behind the one that is needed now.

        # Q @ K. All warps have left the last tile's values, so that slot takes the next ones.
        work.moves.wait_gathers(but=later_gathers)
        self._gather_values(state.ids, tile + stages - 1)
        ids = work.load_ids(tile + stages)  # The matmul hides the load's latency.
        scores = self._scores(rem(tile, stages))  # [rows, key_tile]

        # The softmax, and P @ V. All warps have left this tile's keys.
        work.moves.wait_gathers(but=later_gathers)
        self._gather_keys(ids, tile + stages)
        if masked:
            scores = work.masked(scores, 0, tile)
        result, top, total = state.running
        update = softmax.update(scores, top, total, self.scaling.factor)
        result = options.scale_rows(result, update.decay)
        weights = update.weights.astype(self.scratch.values.dtype)
        # Afresh, or the values' addresses would be worked out early, and held in registers.
        values = self.scratch.values.at[work.moves.afresh(rem(tile, stages))]
        result = options.multiply_add(result, weights, values)
        return _State(ids, Running(result, update.top, update.total))

    def _scores(self, slot: jax.Array) -> jax.Array:
        """[rows, key_tile], with the stripes' biases."""
        queries, keys, _, biases = self.scratch
        if self.work.has_biases and self.scaling.cap is None:
            start = lists.biases_in(biases.at[slot], self.tiling.rows)
            return self.options.multiply_add(start, queries, keys.at[slot], transposed=True)
        scores = self.scaling.squashed(self.options.products((queries, keys.at[slot])))
        if self.work.has_biases:
            scores += lists.biases_in(biases.at[slot], self.tiling.rows)
        return scores

    # Past the last tile these copy nothing, but still commit: the waits count the commits.

    def _gather_keys(self, ids: jax.Array, tile: jax.Array) -> None:
        @pl.when(tile < self.work.tiles)
        def _() -> None:
            keys = self.scratch.keys.at[rem(tile, self.tiling.stages)]
            biases = self.scratch.biases.at[rem(tile, self.tiling.stages)]
            self.work.gather_keys(ids, tile, keys, biases)

        self.work.moves.commit_gathers()

    def _gather_values(self, ids: jax.Array, tile: jax.Array) -> None:
        values = self.scratch.values.at[rem(tile, self.tiling.stages)]

        @pl.when(tile < self.work.tiles)
        def _() -> None:
            self.work.gather(self.work.refs.value, ids, tile, values)

        self.work.moves.commit_gathers()
