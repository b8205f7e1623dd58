"""Hopper's attention kernel: a producer warpgroup and two consumers. See `mosaic/lists.py`.

The producer gathers keys and values straight into shared memory. Each consumer has one or two
*strips* of 64 rows, which go through a tile one after the other. The consumers take turns at the
tensor cores, so that one's softmax runs under the other's matmuls. In a turn, a consumer issues one
strip's `Q @ K` together with the `P @ V` of its turn before, and does the softmax while the second
is in flight.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import Operands, Ref
from anchor_jax.pallas_kernels.hopper import lazy
from anchor_jax.pallas_kernels.hopper.lazy import Strip
from anchor_jax.pallas_kernels.hopper.options import Options
from anchor_jax.pallas_kernels.hopper.ring import Ring
from anchor_jax.pallas_kernels.mosaic import lists, softmax, sums
from anchor_jax.pallas_kernels.mosaic.layouts import WGMMA_ROWS, along_rows, filled, swizzled

_CONSUMERS = 2
# By strips a consumer, the registers of a producer's and a consumer's thread. All start with 168.
_REGISTERS = {1: (56, 224), 2: (40, 232)}


class _State(NamedTuple):
    strips: list[Strip]
    weights: jax.Array  # Of the last turn. They have yet to meet their values.


def attend_lists(
    operands: Operands, *, step: int, scale: float, cap: float | None = None, options: Options
) -> tuple[jax.Array, jax.Array]:
    head_dim, dtype = operands.query.shape[3], operands.query.dtype
    rows, key_tile, stages = tiling = options.tiling_for(
        head_dim, step, operands.lows is None and cap is None
    )
    producer_registers, consumer_registers = _REGISTERS[rows // (_CONSUMERS * WGMMA_ROWS)]

    def body(
        find_work: lists.Finder,
        queries: Ref,
        keys: Ref,
        values: Ref,
        biases: Ref,
        turns: Ref,
        *barriers: Ref,
    ) -> None:
        me = lax.axis_index("warpgroup")
        # An array of their own would take a whole KiB of shared memory, and there is none left.
        full = barriers[0] if options.interpret else biases.at[stages]
        ring = Ring(stages, options.interpret, full, barriers[-1])
        ring.open()

        @pl.when(me == _CONSUMERS)
        def _producer() -> None:
            plgpu.set_max_registers(producer_registers, action="decrease")
            work = find_work()
            pl.when(work.block.is_live)(lambda: _produce(work, ring, queries, keys, values, biases))

        @pl.when(me < _CONSUMERS)
        def _consumer() -> None:
            plgpu.set_max_registers(consumer_registers, action="increase")
            work = find_work()
            consumer = _Consumer(
                work,
                options,
                ring,
                queries,
                keys,
                values,
                biases,
                turns,
                me,
                softmax.Scale(scale, cap),
            )

            @pl.when(~work.block.is_live)
            def _() -> None:
                for i in range(consumer.strips):
                    work.finish_empty(*_place(queries, me, i))

            @pl.when(work.block.is_live)
            def _() -> None:
                for i, strip in enumerate(consumer.run()):
                    # Only this consumer reads its queries, so its output can leave by their slot.
                    find_work().finish(*_place(queries, work.moves.afresh(me), i), *strip)

    slots = swizzled((stages, key_tile, head_dim), dtype)
    return lists.launch(
        body,
        operands,
        step,
        tiling,
        options,
        scratch_types=(
            swizzled((rows // WGMMA_ROWS, WGMMA_ROWS, head_dim), dtype),
            slots,
            slots,
            plgpu.SMEM((stages + 1, key_tile), jnp.float32),
            plgpu.Barrier(num_barriers=_CONSUMERS),
            *Ring.scratch(stages, options.interpret, _CONSUMERS),
        ),
        num_threads=_CONSUMERS + 1,
        thread_name="warpgroup",
    )


def _place(queries: Ref, consumer: jax.Array, strip: int) -> tuple[jax.Array, Ref]:
    """A strip's first row, and its queries. The consumers' strips alternate."""
    number = consumer + strip * _CONSUMERS
    return number * WGMMA_ROWS, queries.at[number]


def _produce(
    work: lists.Work, ring: Ring, queries: Ref, keys: Ref, values: Ref, biases: Ref
) -> None:
    """Step i brings K[i] and V[i - 1], and loads the ids of step i + 1. Step 0 brings Q, not V."""

    def bring_values(ids: jax.Array, step: jax.Array) -> None:
        ring.reserve(step)
        work.gather(work.refs.value, ids, step - 1, values.at[ring.slot(step)])

    def bring_keys(ids: jax.Array, step: jax.Array) -> None:
        work.gather_keys(ids, step, keys.at[ring.slot(step)], biases.at[ring.slot(step)])
        ring.publish(step)

    def one_step(step: jax.Array, ids: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        previous, current = ids
        bring_values(previous, step)
        following = work.load_ids(step + 1)  # Into the registers that `previous` has just left.
        bring_keys(current, step)
        return current, following

    zero = jnp.int32(0)
    ids = work.load_ids(zero), work.load_ids(zero + 1)
    pl.loop(0, queries.shape[0])(lambda i: work.gather_queries(i * WGMMA_ROWS, queries.at[i]))
    bring_keys(ids[0], zero)
    last, _ = lax.fori_loop(1, work.tiles, one_step, ids)
    bring_values(last, work.tiles)
    ring.publish(work.tiles)
    work.moves.wait_gathers()  # A thread must outlive its copies.


@dataclasses.dataclass(frozen=True)
class _Consumer:
    work: lists.Work
    options: Options
    ring: Ring
    queries: Ref
    keys: Ref
    values: Ref
    biases: Ref
    turns: Ref
    me: jax.Array
    scale: softmax.Scale

    @property
    def strips(self) -> int:
        return self.queries.shape[0] // _CONSUMERS

    def run(self) -> list[Strip]:
        work, ring, zero = self.work, self.ring, jnp.int32(0)
        ring.acquire(zero)
        state = self._start()
        ring.acquire(zero + 1)
        pl.when(self.me == 1)(lambda: plgpu.barrier_arrive(self.turns.at[0]))  # 0 goes first.
        state = self._tile(zero, state, masked=True, first_strip=1)

        rows = (self.me * WGMMA_ROWS, self.queries.shape[0] * WGMMA_ROWS - 1)
        state = work.over_tiles(1, rows, self._tile, state)

        (*strips, last), values = state.strips, self.values.at[ring.slot(work.tiles)]
        result = self.options.multiply_add(last.result, state.weights, values)
        strips.append(last._replace(result=result))
        return [x._replace(total=sums.joined(x.total, ring.interpret)) for x in strips]

    def _start(self) -> _State:
        """The first strip's first turn, before which there is none."""
        row, queries = _place(self.queries, self.me, 0)
        empty = Strip(filled(queries.shape, 0, jnp.float32), *softmax.start(WGMMA_ROWS))
        scores = self.scale.squashed(self.options.scores((queries, self.keys.at[0])))
        if self.work.refs.biases is not None:
            scores += self._biases(jnp.int32(0))
        scores = self.work.masked(scores, row, jnp.int32(0))
        weights, _, top, total = self._update(scores, empty)
        strips = [Strip(empty.result, top, total)] + [empty] * (self.strips - 1)
        return _State(strips, weights.astype(queries.dtype))

    def _update(self, scores: jax.Array, strip: Strip) -> tuple[jax.Array, ...]:
        """`softmax.update`, whose sums the threads of a row join only after the loop."""
        weights, decay, top = softmax.weigh(scores, strip.top, self.scale.factor)
        total = sums.plus_own_columns(strip.total * decay, weights, self.ring.interpret)
        return weights, decay, top, total

    def _biases(self, tile: jax.Array) -> jax.Array:
        return lists.biases_in(self.biases.at[self.ring.slot(tile)], WGMMA_ROWS)

    def _tile(self, tile: jax.Array, state: _State, masked: bool, first_strip: int = 0) -> _State:
        for strip in range(first_strip, self.strips):
            state = self._turn(tile, strip, state, masked)
        self.ring.release(tile, self.work.tiles + 1, self.keys, self.values)
        return state

    def _turn(self, tile: jax.Array, strip: int, state: _State, masked: bool) -> _State:
        # A wgmma's descriptors are cheap to make, and two strips' would not fit in registers.
        ring, (tile, me) = self.ring, map(self.work.moves.afresh, (tile, self.me))
        row, queries = _place(self.queries, me, strip)
        mine, before = state.strips[strip], state.strips[strip - 1]
        values = self.values.at[ring.slot(tile + (strip > 0))]
        # It needs a result that is not the one in flight, and registers to keep the scores in.
        is_lazy, dtype = self.strips > 1 and self.keys.shape[1] <= 64, queries.dtype
        has_biases = self.work.refs.biases is not None
        # A lazy softmax is bound by its exponentials, between which adding the biases is free.
        starts_from_biases = (
            has_biases and self.scale.cap is None and not (ring.interpret or is_lazy)
        )

        def overlapped(scores_acc: Ref, result_acc: Ref) -> tuple[jax.Array, ...]:
            # The interpreter cannot store to an accumulator, so there the result is added after.
            if not ring.interpret:
                result_acc[...] = before.result
            if starts_from_biases:
                scores_acc[...] = self._biases(tile)
            plgpu.wgmma(scores_acc, queries, self.keys.at[ring.slot(tile)].transpose((1, 0)))
            plgpu.wgmma(result_acc, state.weights, values)
            plgpu.barrier_arrive(self.turns.at[1 - me])
            scores = self.scale.squashed(plgpu.wgmma_accumulator_load(scores_acc, wait_n=1))
            if has_biases and not starts_from_biases:
                scores += self._biases(tile)
            if masked:
                scores = self.work.masked(scores, row, tile)
            weighed: tuple[jax.Array, ...]
            if is_lazy:
                weights, new = lazy.update(scores, mine, self.scale.factor, dtype, ring.interpret)
                weighed = (weights, *new)
            else:
                weights, *per_row = self._update(scores, mine)
                # Two strips would spill if the weights stayed wide. One strip's narrow weights need
                # the registers that the matmul is still reading, and ptxas would serialise matmuls.
                weighed = (weights.astype(dtype) if self.strips > 1 else weights, *per_row)
            weighed = lax.optimization_barrier(weighed)
            # A branch keeps ptxas from moving the next wait above the softmax. A lazy one has one.
            if strip == 0:
                ring.acquire(tile + 1)
            elif not is_lazy:
                ring.branch(tile)
            return result_acc[...] + before.result if ring.interpret else result_acc[...], *weighed

        plgpu.barrier_wait(self.turns.at[me])
        accumulators = (plgpu.ACC((WGMMA_ROWS, width), jnp.float32) for width in values.shape)
        result, weights, *rest = pl.run_scoped(overlapped, *accumulators)
        strips = list(state.strips)
        strips[strip - 1] = before._replace(result=result)
        if not is_lazy:
            rest[0] = strips[strip].result * along_rows(rest[0], result.shape[1])  # By the decay.
        strips[strip] = Strip(*rest)
        return _State(strips, weights.astype(dtype))
