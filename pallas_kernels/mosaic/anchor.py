"""The anchor kernel: each row's score over its exact region, and the statistics of its block.

One warpgroup takes one block, and loads the next key tile while it scores this one. There are few
tiles, so latency is hidden by having two blocks on each SM rather than by a producer. The queries
are then still in shared memory, so their statistics cost no second read of the array.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import BLOCK, LOG2_E, Block, Group, Ref, div, rem
from anchor_jax.pallas_kernels.mosaic import softmax, sums
from anchor_jax.pallas_kernels.mosaic.compat import store_uncoalesced
from anchor_jax.pallas_kernels.mosaic.layouts import (
    MATRIX,
    PER_COLUMN,
    ROW_IDS,
    along_columns,
    iota,
    line_of,
    swizzled,
)
from anchor_jax.pallas_kernels.mosaic.options import Options


class Anchored(NamedTuple):
    """Of the scaled queries. Each is float32 [B, K, groups, N / K, step, ...].

    Rows with no say hold anything, and so do blocks with no such row or with no candidates.
    """

    anchors: Ref  # [..., 128], in nats.
    centre_scores: Ref  # [..., 128]: see `selection.estimate.Statistics`, as for the rest.
    spread: Ref  # [..., 128]
    mean: Ref  # [..., D]
    variance: Ref  # [..., D]


class _Given(NamedTuple):
    query: Ref
    key: Ref
    groups: Ref
    key_centres: Ref
    key_variances: Ref


def score_anchors(
    query: jax.Array,
    key: jax.Array,
    groups: jax.Array,
    key_centres: jax.Array,
    key_variances: jax.Array,
    *,
    step: int,
    scale: float,
    cap: float | None,
    log_sum_exp: bool,
    options: Options,
) -> Anchored:
    """For every group of the `Group` table.

    `key_centres` and `key_variances`, float32 [B, blocks, K, D], are those of the candidates that
    end with each block of keys.
    """
    (batch_size, _, heads, head_dim), kv_heads = query.shape, key.shape[2]
    count, shared = groups.shape[1], heads // kv_heads
    key_tile = BLOCK if head_dim <= 128 else 32  # Two of them and the queries must fit in 99 KiB.

    def body(given: _Given, *refs: Ref) -> None:
        batch, index, head = (lax.axis_index(name) for name in ("batch", "block", "head"))
        group = Group.load(given.groups, batch, div(index, step))
        first = group.start + rem(index, step) * BLOCK
        block = Block(group.offset, first, jnp.minimum(group.say_stop, first + BLOCK))
        kv_head = div(head, shared)
        place = (batch, kv_head, div(index, step), rem(head, shared), rem(index, step))
        *out_refs, queries, ring, scratch = refs
        outs = Anchored(*(ref.at[place] for ref in out_refs))
        work = _Work(given, batch, kv_head, group, block, queries, ring, scratch, options)

        @pl.when(block.is_live & (group.high > group.low))
        def _() -> None:
            ids = block.real_rows(block.first + iota(BLOCK, ROW_IDS))
            options.moves.gather_rows(given.query, batch, head, ids, work.queries)
            store_uncoalesced(outs.anchors, work.anchors(softmax.Scale(scale, cap), log_sum_exp))
            work.store_statistics(scale, outs)

    lists = (batch_size, kv_heads, count, shared, step)
    widths = (BLOCK, BLOCK, BLOCK, head_dim, head_dim)
    found = options.kernel_of_trees(
        body,
        "anchor_score",
        out_type=tuple(jax.ShapeDtypeStruct((*lists, width), jnp.float32) for width in widths),
        scratch_types=(
            swizzled((BLOCK, head_dim), query.dtype),
            swizzled((2, key_tile, head_dim), query.dtype),
            plgpu.SMEM((sums.WARPS, line_of(head_dim)), jnp.float32),
        ),
        grid=(batch_size, count * step, heads),
        grid_names=("batch", "block", "head"),
    )(_Given(query, key, groups, key_centres, key_variances))
    return Anchored(*found)


@dataclasses.dataclass(frozen=True)
class _Work:
    """One thread block's. Its `block` ends with the last row that has a say."""

    given: _Given
    batch: jax.Array
    kv_head: jax.Array
    group: Group
    block: Block
    queries: Ref
    ring: Ref
    scratch: Ref
    options: Options

    def anchors(self, scaling: softmax.Scale, log_sum_exp: bool) -> jax.Array:
        """[128]. It also waits for the queries."""
        options, moves, block = self.options, self.options.moves, self.block
        key_tile = self.ring.shape[1]
        per_block, width = BLOCK // key_tile, min(key_tile, options.widest)
        # Tiles are counted over the sink and then the window, without the candidates between them.
        skipped = self.group.start - 2 * BLOCK
        diagonal = div(block.first - skipped, key_tile)  # The first tile of the block's own keys.
        last = diagonal + (per_block - 1)

        def fetch(tile: jax.Array) -> None:
            first = tile * key_tile + jnp.where(tile < per_block, self.group.sink, skipped)
            ids = jnp.minimum(first + iota(key_tile, ROW_IDS), block.stop - 1)
            slot = self.ring.at[rem(tile, 2)]
            moves.gather_rows(self.given.key, self.batch, self.kv_head, ids, slot)

        def one_tile(
            tile: jax.Array, state: tuple[jax.Array, ...], masked: bool
        ) -> tuple[jax.Array, ...]:
            # The wait ends in a warpgroup barrier, so every warp has also left the other slot.
            moves.wait_gathers(fence=options.needs_fence)
            pl.when(tile < last)(lambda: fetch(tile + 1))
            top, total = state
            for low in range(0, key_tile, width):
                keys = self.ring.at[rem(tile, 2), pl.ds(low, width)]
                scores = scaling.squashed(options.scores((self.queries, keys)))
                if masked:
                    scores = moves.mask_causal(scores, (diagonal - tile) * key_tile - low)
                if log_sum_exp:
                    top, total = softmax.update(scores, top, total, scaling.factor)[2:]
                else:
                    top = jnp.maximum(top, scores.max(axis=1) * scaling.factor)
            return top, total

        fetch(jnp.int32(0))
        state: tuple[jax.Array, ...] = softmax.start(BLOCK)
        state = lax.fori_loop(0, diagonal, functools.partial(one_tile, masked=False), state)
        state = lax.fori_loop(diagonal, last + 1, functools.partial(one_tile, masked=True), state)
        top, total = state
        return (top + jnp.log2(total) if log_sum_exp else top) * (1 / LOG2_E)

    def store_statistics(self, scale: float, outs: Anchored) -> None:
        """A line of columns at a time: all of a head in float32 would not fit in registers."""
        block, width = self.block, self.scratch.shape[1]
        first_say = jnp.maximum(block.first, block.offset)
        share = 1 / (block.stop - first_say).astype(jnp.float32)
        positions = block.first + plgpu.broadcasted_iota("int32", (BLOCK, width), 0, layout=MATRIX)

        def average(x: jax.Array) -> jax.Array:
            said = jnp.where((positions >= first_say) & (positions < block.stop), x, 0.0)
            return sums.of_columns(said, self.scratch, self.options.interpret) * share

        def of_candidates(ref: Ref, columns: pl.Slice) -> jax.Array:
            mine = ref.at[self.batch, div(self.group.high, BLOCK) - 1, self.kv_head, columns]
            return along_columns(plgpu.load(mine, layout=PER_COLUMN, optimized=False), BLOCK)

        centre_scores = spread = softmax.start(BLOCK)[1]
        for low in range(0, self.queries.shape[1], width):
            columns = pl.ds(low, width)
            rows = plgpu.load(self.queries.at[:, columns], layout=MATRIX)
            rows = rows.astype(jnp.float32) * scale  # [128, width]
            centre_scores += (rows * of_candidates(self.given.key_centres, columns)).sum(axis=1)
            mean = average(rows)
            store_uncoalesced(outs.mean.at[columns], mean)
            away = rows - along_columns(mean, BLOCK)
            squares = away * away
            spread += (squares * of_candidates(self.given.key_variances, columns)).sum(axis=1)
            store_uncoalesced(outs.variance.at[columns], average(squares))
        store_uncoalesced(outs.centre_scores, centre_scores)
        store_uncoalesced(outs.spread, spread)
