"""The anchor kernel: each row's score over its sink and window, and the statistics of its block.

In: `query` [B, T, N, D], `key` [B, S, K, D], the table of groups, and the moments of the keys.
Out: `Anchored`, float32 [B, K, G, N / K, step, 128 or D].
Grid: (B, G * step, N). A thread block takes one block of 128 rows of one head.

One warpgroup loads the next key tile while it scores this one. There are few tiles, so latency is
hidden by having two thread blocks on each SM rather than by a producer. The queries are then still
in shared memory, so their statistics cost no second read of the array.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import BLOCK, LOG2_E, Anchored, Group, Rows, div, rem
from anchor_jax.pallas_kernels.mosaic import masks, softmax, sums
from anchor_jax.pallas_kernels.mosaic.compat import load_uncoalesced, store_uncoalesced
from anchor_jax.pallas_kernels.mosaic.layouts import (
    MATRIX,
    PER_COLUMN,
    ROW_IDS,
    WARPS,
    along_columns,
    iota,
    line_of,
    matrix_iota,
    swizzled,
)
from anchor_jax.pallas_kernels.mosaic.options import Options

type _TopAndTotal = tuple[jax.Array, jax.Array]  # [128] each: see `softmax.Running`.


class _Inputs[A](NamedTuple):
    query: A  # [B, T, N, D]
    key: A  # [B, S, K, D]
    table: A  # int32 [B, G, 6]: see `Group`.
    # float32 [B, S // 128 + 1, K, D]: of the candidates that end with each block of keys.
    key_centres: A
    key_variances: A


class _Scratch[A](NamedTuple):
    """In shared memory."""

    queries: A  # [128, D]
    keys: A  # [2, key_tile, D]. Tile t takes slot `t % 2`.
    warp_sums: A  # float32 [4, line], for `sums.of_columns`.


def score_anchors(
    query: jax.Array,
    key: jax.Array,
    table: jax.Array,
    key_centres: jax.Array,
    key_variances: jax.Array,
    *,
    step: int,
    scale: float,
    cap: float | None,
    log_sum_exp: bool,
    options: Options,
) -> Anchored[jax.Array]:
    """For every group of the table. See `_Inputs` for the arrays.

    An anchor is the `log_sum_exp` of a row's scores, or else the largest.
    """
    batch_size, _, heads, head_dim = query.shape
    kv_heads = key.shape[2]
    heads_per_kv = heads // kv_heads
    groups = table.shape[1]
    key_tile = BLOCK if head_dim <= 128 else 32  # Two of them and the queries must fit in 99 KiB.

    def body(inputs: _Inputs[Ref], outputs: Anchored[Ref], scratch: _Scratch[Ref]) -> None:
        batch = lax.axis_index("batch")
        block = lax.axis_index("block")  # Counted over all the groups.
        head = lax.axis_index("head")

        # From the block to positions.
        group = Group.load(inputs.table, batch, div(block, step))
        first = group.start + rem(block, step) * BLOCK
        rows = Rows(group.offset, first, jnp.minimum(group.say_stop, first + BLOCK))

        kv_head = div(head, heads_per_kv)
        place = (batch, kv_head, div(block, step), rem(head, heads_per_kv), rem(block, step))
        outs = Anchored(*(ref.at[place] for ref in outputs))  # [128] or [D]
        work = _Block(batch, kv_head, group, rows, inputs, scratch, options)

        @pl.when(rows.is_live & (group.high > group.low))  # With no candidates, none are needed.
        def _() -> None:
            ids = rows.nearest_real(rows.first + iota(BLOCK, ROW_IDS))
            options.moves.gather_rows(inputs.query, batch, head, ids, scratch.queries)
            store_uncoalesced(outs.anchors, work.anchors(softmax.Scaling(scale, cap), log_sum_exp))
            work.store_statistics(scale, outs)

    blocks = (batch_size, kv_heads, groups, heads_per_kv, step)
    per_row = jax.ShapeDtypeStruct((*blocks, BLOCK), jnp.float32)
    per_dimension = jax.ShapeDtypeStruct((*blocks, head_dim), jnp.float32)
    return options.run(
        body,
        "anchor_score",
        inputs=_Inputs(query, key, table, key_centres, key_variances),
        outputs=Anchored(per_row, per_row, per_row, mean=per_dimension, variance=per_dimension),
        scratch=_Scratch(
            queries=swizzled((BLOCK, head_dim), query.dtype),
            keys=swizzled((2, key_tile, head_dim), query.dtype),
            warp_sums=plgpu.SMEM((WARPS, line_of(head_dim)), jnp.float32),
        ),
        grid={"batch": batch_size, "block": groups * step, "head": heads},
    )


@dataclasses.dataclass(frozen=True)
class _Block:
    """One thread block's work. Its `rows` end with the last that has a say."""

    batch: jax.Array
    kv_head: jax.Array
    group: Group
    rows: Rows
    inputs: _Inputs[Ref]
    scratch: _Scratch[Ref]
    options: Options

    def anchors(self, scaling: softmax.Scaling, log_sum_exp: bool) -> jax.Array:
        """[128], in nats. It also waits for the queries."""
        options, moves = self.options, self.options.moves
        key_tile = self.scratch.keys.shape[1]
        tiles_per_block = BLOCK // key_tile
        width = min(key_tile, options.widest)  # Of one matmul.

        # Tiles are counted over a list with no stripes: 128 entries of the sink, and then the
        # window, which starts 128 keys before the group. There, position = entry + shift.
        shift = self.group.start - 2 * BLOCK
        own_tile = div(self.rows.first - shift, key_tile)  # The first of the block's own keys.
        last_tile = own_tile + (tiles_per_block - 1)

        def gather(tile: jax.Array) -> None:
            entry = tile * key_tile
            position = entry + jnp.where(tile < tiles_per_block, self.group.sink, shift)
            ids = jnp.minimum(position + iota(key_tile, ROW_IDS), self.rows.stop - 1)
            slot = self.scratch.keys.at[rem(tile, 2)]
            moves.gather_rows(self.inputs.key, self.batch, self.kv_head, ids, slot)

        def one_tile(tile: jax.Array, state: _TopAndTotal, masked: bool) -> _TopAndTotal:
            # The wait ends in a warpgroup barrier, so every warp has also left the other slot.
            moves.wait_gathers(fence=options.needs_fence)
            pl.when(tile < last_tile)(lambda: gather(tile + 1))
            top, total = state
            for column in range(0, key_tile, width):
                keys = self.scratch.keys.at[rem(tile, 2), pl.ds(column, width)]
                products = options.products((self.scratch.queries, keys))  # [128, width]
                scores = scaling.squashed(products)
                if masked:
                    diagonal = (own_tile - tile) * key_tile - column
                    scores = masks.causal(scores, diagonal, options.interpret)
                if log_sum_exp:
                    update = softmax.update(scores, top, total, scaling.factor)
                    top, total = update.top, update.total
                else:
                    top = jnp.maximum(top, scores.max(axis=1) * scaling.factor)
            return top, total

        whole_tile = functools.partial(one_tile, masked=False)
        masked_tile = functools.partial(one_tile, masked=True)
        gather(jnp.int32(0))
        state = lax.fori_loop(0, own_tile, whole_tile, softmax.start(BLOCK))
        top, total = lax.fori_loop(own_tile, last_tile + 1, masked_tile, state)
        in_bits = top + jnp.log2(total) if log_sum_exp else top
        return in_bits * (1 / LOG2_E)

    def store_statistics(self, scale: float, outs: Anchored[Ref]) -> None:
        """A line of columns at a time: all of a head in float32 would not fit in registers."""
        rows, scratch = self.rows, self.scratch
        head_dim = scratch.queries.shape[1]
        width = line_of(head_dim)
        first_say = jnp.maximum(rows.first, rows.offset)
        per_say = 1 / (rows.stop - first_say).astype(jnp.float32)
        positions = rows.first + matrix_iota((BLOCK, width), 0)

        def average(x: jax.Array) -> jax.Array:
            """[128, width] to [width], over the rows that have a say."""
            said = jnp.where((positions >= first_say) & (positions < rows.stop), x, 0.0)
            return sums.of_columns(said, scratch.warp_sums, self.options.interpret) * per_say

        def of_candidates(moment: Ref, columns: pl.Slice) -> jax.Array:
            """[128, width], with the same in every row."""
            last_block = div(self.group.high, BLOCK) - 1  # Of keys.
            mine = moment.at[self.batch, last_block, self.kv_head, columns]
            return along_columns(load_uncoalesced(mine, PER_COLUMN), BLOCK)

        _, nothing = softmax.start(BLOCK)
        centre_scores = spread = nothing  # [128]
        for column in range(0, head_dim, width):
            columns = pl.ds(column, width)
            queries = plgpu.load(scratch.queries.at[:, columns], layout=MATRIX)
            queries = queries.astype(jnp.float32) * scale  # [128, width]
            centre_scores += (queries * of_candidates(self.inputs.key_centres, columns)).sum(axis=1)

            mean = average(queries)
            store_uncoalesced(outs.mean.at[columns], mean)

            deviations = queries - along_columns(mean, BLOCK)
            squares = deviations * deviations
            spread += (squares * of_candidates(self.inputs.key_variances, columns)).sum(axis=1)
            store_uncoalesced(outs.variance.at[columns], average(squares))
        store_uncoalesced(outs.centre_scores, centre_scores)
        store_uncoalesced(outs.spread, spread)
