"""The attention kernel: one online softmax over a list of keys that it gathers itself.

A group's list holds all that the group can see, in order: sink, stripes, window. So the kernel is
plain causal attention over the list, in which the row at position p is entry `p - dropped`.

One thread block takes one block of one head, with three warpgroups. A producer gathers keys and
values straight into shared memory. Two consumers take 64 rows each, and take turns at the tensor
cores, so that one's softmax runs under the other's matmuls. Within a consumer, step i issues
`Q @ K[i]` and `P[i - 1] @ V[i - 1]` together, and does softmax i while the second is in flight.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import BLOCK, LOG2_E, Assignment, Block, Ref, div
from anchor_jax.pallas_kernels.mosaic import softmax
from anchor_jax.pallas_kernels.mosaic.compat import store_uncoalesced
from anchor_jax.pallas_kernels.mosaic.layouts import (
    MATRIX,
    PER_ROW,
    ROW_IDS,
    WGMMA_ROWS,
    along_rows,
    filled,
    iota,
    swizzled,
)
from anchor_jax.pallas_kernels.mosaic.options import Options
from anchor_jax.pallas_kernels.mosaic.ring import Ring

_CONSUMERS = BLOCK // WGMMA_ROWS


@dataclasses.dataclass(frozen=True)
class _Work:
    """What the three warpgroups of a thread block share."""

    batch: jax.Array
    head: jax.Array
    block: Block
    dropped: jax.Array
    tiles: jax.Array
    ring: Ring
    q_tiles: Ref
    k_tiles: Ref
    v_tiles: Ref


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
    """Writes one launch's rows of `out` [B, T, N, D] in place.

    Args:
        ids: int32 [lists, capacity], where lists run over (B, N, groups).
        dropped: int32 [lists]: the candidates that each list leaves out.
        order: int32 [lists]: the order in which to start them.

    Returns:
        `out`, and the log-sum-exp: float32 [lists, step * 128], zero in rows that are not real.
    """
    heads, head_dim = query.shape[2:]
    lists = ids.shape[0]
    key_tile, moves = options.key_tile, options.moves

    def body(
        q_ref: Ref,
        k_ref: Ref,
        v_ref: Ref,
        spans_ref: Ref,
        ids_ref: Ref,
        dropped_ref: Ref,
        order_ref: Ref,
        out_ref: Ref,
        lse_ref: Ref,
        q_tiles: Ref,
        k_tiles: Ref,
        v_tiles: Ref,
        turns: Ref,
        *barriers: Ref,
    ) -> None:
        warpgroup = lax.axis_index("warpgroup")
        row, within, batch, head, block = Assignment.load(
            lax.axis_index("program"), order_ref, spans_ref, heads, step
        )
        skipped = dropped_ref[row]
        tiles = div(block.stop - skipped + (key_tile - 1), key_tile)
        ring = Ring(options, tiles + 1, *barriers)
        work = _Work(batch, head, block, skipped, tiles, ring, q_tiles, k_tiles, v_tiles)
        ring.open(warpgroup == _CONSUMERS)

        @pl.when(warpgroup == _CONSUMERS)
        def _producer() -> None:
            plgpu.set_max_registers(56, action="decrease")
            pl.when(block.is_live)(lambda: _produce(work, q_ref, k_ref, v_ref, ids_ref.at[row]))

        @pl.when(warpgroup < _CONSUMERS)
        def _consumer() -> None:
            plgpu.set_max_registers(224, action="increase")
            first = block.first + warpgroup * WGMMA_ROWS
            staging = q_tiles.at[warpgroup]  # Only this consumer reads these queries.
            my_lse = lse_ref.at[row, pl.ds(within * BLOCK + warpgroup * WGMMA_ROWS, WGMMA_ROWS)]

            def finish(result: jax.Array, lse: jax.Array) -> None:
                staging[...] = result.astype(query.dtype)
                moves.scatter_rows(staging, out_ref, batch, head, first - block.offset)
                store_uncoalesced(my_lse, lse)

            @pl.when(block.is_live)
            def _() -> None:
                finish(*_consume(work, turns, warpgroup, scale * LOG2_E))

            @pl.when(~block.is_live)
            def _() -> None:
                finish(filled(head_dim, 0, jnp.float32), softmax.start(WGMMA_ROWS)[1])

    slots = swizzled((options.stages, key_tile, head_dim), query.dtype)
    out_ref = jax.new_ref(out)
    lse = options.kernel(
        body,
        "anchor_attend",
        out_type=jax.ShapeDtypeStruct((lists, step * BLOCK), jnp.float32),
        scratch_types=(
            swizzled((_CONSUMERS, WGMMA_ROWS, head_dim), query.dtype),
            slots,
            slots,
            plgpu.Barrier(num_barriers=_CONSUMERS),
            *Ring.scratch(options, _CONSUMERS),
        ),
        grid=(lists * step,),
        grid_names=("program",),
        num_threads=_CONSUMERS + 1,
        thread_name="warpgroup",
    )(query, key, value, spans, ids, dropped, order, out_ref)
    return jax.freeze(out_ref), lse


def _produce(work: _Work, q_ref: Ref, k_ref: Ref, v_ref: Ref, ids_ref: Ref) -> None:
    """Step i brings K[i] and V[i - 1]. Step 0 brings Q in place of V."""
    ring, block = work.ring, work.block
    key_tile, gather = ring.options.key_tile, ring.options.moves.gather_rows
    kv_head = div(work.head, q_ref.shape[2] // k_ref.shape[2])

    def ids_of(tile: jax.Array) -> jax.Array:
        first = tile * key_tile
        ids = plgpu.load(ids_ref.at[pl.ds(first, key_tile)], layout=ROW_IDS, optimized=False)
        # Past the list's end, take key 0. Its weight is zero, but zero times padding could be NaN.
        return jnp.where(first + iota(key_tile, ROW_IDS) < block.stop - work.dropped, ids, 0)

    def fetch(source: Ref, ids: jax.Array, slots: Ref, step: jax.Array) -> None:
        gather(source, work.batch, kv_head, ids, slots.at[ring.slot(step)])

    def one_step(step: jax.Array, previous: jax.Array) -> jax.Array:
        ids = ids_of(step)  # Before the wait, which hides the load's latency.
        ring.reserve(step)
        fetch(v_ref, previous, work.v_tiles, step)
        fetch(k_ref, ids, work.k_tiles, step)
        ring.publish(step)
        return ids

    zero = jnp.int32(0)
    ids = ids_of(zero)
    for half in range(_CONSUMERS):
        rows = block.real_rows(block.first + half * WGMMA_ROWS + iota(WGMMA_ROWS, ROW_IDS))
        gather(q_ref, work.batch, work.head, rows, work.q_tiles.at[half])
    fetch(k_ref, ids, work.k_tiles, zero)
    ring.publish(zero)
    ids = lax.fori_loop(1, work.tiles, one_step, ids)
    ring.reserve(work.tiles)
    fetch(v_ref, ids, work.v_tiles, work.tiles)
    ring.publish(work.tiles)
    ring.close()


def _consume(work: _Work, turns: Ref, me: jax.Array, scale: float) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the log-sum-exp of this consumer's 64 rows."""
    ring, queries = work.ring, work.q_tiles.at[me]
    key_tile, head_dim = work.k_tiles.shape[1:]
    first = work.block.first + me * WGMMA_ROWS
    first_entry = first - work.dropped
    scores_type = plgpu.ACC((WGMMA_ROWS, key_tile), jnp.float32)

    def issue_scores(acc: Ref, step: jax.Array) -> None:
        plgpu.wgmma(acc, queries, work.k_tiles.at[ring.slot(step)].transpose((1, 0)))

    def weigh(
        scores: jax.Array, step: jax.Array, top: jax.Array, total: jax.Array, masked: bool
    ) -> tuple[jax.Array, ...]:
        if masked:
            scores = softmax.mask_causal(scores, first_entry - step * key_tile)
        return softmax.update(scores, top, total, scale)

    def first_scores(acc: Ref) -> jax.Array:
        issue_scores(acc, zero)
        return acc[...]

    def one_step(
        step: jax.Array, state: tuple[jax.Array, ...], masked: bool
    ) -> tuple[jax.Array, ...]:
        result, weights, top, total = state

        def overlapped(scores_acc: Ref, result_acc: Ref) -> tuple[jax.Array, ...]:
            # The interpreter cannot store to an accumulator, so there `result` is added after.
            if not ring.options.interpret:
                result_acc[...] = result
            issue_scores(scores_acc, step)
            plgpu.wgmma(result_acc, weights, work.v_tiles.at[ring.slot(step)])
            plgpu.barrier_arrive(turns.at[1 - me])
            scores = plgpu.wgmma_accumulator_load(scores_acc, wait_n=1)
            weighed = lax.optimization_barrier(weigh(scores, step, top, total, masked))
            # This wait is a branch, which keeps ptxas from moving the next one above the softmax.
            ring.acquire(step + 1)
            return result_acc[...] + result if ring.options.interpret else result_acc[...], *weighed

        plgpu.barrier_wait(turns.at[me])
        result, fresh, decay, top, total = pl.run_scoped(
            overlapped, scores_type, plgpu.ACC((WGMMA_ROWS, head_dim), jnp.float32)
        )
        ring.release(step, work.k_tiles, work.v_tiles)
        return result * along_rows(decay, head_dim), fresh.astype(queries.dtype), top, total

    zero = jnp.int32(0)
    ring.acquire(zero)
    scores = pl.run_scoped(first_scores, scores_type)
    ring.release(zero, work.k_tiles)
    weights, _, top, total = weigh(scores, zero, *softmax.start(WGMMA_ROWS), masked=True)
    state = (filled(head_dim, 0, jnp.float32), weights.astype(queries.dtype), top, total)

    ring.acquire(zero + 1)
    pl.when(me == 1)(lambda: plgpu.barrier_arrive(turns.at[0]))  # Consumer 0 goes first.
    edge = jnp.clip(div(first_entry + 1, key_tile), 1, work.tiles)  # The first tile with a mask.
    state = lax.fori_loop(1, edge, functools.partial(one_step, masked=False), state)
    state = lax.fori_loop(edge, work.tiles, functools.partial(one_step, masked=True), state)

    result, weights, top, total = state
    values = work.v_tiles.at[ring.slot(work.tiles)]
    result = pl.run_state(lambda acc: plgpu.wgmma(acc, weights, values))(plgpu.ACC.init(result))

    real_rows = work.block.stop - first
    row = plgpu.broadcasted_iota(jnp.int32, result.shape, 0, layout=MATRIX)
    result = jnp.where(row < real_rows, result * along_rows(1 / total, head_dim), 0)
    lse = (top + jnp.log2(total)) * (1 / LOG2_E)
    return result, jnp.where(iota(WGMMA_ROWS, PER_ROW) < real_rows, lse, 0)
