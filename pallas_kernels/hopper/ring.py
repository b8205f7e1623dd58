"""The barriers of a ring of shared-memory slots, between one producer and its consumers.

The producer never waits for a copy: the copies arrive on the slot's barrier themselves, as they
land, so all the free slots fill at once. A Pallas barrier cannot enter inline code, so those
barriers are raw 8-byte words. In the interpreter a copy lands at once, and they are Pallas's own.
"""

import dataclasses
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from anchor_jax.pallas_kernels.blocks import Ref, div, rem
from anchor_jax.pallas_kernels.mosaic import ptx
from anchor_jax.pallas_kernels.mosaic.addresses import advance, start_of
from anchor_jax.pallas_kernels.mosaic.layouts import SCALAR, THREADS


@dataclasses.dataclass(frozen=True)
class Ring:
    """Step i uses slot `i % stages`: reserve, gather, publish; then acquire, read, release."""

    stages: int
    interpret: bool
    full: Ref
    free: Ref

    @staticmethod
    def scratch(stages: int, interpret: bool, consumers: int) -> tuple[Any, ...]:
        """Outside the interpreter only `free`: `full` is any 8 bytes a stage of shared memory."""
        free = plgpu.Barrier(num_arrivals=consumers, num_barriers=stages)
        return (plgpu.Barrier(num_barriers=stages), free) if interpret else (free,)

    def slot(self, step: jax.Array) -> jax.Array:
        return rem(step, self.stages)

    def open(self) -> None:
        """Every warpgroup calls this once, before anything else."""
        if self.interpret:
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
        def initialise(_: Any, words: Any) -> None:
            is_first = utils.single_thread_predicate(utils.ThreadSubset.BLOCK)
            for slot in range(self.stages):
                init = f"mbarrier.init.shared::cta.b64 [$0+{8 * slot}], {THREADS};"
                utils.inline_ptx(init, start_of(words, 32), predicate=is_first)

        initialise(self.full)
        ptx.sync_block()

    def reserve(self, step: jax.Array) -> None:
        @pl.when(step >= self.stages)
        def _() -> None:
            plgpu.barrier_wait(self.free.at[self.slot(step)])

    def publish(self, step: jax.Array) -> None:
        if self.interpret:
            plgpu.commit_smem()
            return plgpu.barrier_arrive(self.full.at[self.slot(step)])

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
        def signal(_: Any, words: Any, slot: Any) -> None:
            at = advance(start_of(words, 32), slot.registers.item(), 8)
            utils.inline_ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", at)

        return signal(self.full, self.slot(step))

    def acquire(self, step: jax.Array) -> None:
        if self.interpret:
            return plgpu.barrier_wait(self.full.at[self.slot(step)])
        return self._wait(step, fence=True)

    def branch(self, step: jax.Array) -> None:
        """Waits for a step that is acquired already: a branch that ptxas moves nothing across."""
        if not self.interpret:
            self._wait(step, fence=False)

    def release(self, step: jax.Array, steps: jax.Array, *tiles: Ref) -> None:
        if self.interpret:
            # The race detector does not see wgmma's operands, so read them plainly as well.
            for tile in tiles:
                tile[self.slot(step)]

        @pl.when(step + self.stages < steps)
        def _() -> None:
            plgpu.barrier_arrive(self.free.at[self.slot(step)])

    def _wait(self, step: jax.Array, fence: bool) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR))
        def wait(_: Any, words: Any, slot: Any, lap: Any) -> None:
            parity = arith.trunci(ir.IntegerType.get_signless(1), lap.registers.item())
            no_phases: Any = None
            barrier = utils.BarrierRef(utils.memref_ptr(words), slot.registers.item(), no_phases, 1)
            barrier.wait_parity(parity)
            if fence:  # wgmma reads through the async proxy.
                utils.inline_ptx("fence.proxy.async.shared::cta;")

        wait(self.full, self.slot(step), div(step, self.stages))
