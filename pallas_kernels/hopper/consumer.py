"""A consumer of Hopper's attention kernel: the online softmax of one or two strips of 64 rows.

A *turn* is one strip and one tile. In it, a consumer starts that `Q @ K` together with the `P @ V`
of its turn before, and does the softmax while the second is in flight. The two consumers alternate
at the tensor cores, so that one's softmax also runs under the other's matmuls:

    consumer 0    QK PV   | softmax | QK PV   | softmax
    consumer 1            | QK PV   | softmax | QK PV
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import STRIP
from anchor_jax.pallas_kernels.hopper import lazy
from anchor_jax.pallas_kernels.hopper.options import Options, start_matmul
from anchor_jax.pallas_kernels.hopper.ring import Ring
from anchor_jax.pallas_kernels.hopper.scratch import CONSUMERS, Scratch
from anchor_jax.pallas_kernels.mosaic import lists, softmax, sums
from anchor_jax.pallas_kernels.mosaic.layouts import along_rows
from anchor_jax.pallas_kernels.mosaic.softmax import Running, Scaling, Update


class _State(NamedTuple):
    """In registers, from one turn to the next."""

    strips: list[Running]  # Each `total` is a thread's partial sum: see `sums.plus_own_columns`.
    weights: jax.Array  # [64, key_tile], of the last turn. They have yet to meet their values.


def strip_of(scratch: Scratch[Ref], consumer: jax.Array, strip: int) -> tuple[jax.Array, Ref]:
    """From a consumer's own number for a strip to its first row, and its queries [64, D]."""
    in_thread_block = consumer + strip * CONSUMERS  # The consumers' strips alternate.
    return in_thread_block * STRIP, scratch.queries.at[in_thread_block]


