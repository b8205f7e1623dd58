"""How the kernels are built and launched, and what each architecture must say of itself."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import BLOCK, Ref
from anchor_jax.pallas_kernels.mosaic import ptx, standins
from anchor_jax.pallas_kernels.mosaic.layouts import along_rows

THREAD_BLOCKS = 4 * 132  # Four for each SM of an H100, so that the last wave is a small part.


class Tiling(NamedTuple):
    """Of the attention kernel. It changes a result only by rounding."""

    rows: int  # Query rows that share one gather.
    key_tile: int  # Keys in one step of the online softmax.
    stages: int  # Tiles of keys, and of values, that shared memory holds at once.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(abc.ABC):
    """An architecture's settings, and its parts of the shared kernels.

    Attributes:
        major: Of the compute capability of the GPU.
        tiling: None is the first of `tilings`.
        interpret: Run on the CPU, in the Pallas interpreter, with race detection.
    """

    major: int
    tiling: Tiling | None = None
    interpret: bool = False

    shared_bytes: ClassVar[int]  # That a thread block may use on any GPU of the architecture.
    widest: ClassVar[int]  # Columns of a matmul whose sums leave enough registers.
    needs_fence: ClassVar[bool]  # Between a write to shared memory and a matmul that reads it.

    @abc.abstractmethod
    def offers(self, head_dim: int) -> Sequence[Tiling]:
        """The tilings that compile with no spill, the likeliest to be fastest first."""

    @abc.abstractmethod
    def scores(self, *pairs: tuple[jax.Array | Ref, Ref]) -> jax.Array:
        """The sum of `a @ b.T` over the pairs, in float32. Each `b` is in shared memory."""

    @abc.abstractmethod
    def multiply_add(self, total: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
        """`total + a @ b`, with `b` in shared memory."""

    def scale_rows(self, x: jax.Array, factors: jax.Array) -> jax.Array:
        return x * along_rows(factors, x.shape[1])

    def tilings(self, head_dim: int, step: int, keys: float = math.inf) -> list[Tiling]:
        """What the sweep tries, the default first. Only rows of one group can share a gather."""
        fitting = [x for x in self.offers(head_dim) if step * BLOCK % x.rows == 0]
        return sorted(fitting, key=lambda x: x != self.for_few(head_dim, keys))

    def for_few(self, head_dim: int, keys: float) -> Tiling | None:
        """The tiling that goes first against so few keys, if it is another than for many."""
        return None

    def lean(self, head_dim: int) -> Tiling | None:
        """For calls with first entries or a soft cap, where those would make a tiling spill."""
        return None

    def tiling_for(self, head_dim: int, step: int, is_plain: bool = True) -> Tiling:
        tilings = self.tilings(head_dim, step)
        if not is_plain and (lean := self.lean(head_dim)):
            return lean
        if self.tiling not in (None, *tilings):
            raise ValueError(
                f"with head size {head_dim} and step {step}, tiling must be one of "
                f"{[tuple(x) for x in tilings]}, got {self.tiling}"
            )
        return Tiling(*(self.tiling or tilings[0]))

    def decoding_tile(self, head_dim: int) -> int:
        """Keys in one step of the decoding kernel."""
        return 64

    @property
    def moves(self) -> ModuleType:
        """The functions that move rows and indices."""
        return standins if self.interpret else ptx

    def kernel_of_trees(self, body: Callable[..., None], name: str, **kwargs: Any) -> Any:
        """`kernel`, whose operands may be tuples that hold None."""

        def launch(*operands: Any) -> Any:
            leaves, tree = jax.tree.flatten(operands)

            def unflattened(*refs: Ref) -> None:
                body(*jax.tree.unflatten(tree, refs[: len(leaves)]), *refs[len(leaves) :])

            return self.kernel(unflattened, name, **kwargs)(*leaves)

        return launch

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
