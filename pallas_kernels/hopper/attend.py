"""Hopper's attention kernel: a producer warpgroup gathers, and two consumers multiply.

In: one launch's `Operands`.
Out: `out` [B, T, N, D] with the launch's rows written, and their log-sum-exp [lists, step * 128].
Grid: a thread block for every `Tiling.rows` rows of every list. See `mosaic/lists.py`.

The producer, here, gathers keys and values straight into shared memory (`scratch.py`), as far ahead
as there are free slots (`ring.py`). The consumers (`consumer.py`) divide the rows between them.
"""

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import STRIP, Operands
from anchor_jax.pallas_kernels.hopper.consumer import Consumer, strip_of
from anchor_jax.pallas_kernels.hopper.options import Options
from anchor_jax.pallas_kernels.hopper.ring import Ring
from anchor_jax.pallas_kernels.hopper.scratch import CONSUMERS, Scratch, ring_in, scratch_types
from anchor_jax.pallas_kernels.mosaic import lists
from anchor_jax.pallas_kernels.mosaic.softmax import Scaling

# An SM has 168 registers for each thread of three warpgroups. The producer needs few, and gives the
# rest to the consumers. By a consumer's strips: the registers of a producer's thread, and its own.
_REGISTERS = {1: (56, 224), 2: (40, 232)}

type _TwoTilesIds = tuple[jax.Array, jax.Array]  # int32 [key_tile] each.


def attend_lists(
    operands: Operands[jax.Array],
    *,
    step: int,
    scale: float,
    cap: float | None = None,
    options: Options,
) -> tuple[jax.Array, jax.Array]:
    """Attention for one launch, by `wgmma`. Returns the output and the log-sum-exp."""
    tiling = lists.tiling_for(operands, step, cap, options)
    strips = tiling.rows // (CONSUMERS * STRIP)  # Of each consumer.
    producer_registers, consumer_registers = _REGISTERS[strips]

    def body(find_work: lists.Finder, scratch: Scratch[Ref]) -> None:
        me = lax.axis_index("warpgroup")
        ring = ring_in(scratch, options.interpret)
        ring.open()

        @pl.when(me == CONSUMERS)
        def _producer() -> None:
            plgpu.set_max_registers(producer_registers, action="decrease")
            work = find_work()
            pl.when(work.rows.is_live)(lambda: _produce(work, scratch, ring))

        @pl.when(me < CONSUMERS)
        def _consumer() -> None:
            plgpu.set_max_registers(consumer_registers, action="increase")
            work = find_work()

            @pl.when(~work.rows.is_live)
            def _() -> None:
                for strip in range(strips):
                    work.finish_empty(*strip_of(scratch, me, strip))

            @pl.when(work.rows.is_live)
            def _() -> None:
                consumer = Consumer(me, work, scratch, ring, Scaling(scale, cap), options)
                for strip, running in enumerate(consumer.run()):
                    work_again = find_work()
                    # Only this consumer reads its queries, so its output can leave by their slot.
                    row, queries = strip_of(scratch, work.moves.afresh(me), strip)
                    work_again.finish(row, queries, running)

    return lists.launch(
        body,
        operands,
        scratch_types(tiling, operands.query, options.interpret),
        step=step,
        tiling=tiling,
        options=options,
        warpgroups=CONSUMERS + 1,
    )


def _produce(work: lists.Work, scratch: Scratch[Ref], ring: Ring) -> None:
    """Makes `tiles + 1` deliveries: (Q, K0), (V0, K1), (V1, K2), ..., and the last values alone.

    A tile's ids are loaded one delivery ahead, which hides the latency of global memory.
    """

    def begin_with_values(delivery: jax.Array, ids: jax.Array) -> None:
        ring.reserve(delivery)
        tile = delivery - 1
        work.gather(work.refs.value, ids, tile, scratch.values.at[ring.slot(delivery)])

    def end_with_keys(delivery: jax.Array, ids: jax.Array) -> None:
        keys = scratch.keys.at[ring.slot(delivery)]
        biases = scratch.biases.at[ring.slot(delivery)]
        work.gather_keys(ids, delivery, keys, biases)
        ring.publish(delivery)

    def deliver(delivery: jax.Array, ids: _TwoTilesIds) -> _TwoTilesIds:
        value_ids, key_ids = ids
        begin_with_values(delivery, value_ids)
        next_ids = work.load_ids(delivery + 1)  # Into the registers that `value_ids` has just left.
        end_with_keys(delivery, key_ids)
        return key_ids, next_ids

    zero = jnp.int32(0)
    first_ids = work.load_ids(zero)
    second_ids = work.load_ids(zero + 1)

    @pl.loop(0, scratch.queries.shape[0])
    def _(strip: jax.Array) -> None:
        work.gather_own_rows(work.refs.query, strip * STRIP, scratch.queries.at[strip])

    end_with_keys(zero, first_ids)
    last_ids, _ = lax.fori_loop(1, work.tiles, deliver, (first_ids, second_ids))
    begin_with_values(work.tiles, last_ids)
    ring.publish(work.tiles)
    work.moves.wait_gathers()  # A thread must outlive its copies.
