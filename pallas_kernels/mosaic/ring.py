"""The barriers of a ring of shared-memory slots, between one producer and its consumers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import Ref, div, rem
from anchor_jax.pallas_kernels.mosaic import ptx
from anchor_jax.pallas_kernels.mosaic.options import Options


@dataclasses.dataclass(frozen=True)
class Ring:
    """Step i uses slot `i % stages`: reserve, gather, publish; then acquire, read, release."""

    options: Options
    steps: jax.Array
    full: Ref
    free: Ref
    signals: Ref

    @staticmethod
    def scratch(options: Options, consumers: int) -> tuple[Any, ...]:
        return (
            plgpu.Barrier(num_barriers=options.stages),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=options.stages),
            plgpu.SMEM((2 * options.stages,), jnp.int32),
        )

    @property
    def _signalled(self) -> bool:
        # The interpreter's copies land at once, so there the two routes are one.
        return self.options.route == "signal" and not self.options.interpret

    def slot(self, step: jax.Array) -> jax.Array:
        return rem(step, self.options.stages)

    def open(self, is_producer: jax.Array) -> None:
        """Every warpgroup calls this once, before anything else."""
        if self._signalled:

            @pl.when(is_producer)
            def _() -> None:
                for slot in range(self.options.stages):
                    ptx.init_signal(self.signals, slot)
                plgpu.barrier_arrive(self.full.at[0])  # This route has no other use for `full`.

            plgpu.barrier_wait(self.full.at[0])

    def reserve(self, step: jax.Array) -> None:
        @pl.when(step >= self.options.stages)
        def _() -> None:
            plgpu.barrier_wait(self.free.at[self.slot(step)])

    def publish(self, step: jax.Array) -> None:
        if self._signalled:
            ptx.signal_gathers(self.signals, self.slot(step))
        else:
            self.options.moves.wait_gathers()
            plgpu.barrier_arrive(self.full.at[self.slot(step)])

    def close(self) -> None:
        """The producer must outlive its copies."""
        if self._signalled:
            ptx.wait_gathers()

    def acquire(self, step: jax.Array) -> None:
        if self._signalled:
            ptx.wait_signal(self.signals, self.slot(step), div(step, self.options.stages))
        else:
            plgpu.barrier_wait(self.full.at[self.slot(step)])

    def release(self, step: jax.Array, *tiles: Ref) -> None:
        if self.options.interpret:
            # The race detector does not see wgmma's operands, so read them plainly as well.
            for tile in tiles:
                tile[self.slot(step)]

        @pl.when(step + self.options.stages < self.steps)
        def _() -> None:
            plgpu.barrier_arrive(self.free.at[self.slot(step)])
