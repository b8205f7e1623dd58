"""The attention kernel: one online softmax over a list of keys, gathered by indexed loads."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from anchor_jax.pallas_kernels.blocks import BLOCK, LOG2_E, Assignment, Ref, div
from anchor_jax.pallas_kernels.triton import softmax
from anchor_jax.pallas_kernels.triton.options import Options


def attend_lists(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    spans: jax.Array,
    ids: jax.Array,
    dropped: jax.Array,
    order: jax.Array,
    out: jax.Array,
    *,
    step: int,
    scale: float,
    options: Options,
) -> tuple[jax.Array, jax.Array]:
    _, length, heads, head_dim = query.shape

    def body(*refs: Ref) -> None:
        q_ref, k_ref, v_ref, spans_ref, ids_ref, dropped_ref, order_ref = refs[:7]
        out_ref, lse_ref = refs[-2:]
        row, within, batch, head, block = Assignment.load(
            pl.program_id(0), order_ref, spans_ref, heads, step
        )
        kv_head = div(head, heads // key.shape[2])
        positions = block.first + jnp.arange(BLOCK)

        def finish(result: jax.Array, lse: jax.Array) -> None:
            rows = jnp.where(positions < block.offset, length, positions - block.offset)
            inside = jnp.broadcast_to((rows < length)[:, None], result.shape)
            where = out_ref.at[batch, rows[:, None], head, jnp.arange(head_dim)[None, :]]
            pltriton.store(where, result.astype(out.dtype), mask=inside)
            lse_ref[row, pl.ds(within * BLOCK, BLOCK)] = lse

        @pl.when(block.is_live)
        def _() -> None:
            top, total, weighted = softmax.over_list(
                block,
                dropped_ref[row],
                q_ref[batch, block.real_rows(positions), head, :],
                lambda first: ids_ref[row, pl.ds(first, options.key_tile)],
                lambda at: k_ref[batch, at, kv_head, :],
                lambda at: v_ref[batch, at, kv_head, :],
                key_tile=options.key_tile,
                scale=scale * LOG2_E,
            )
            assert weighted is not None
            is_real = positions < block.stop
            finish(
                jnp.where(is_real[:, None], weighted * (1 / total)[:, None], 0),
                jnp.where(is_real, top / LOG2_E + jnp.log(total), 0),
            )

        @pl.when(~block.is_live)
        def _() -> None:
            finish(jnp.zeros((BLOCK, head_dim), jnp.float32), jnp.zeros(BLOCK, jnp.float32))

    return options.kernel(
        body,
        "anchor_attend",
        out_shape=(
            jax.ShapeDtypeStruct(out.shape, out.dtype),
            jax.ShapeDtypeStruct((len(ids), step * BLOCK), jnp.float32),
        ),
        input_output_aliases={7: 0},
        grid=(len(ids) * step,),
        warps=8,
        stages=options.stages,
    )(query, key, value, spans, ids, dropped, order, out)
