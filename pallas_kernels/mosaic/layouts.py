"""Where an array's elements lie: in which thread's registers, or where in shared memory."""

import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from anchor_jax.pallas_kernels.blocks import STRIP

if TYPE_CHECKING:  # Pallas has no public name for the base of its layouts.
    from jax._src.pallas.mosaic_gpu.core import SomeLayout

type Layout = SomeLayout

WARPS = 4  # In a warpgroup.
THREADS = 32 * WARPS

SCALAR = plgpu.Layout.WG_SPLAT  # Every thread has a copy.
PER_THREAD = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)  # [128]: thread t has element t.

# [strips * 64, columns], as the tensor cores leave it. Lane `4 * r + c` of warp w has two rows of
# each strip, `16 * w + r` and the one 8 below. Of every 8 columns, it has `2 * c` and `2 * c + 1`.
MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)  # [rows]: each thread has the elements for its rows of a `MATRIX`.
PER_COLUMN = MATRIX.reduce(0)  # [columns], likewise.

# The ids of a gather. Register j of thread t holds element 16 * j + t // 8, so that the 8 threads
# that share a row copy one whole 128-byte cache line with each instruction.
ROW_IDS = plgpu.Layout.TILED(
    plgpu.Tiling(((16,), (4,), (1,))),
    warp_dims=(-3,),
    lane_dims=(-2, plgpu.Replicated(8)),
    vector_dim=-1,
)


def line_of(width: int) -> int:
    """The columns of a 16-bit array that are swizzled together: at most 128 bytes."""
    return math.gcd(width, 64)


def swizzle(width: int) -> tuple[plgpu.TilingTransform, plgpu.SwizzleTransform]:
    """What matmuls read without bank conflicts: tiles of 8 lines, their 16-byte pieces permuted."""
    line = line_of(width)
    return plgpu.TilingTransform((8, line)), plgpu.SwizzleTransform(2 * line)  # type: ignore[abstract]


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> pl.MemoryRef:
    """The type of an operand of a matmul in shared memory."""
    return plgpu.SMEM(shape, dtype, transforms=swizzle(shape[-1]))


def zeros(shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> jax.Array:
    """A `MATRIX`."""
    return plgpu.layout_cast(lax.full(shape, 0, dtype), MATRIX)


def iota(length: int, layout: Layout) -> jax.Array:
    return plgpu.broadcasted_iota("int32", (length,), 0, layout=layout)


def matrix_iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    """A `MATRIX` of each element's index along `axis`."""
    return plgpu.broadcasted_iota("int32", shape, axis, layout=MATRIX)


def along_rows(per_row: jax.Array, columns: int) -> jax.Array:
    """[rows] to [rows, columns]."""
    return lax.broadcast_in_dim(per_row, (per_row.shape[0], columns), (0,))


def along_columns(per_column: jax.Array, rows: int = STRIP) -> jax.Array:
    """[columns] to [rows, columns]."""
    return lax.broadcast_in_dim(per_column, (rows, per_column.shape[0]), (1,))
