"""Register and shared-memory layouts that the kernels share."""

import math
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from anchor_jax.pallas_kernels.blocks import Ref

THREADS = 128  # In a warpgroup.
WGMMA_ROWS = 64  # Rows of one wgmma instruction.

SCALAR = plgpu.Layout.WG_SPLAT
MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)
PER_THREAD = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)

# Row numbers for a gather. Register j of thread t holds entry 16 * j + t // 8, so that the 8
# threads that share a row copy one whole 128-byte cache line with each instruction.
ROW_IDS = plgpu.Layout.TILED(
    plgpu.Tiling(((16,), (4,), (1,))),
    warp_dims=(-3,),
    lane_dims=(-2, plgpu.Replicated(8)),
    vector_dim=-1,
)


def line_of(width: int) -> int:
    """The columns of a 16-bit array that are swizzled together."""
    return math.gcd(width, 64)


def swizzle(width: int) -> tuple[Any, ...]:
    """What matmuls read without bank conflicts: tiles of 8 lines, their 16-byte chunks permuted."""
    line = line_of(width)
    return plgpu.TilingTransform((8, line)), plgpu.SwizzleTransform(2 * line)  # type: ignore[abstract]


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Ref:
    return plgpu.SMEM(shape, dtype, transforms=swizzle(shape[-1]))


def filled(shape: tuple[int, ...], value: float, dtype: DTypeLike) -> jax.Array:
    return plgpu.layout_cast(lax.full(shape, value, dtype), MATRIX)


def iota(length: int, layout: Any) -> jax.Array:
    return plgpu.broadcasted_iota("int32", (length,), 0, layout=layout)


def along_rows(per_row: jax.Array, columns: int) -> jax.Array:
    return lax.broadcast_in_dim(per_row, (per_row.shape[0], columns), (0,))


def along_columns(per_column: jax.Array, rows: int = WGMMA_ROWS) -> jax.Array:
    return lax.broadcast_in_dim(per_column, (rows, per_column.shape[0]), (1,))
