"""The barriers of a ring of shared-memory slots, between one producer and its consumers.

The producer never waits for a copy: the copies arrive on the slot's barrier themselves, as they
land, so all the free slots fill at once. A Pallas barrier cannot enter inline code, so those
barriers are raw 8-byte words. In the interpreter a copy lands at once, and they are Pallas's own.
"""

import dataclasses

import jax
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import FragmentedArray, LaunchContext, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from anchor_jax.pallas_kernels.blocks import div, rem
from anchor_jax.pallas_kernels.mosaic import ptx
from anchor_jax.pallas_kernels.mosaic.addresses import advance, scalar, shared_address
from anchor_jax.pallas_kernels.mosaic.layouts import SCALAR, THREADS

_BARRIER_BYTES = 8


@dataclasses.dataclass(frozen=True)
class Ring:
    """A *delivery* fills one slot. They are numbered from 0, and go round the slots in *laps*.

    The producer calls `reserve`, starts its copies, and calls `publish`. Each consumer calls
    `acquire`, reads the slot, and calls `release`.
    """

    stages: int  # How many slots.
    interpret: bool
    full: Ref  # A barrier a slot: its delivery has landed. On a GPU, any 8 bytes a slot.
    free: Ref  # A barrier a slot: every consumer has left it.

    def slot(self, delivery: jax.Array) -> jax.Array:
        return rem(delivery, self.stages)

    def open(self) -> None:
        """Every warpgroup calls this once, before anything else."""
        if self.interpret:
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
        def initialise(_: LaunchContext, words: ir.Value) -> None:
            is_first = utils.single_thread_predicate(utils.ThreadSubset.BLOCK)
            for slot in range(self.stages):  # Each waits for all of the producer's threads.
                init = f"mbarrier.init.shared::cta.b64 [$0+{_BARRIER_BYTES * slot}], {THREADS};"
                utils.inline_ptx(init, shared_address(words), predicate=is_first)

        initialise(self.full)
        ptx.sync_block()

    def reserve(self, delivery: jax.Array) -> None:
        """Waits until the consumers have left the slot. In the first lap, none was ever there."""

        @pl.when(delivery >= self.stages)
        def _() -> None:
            plgpu.barrier_wait(self.free.at[self.slot(delivery)])

    def publish(self, delivery: jax.Array) -> None:
        """Each thread will arrive on the slot's barrier, when its copies so far have landed."""
        if self.interpret:
            plgpu.commit_smem()
            plgpu.barrier_arrive(self.full.at[self.slot(delivery)])
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
        def signal(_: LaunchContext, words: ir.Value, slot: FragmentedArray) -> None:
            barrier = advance(shared_address(words), scalar(slot), _BARRIER_BYTES)
            utils.inline_ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)

        signal(self.full, self.slot(delivery))

    def acquire(self, delivery: jax.Array) -> None:
        """Waits until the delivery has landed, and a wgmma may read it."""
        if self.interpret:
            plgpu.barrier_wait(self.full.at[self.slot(delivery)])
        else:
            self._wait(delivery, fence=True)

    def branch(self, delivery: jax.Array) -> None:
        """Waits for one that is acquired already: a branch that ptxas moves nothing across."""
        if not self.interpret:
            self._wait(delivery, fence=False)

    def release(self, delivery: jax.Array, deliveries: jax.Array, *arrays: Ref) -> None:
        """Frees the slot of each of `arrays` [stages, ...], if a later delivery will need it."""
        if self.interpret:
            # The race detector does not see wgmma's operands, so read them plainly as well.
            for array in arrays:
                array[self.slot(delivery)]

        @pl.when(delivery + self.stages < deliveries)
        def _() -> None:
            plgpu.barrier_arrive(self.free.at[self.slot(delivery)])

    def _wait(self, delivery: jax.Array, fence: bool) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR))
        def wait(
            _: LaunchContext, words: ir.Value, slot: FragmentedArray, lap: FragmentedArray
        ) -> None:
            # A barrier flips a bit each time that it completes. The lap says which flip to wait
            # for, so Mosaic's own record of the phases is not needed.
            parity = arith.trunci(ir.IntegerType.get_signless(1), scalar(lap))
            barrier = utils.BarrierRef(utils.memref_ptr(words), scalar(slot), None, 1)
            barrier.wait_parity(parity)
            if fence:  # wgmma reads through the async proxy.
                utils.inline_ptx("fence.proxy.async.shared::cta;")

        wait(self.full, self.slot(delivery), div(delivery, self.stages))
