"""How the Mosaic kernels are built and launched. Nothing here changes a result."""

import dataclasses
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.mosaic import ptx, standins


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Settings of the attention kernel, and the choice of the interpreter.

    Attributes:
        key_tile: Keys in one step of the online softmax.
        stages: Key and value tiles that shared memory holds at once.
        route: How consumers learn that a gather has landed. With "wait", the producer waits for
            its copies and then arrives on a barrier. With "signal", the copies arrive themselves.
        interpret: Run on the CPU, in the Pallas interpreter, with race detection.
    """

    key_tile: int = 128
    stages: int = 3
    route: Literal["wait", "signal"] = "wait"
    interpret: bool = False

    @property
    def moves(self) -> ModuleType:
        """The functions that move rows and indices."""
        return standins if self.interpret else ptx

    def kernel(
        self, body: Callable[..., None], name: str, grid: tuple[int, ...] = (), **kwargs: Any
    ) -> Callable[..., Any]:
        # CUDA allows 65,535 blocks along y and z, and all but the last two axes fold into z.
        if (outer := max(math.prod(grid[:-2]), *grid[-2:-1], 1)) > 65535:
            raise ValueError(
                f"{name} needs a grid {outer:,} deep, over CUDA's 65,535; split the batch"
            )
        return plgpu.kernel(
            body,
            grid=grid,
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if self.interpret else None,
            **kwargs,
        )


# What the tuning sweep tries, the default first. Each fits the 227 KiB of shared memory.
CANDIDATES = tuple(
    Options(key_tile=key_tile, stages=stages, route=route)
    for key_tile, stages in ((128, 3), (128, 2), (64, 4))
    for route in ("wait", "signal")
)
