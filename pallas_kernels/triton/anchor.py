"""The anchor kernel: each row's score over its exact region, as one float."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels.blocks import BLOCK, LOG2_E, Block, Ref, div, rem
from anchor_jax.pallas_kernels.triton import softmax
from anchor_jax.pallas_kernels.triton.options import Options

_KEY_TILE = 64


def score_anchors(
    query: jax.Array,
    key: jax.Array,
    spans: jax.Array,
    *,
    blocks: int,
    step: int,
    scale: float,
    log_sum_exp: bool,
    options: Options,
) -> jax.Array:
    batch_size, _, heads, _ = query.shape

    def body(q_ref: Ref, k_ref: Ref, spans_ref: Ref, out_ref: Ref) -> None:
        program = pl.program_id(0)
        head, index = rem(program, heads), rem(div(program, heads), blocks)
        batch, kv_head = div(program, heads * blocks), div(head, heads // key.shape[2])
        block = Block.load(spans_ref, batch, index)
        skipped = block.candidates(step)

        @pl.when(block.is_live)
        def _() -> None:
            top, total, _ = softmax.over_list(
                block,
                skipped,
                q_ref[batch, block.real_rows(block.first + jnp.arange(BLOCK)), head, :],
                lambda first: first + jnp.where(first < BLOCK, 0, skipped) + jnp.arange(_KEY_TILE),
                lambda ids: k_ref[batch, ids, kv_head, :],
                None,
                key_tile=_KEY_TILE,
                scale=scale * LOG2_E,
            )
            # Triton's maximum skips a NaN, but the sum carries it.
            anchor = top + (jnp.log(total) * LOG2_E if log_sum_exp else 0 * total)
            out_ref[batch, head, pl.ds(index * BLOCK, BLOCK)] = anchor / LOG2_E

    return options.kernel(
        body,
        "anchor_score",
        out_shape=jax.ShapeDtypeStruct((batch_size, heads, blocks * BLOCK), jnp.float32),
        grid=(batch_size * blocks * heads,),
        warps=8,
        stages=2,
    )(query, key, spans)
