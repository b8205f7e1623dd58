"""How the Triton kernels are built and launched. Nothing here changes a result."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Settings of the attention kernel, and the choice of the interpreter.

    Attributes:
        key_tile: Keys in one step of the online softmax.
        stages: The depth of Triton's software pipeline.
        interpret: Run on the CPU, in the Pallas interpreter.
    """

    key_tile: int = 32
    stages: int = 3
    interpret: bool = False

    def kernel(
        self, body: Callable[..., None], name: str, *, warps: int, stages: int = 1, **kwargs: Any
    ) -> Callable[..., Any]:
        body.__name__ = name  # Triton names the kernel after the function.
        return pl.pallas_call(
            body,
            name=name,
            compiler_params=pltriton.CompilerParams(num_warps=warps, num_stages=stages),
            interpret=self.interpret,
            **kwargs,
        )


# What the tuning sweep tries, the default first. Each fits an L4's 99 KiB of shared memory.
# Tiles of 64 keys spill registers at head size 128.
CANDIDATES = (Options(), Options(stages=2), Options(stages=4))
