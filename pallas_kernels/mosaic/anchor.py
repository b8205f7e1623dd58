"""The anchor kernel: each row's score over its exact region, as one float.

One warpgroup takes one block, and loads the next key tile while it scores this one. There are few
tiles, so latency is hidden by having two blocks on each SM rather than by a producer.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels.blocks import BLOCK, LOG2_E, Block, Ref, div, rem
from anchor_jax.pallas_kernels.mosaic import softmax
from anchor_jax.pallas_kernels.mosaic.compat import store_uncoalesced
from anchor_jax.pallas_kernels.mosaic.layouts import ROW_IDS, iota, swizzled
from anchor_jax.pallas_kernels.mosaic.options import Options


def score_anchors(
    query: jax.Array,
    key: jax.Array,
    spans: jax.Array,
    sinks: jax.Array,
    *,
    step: int,
    scale: float,
    cap: float | None,
    log_sum_exp: bool,
    options: Options,
) -> jax.Array:
    """`sinks` [B, groups] is where each group's sink starts, or -1 if it needs no anchors.

    Returns float32 [B, N, groups * step * 128], in nats. Rows with no say hold anything.
    """
    batch_size, _, heads, head_dim = query.shape
    heads_per_kv = heads // key.shape[2]
    moves, scaling = options.moves, softmax.Scale(scale, cap)
    rows = BLOCK if head_dim <= 128 else BLOCK // 2  # And keys in a tile.
    blocks, sink_tiles = sinks.shape[1] * step * BLOCK // rows, BLOCK // rows
    width = min(rows, options.widest)

    def body(q_ref: Ref, k_ref: Ref, spans_ref: Ref, sinks_ref: Ref, *refs: Ref) -> None:
        out_ref, q_tile, ring = refs
        batch, index, head = (lax.axis_index(name) for name in ("batch", "block", "head"))
        block = Block.load(spans_ref, batch, index, rows)
        sink = sinks_ref[batch, div(index, step * sink_tiles)]
        skipped = block.first - rem(block.first, step * BLOCK) - 2 * BLOCK
        last = div(block.first - skipped, rows)  # The tile on the diagonal.

        def fetch(tile: jax.Array) -> None:
            first = tile * rows + jnp.where(tile < sink_tiles, sink, skipped)
            ids = jnp.minimum(first + iota(rows, ROW_IDS), block.stop - 1)
            moves.gather_rows(k_ref, batch, div(head, heads_per_kv), ids, ring.at[rem(tile, 2)])

        def add(
            tile: jax.Array, state: tuple[jax.Array, ...], masked: bool
        ) -> tuple[jax.Array, ...]:
            for low in range(0, rows, width):
                scores = options.scores((q_tile, ring.at[rem(tile, 2), pl.ds(low, width)]))
                scores = scaling.squashed(scores)
                state = reduce(
                    moves.mask_causal(scores, jnp.int32(-low)) if masked else scores, state
                )
            return state

        def reduce(scores: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            top, total = state
            if log_sum_exp:
                return softmax.update(scores, top, total, scaling.factor)[2:]
            return jnp.maximum(top, scores.max(axis=1) * scaling.factor), total

        def unmasked_tile(tile: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            # The wait ends in a warpgroup barrier, so every warp has also left the other slot.
            moves.wait_gathers(fence=options.needs_fence)
            fetch(tile + 1)
            return add(tile, state, masked=False)

        @pl.when(block.is_live & (sink >= 0))
        def _() -> None:
            ids = block.real_rows(block.first + iota(rows, ROW_IDS))
            moves.gather_rows(q_ref, batch, head, ids, q_tile)
            fetch(jnp.int32(0))
            state = lax.fori_loop(0, last, unmasked_tile, softmax.start(rows))
            moves.wait_gathers(fence=options.needs_fence)
            top, total = add(last, state, masked=True)
            anchor = top + jnp.log2(total) if log_sum_exp else top
            store_uncoalesced(
                out_ref.at[batch, head, pl.ds(index * rows, rows)], anchor * (1 / LOG2_E)
            )

    return options.kernel(
        body,
        "anchor_score",
        out_type=jax.ShapeDtypeStruct((batch_size, heads, blocks * rows), jnp.float32),
        scratch_types=(
            swizzled((rows, head_dim), query.dtype),
            swizzled((2, rows, head_dim), query.dtype),
        ),
        grid=(batch_size, blocks, heads),
        grid_names=("batch", "block", "head"),
    )(query, key, spans, sinks)
