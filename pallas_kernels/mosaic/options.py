"""How the kernels are built and launched, and what each architecture must say of itself."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import jax
from jax import Ref
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.pallas_kernels.mosaic import ptx, standins
from anchor_jax.pallas_kernels.mosaic.layouts import along_rows

THREAD_BLOCKS = 4 * 132  # Four for each SM of an H100, so that the last wave is a small part.
_DEEPEST_GRID = 65535  # CUDA's limit along y and z.

# The left side of a matmul, in registers or in shared memory; and the right side, in shared memory.
type Factors = tuple[jax.Array | Ref, Ref]


class Tiling(NamedTuple):
    """Of the attention kernel. It changes a result only by rounding."""

    rows: int  # Query rows that share one gather.
    key_tile: int  # Keys that one matmul takes.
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
    def products(self, *pairs: Factors) -> jax.Array:
        """The sum of `a @ b.T` over pairs of [rows, depth] and [columns, depth], in float32."""

    @abc.abstractmethod
    def multiply_add(self, total: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
        """`total + a @ b`: [rows, depth] in registers, by [depth, columns] in shared memory."""

    def scale_rows(self, x: jax.Array, factors: jax.Array) -> jax.Array:
        """`x * factors[:, None]`."""
        return x * along_rows(factors, x.shape[1])

    def tilings(self, head_dim: int, step: int, keys: float = math.inf) -> list[Tiling]:
        """Those that fit the step, the default first. Only one group's rows can share a gather."""
        fitting = [x for x in self.offers(head_dim) if step * BLOCK % x.rows == 0]
        preferred = self.for_few(head_dim, keys)
        return sorted(fitting, key=lambda x: x != preferred)

    def for_few(self, head_dim: int, keys: float) -> Tiling | None:
        """The tiling that goes first against so few keys, if it is another than for many."""
        return None

    def lean(self, head_dim: int) -> Tiling | None:
        """For calls with first entries or a soft cap, where those would make a tiling spill."""
        return None

    def tiling_for(self, head_dim: int, step: int, is_plain: bool = True) -> Tiling:
        """The one to run. A call `is_plain` if it has neither first entries nor a soft cap."""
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
        """Keys in one tile of the decoding kernel."""
        return 64

    @property
    def moves(self) -> ModuleType:
        """The functions that move rows and indices: `ptx.py`, or the interpreter's stand-ins."""
        return standins if self.interpret else ptx

    def run(
        self,
        body: Callable[..., None],
        name: str,
        *,
        inputs: object,
        outputs: object = None,
        scratch: object,
        grid: Mapping[str, int],
        warpgroups: int | None = None,
    ) -> Any:
        """Launches a kernel, in which every warpgroup runs `body(inputs, outputs, scratch)`.

        Each of the three is a pytree, which may hold None. The body gets it with refs for leaves.

        Args:
            name: What a profile calls the kernel.
            inputs: Arrays; and refs from `jax.new_ref`, to update in place. In global memory.
            outputs: `jax.ShapeDtypeStruct`s, in global memory. Nothing clears them.
            scratch: The types of each thread block's arrays and barriers in shared memory.
            grid: Each axis's name, for `lax.axis_index`, and its size. The last varies fastest.
            warpgroups: In a thread block, along an axis "warpgroup". None is one, with no axis.

        Returns:
            `outputs`, with arrays for leaves.
        """
        structure = jax.tree.structure((inputs, outputs, scratch))

        def flat_body(*refs: Ref) -> None:
            body(*jax.tree.unflatten(structure, refs))

        out_types, out_structure = jax.tree.flatten(outputs)
        scratch_types = jax.tree.leaves(scratch)
        kernel = self.kernel(flat_body, name, out_types, scratch_types, grid, warpgroups)
        return jax.tree.unflatten(out_structure, kernel(*jax.tree.leaves(inputs)))

    def kernel(
        self,
        body: Callable[..., None],
        name: str,
        out_types: Sequence[jax.ShapeDtypeStruct],
        scratch_types: Sequence[Any],
        grid: Mapping[str, int],
        warpgroups: int | None,
    ) -> Callable[..., Sequence[jax.Array]]:
        """`plgpu.kernel`, with our settings. The tests' executor takes over here."""
        sizes = tuple(grid.values())
        # The last axis is CUDA's x, the one before it is y, and all the others fold into z.
        deepest = max(math.prod(sizes[:-2]), *sizes[-2:-1], 1)
        if deepest > _DEEPEST_GRID:
            raise ValueError(
                f"{name} needs a grid {deepest:,} deep, over CUDA's {_DEEPEST_GRID:,}; "
                "split the batch"
            )
        return plgpu.kernel(
            body,
            out_type=tuple(out_types),
            scratch_types=tuple(scratch_types),
            grid=sizes,
            grid_names=tuple(grid),
            num_threads=warpgroups,
            thread_name=None if warpgroups is None else "warpgroup",
            kernel_name=name,
            compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if self.interpret else None,
        )