@dataclasses.dataclass(frozen=True)
class Consumer:
    me: jax.Array  # 0 or 1.
    work: lists.Work
    scratch: Scratch[Ref]
    ring: Ring
    scaling: Scaling
    options: Options

    @property
    def _strips(self) -> int:
        return self.scratch.queries.shape[0] // CONSUMERS

    @property
    def _is_lazy(self) -> bool:
        """It needs a result that is not the one in flight, and registers to keep the scores in."""
        return self._strips > 1 and self.work.key_tile <= 64

    @property
    def _starts_from_biases(self) -> bool:
        """Whether the sums of `Q @ K` start from the biases; or else those are added after."""
        can_start = self.scaling.cap is None and not self.options.interpret
        # A lazy softmax is bound by its exponentials, between which adding the biases is free.
        return self.work.has_biases and can_start and not self._is_lazy

    def run(self) -> list[Running]:
        """Each strip's softmax over the whole list."""
        work, ring = self.work, self.ring
        zero = jnp.int32(0)

        # Tile 0, whose first turn has no turn before it.
        ring.acquire(zero)
        state = self._first_turn()
        ring.acquire(zero + 1)
        pl.when(self.me == 1)(lambda: plgpu.barrier_arrive(self.scratch.turns.at[0]))  # 0 begins.
        state = self._one_tile(zero, state, masked=True, first_strip=1)

        state = work.over_tiles(
            self._one_tile,
            state,
            first_row=self.me * STRIP,
            last_row=self.scratch.queries.shape[0] * STRIP - 1,
            first_tile=1,
        )

        # The last turn's `P @ V`, which has no turn after it.
        *strips, last = state.strips
        values = self.scratch.values.at[ring.slot(work.tiles)]
        result = self.options.multiply_add(last.result, state.weights, values)
        strips.append(last._replace(result=result))
        return [x._replace(total=sums.joined(x.total, self.options.interpret)) for x in strips]

    def _first_turn(self) -> _State:
        row, queries = strip_of(self.scratch, self.me, 0)
        empty = Running.empty(queries.shape)
        scores = self.scaling.squashed(self.options.products((queries, self.scratch.keys.at[0])))
        if self.work.has_biases:
            scores += self._biases(jnp.int32(0))
        scores = self.work.masked(scores, row, jnp.int32(0))
        update = self._update(scores, empty)
        first = Running(empty.result, update.top, update.total)
        return _State([first] + [empty] * (self._strips - 1), update.weights.astype(queries.dtype))

    def _one_tile(
        self, tile: jax.Array, state: _State, masked: bool, first_strip: int = 0
    ) -> _State:
        for strip in range(first_strip, self._strips):
            state = self._turn(tile, strip, state, masked)
        deliveries = self.work.tiles + 1
        self.ring.release(tile, deliveries, self.scratch.keys, self.scratch.values)
        return state

    def _turn(self, tile: jax.Array, strip: int, state: _State, masked: bool) -> _State:
        scratch, ring = self.scratch, self.ring
        # A wgmma's descriptors are cheap to make, and two strips' would not fit in registers.
        tile = self.work.moves.afresh(tile)
        me = self.work.moves.afresh(self.me)
        row, queries = strip_of(scratch, me, strip)  # [64, D]
        current = state.strips[strip]
        previous = state.strips[strip - 1]  # That of the turn before. With one strip, the same.
        # The first strip's turn before was in the last tile, whose values came with this tile's
        # keys. The second's was in this tile, whose values come with the next delivery.
        values = scratch.values.at[ring.slot(tile + (strip > 0))]  # [key_tile, D]

        def overlapped(scores_acc: Ref, result_acc: Ref) -> tuple[jax.Array, Update | lazy.Update]:
            # The interpreter cannot store to an accumulator, so there the result is added after.
            if not self.options.interpret:
                result_acc[...] = previous.result
            if self._starts_from_biases:
                scores_acc[...] = self._biases(tile)
            start_matmul(scores_acc, queries, scratch.keys.at[ring.slot(tile)], transposed=True)
            start_matmul(result_acc, state.weights, values)
            plgpu.barrier_arrive(scratch.turns.at[1 - me])  # The other may queue its matmuls.

            products = plgpu.wgmma_accumulator_load(scores_acc, wait_n=1)  # `P @ V` still runs.
            scores = self.scaling.squashed(products)  # [64, key_tile]
            if self.work.has_biases and not self._starts_from_biases:
                scores += self._biases(tile)
            if masked:
                scores = self.work.masked(scores, row, tile)
            update = lax.optimization_barrier(self._softmax(scores, current))

            # Without a branch here, ptxas would move the wait for `P @ V` above the softmax. A wait
            # on the ring is a branch, and a lazy softmax has its own.
            if strip == 0:
                ring.acquire(tile + 1)
            elif not self._is_lazy:
                ring.branch(tile)
            result = result_acc[...]  # This waits for `P @ V`.
            return (result + previous.result if self.options.interpret else result), update

        plgpu.barrier_wait(scratch.turns.at[me])
        key_tile, head_dim = values.shape
        previous_result, update = pl.run_scoped(
            overlapped,
            plgpu.ACC((STRIP, key_tile), jnp.float32),
            plgpu.ACC((STRIP, head_dim), jnp.float32),
        )

        strips = list(state.strips)
        strips[strip - 1] = previous._replace(result=previous_result)
        if self._is_lazy:
            strips[strip] = update.running
        else:  # Only now: with one strip, the result to decay is the one that was in flight.
            decayed = strips[strip].result * along_rows(update.decay, head_dim)
            strips[strip] = Running(decayed, update.top, update.total)
        return _State(strips, update.weights.astype(queries.dtype))

    def _softmax(self, scores: jax.Array, running: Running) -> Update | lazy.Update:
        """The part of a turn that runs under `P @ V`."""
        dtype = self.scratch.queries.dtype
        if self._is_lazy:
            return lazy.update(scores, running, self.scaling.factor, dtype, self.options.interpret)
        update = self._update(scores, running)
        if self._strips == 1:
            # Narrow weights need the registers that the matmul is still reading, and ptxas would
            # serialise the matmuls. So these are narrowed after it.
            return update
        return update._replace(weights=update.weights.astype(dtype))  # Wide ones would spill.

    def _update(self, scores: jax.Array, running: Running) -> Update:
        """`softmax.update`, whose sums the threads of a row join only after the loop."""
        weights, decay, top = softmax.weigh(scores, running.top, self.scaling.factor)
        total = sums.plus_own_columns(running.total * decay, weights, self.options.interpret)
        return Update(weights, decay, top, total)

    def _biases(self, tile: jax.Array) -> jax.Array:
        """[64, key_tile]."""
        return lists.biases_in(self.scratch.biases.at[self.ring.slot(tile)], STRIP)
