"""Matrices stored as 4- or 8-bit integers, with a scale for each short run of a row."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

BITS = (4, 8)
_RUN = 32  # Entries that share a scale.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix [rows, columns], or a stack of them, as symmetric integers times scales.

        weight = Quantized.of(matrix, bits=4)
        y = x @ weight.widen().T

    It is a pytree. Scan over a stack, so that one matrix is widened at a time.
    """

    # int8 [..., rows, runs, width]. At 4 bits, uint8 and half as wide: a byte holds entry i of
    # its run in the low half and entry i + width / 2 in the high half, each plus 8.
    _codes: Any
    _scales: Any  # bfloat16 [..., rows, runs]
    # A `jax.tree_util.Partial` that computes a float32 term to add, from the matrix's shape.
    _offset: Callable[[tuple[int, ...]], jax.Array] | None = None

    @classmethod
    def of(cls, array: ArrayLike, bits: int) -> "Quantized":
        """Rounds to the nearest of `2**bits - 1` levels. On the host, so all devices agree.

        Args:
            array: Finite numbers [..., rows, columns]. At 4 bits, the columns are even in number.
            bits: 4 or 8.
        """
        values = np.asarray(array, np.float32)
        like = cls._abstract(values.shape, bits)
        if not np.isfinite(values).all():
            raise ValueError("an array with NaN or infinity cannot be quantized")
        values = values.reshape(*like._scales.shape, -1)  # [..., rows, runs, width]
        peaks = np.abs(values).max(-1)  # [..., rows, runs]
        # A run of zeros still needs a grid to be tuned on.
        typical = np.maximum(peaks.mean(), 1e-30) if peaks.any() else 1
        peaks = np.where(peaks > 1e-30, peaks, typical)
        scales = (peaks / top_level(bits)).astype(jnp.bfloat16)
        levels = np.rint(values / scales.astype(np.float32)[..., None])
        return cls(_packed(levels, bits), scales)

    @classmethod
    def _abstract(cls, shape: tuple[int, ...], bits: int) -> "Quantized":
        check_bits(bits)
        if len(shape) < 2 or 0 in shape or (bits == 4 and shape[-1] % 2):
            even = ", with an even number of columns" * (bits == 4)
            raise ValueError(f"{bits} bits need a matrix or a stack of them{even}; got {shape}")
        width = math.gcd(shape[-1], _RUN)
        runs = (*shape[:-1], shape[-1] // width)
        return cls(
            jax.ShapeDtypeStruct((*runs, width * bits // 8), np.int8 if bits == 8 else np.uint8),
            jax.ShapeDtypeStruct(runs, jnp.bfloat16),
        )

    @property
    def bits(self) -> int:
        """4 or 8."""
        if self._codes.dtype not in (np.int8, np.uint8):
            raise TypeError(
                f"a quantized matrix's integers were cast to {self._codes.dtype}; cast only "
                "nnx.state(model, nnx.Param)"
            )
        return 8 if self._codes.dtype == np.int8 else 4

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values: [..., rows, columns]."""
        *rows, runs, width = self._codes.shape
        return (*rows, runs * width * 8 // self.bits)

    def widen(self) -> jax.Array:
        """The values, in float32."""
        first, *rest = terms(self)
        return sum(rest, first)


def terms(matrix: Quantized) -> list[jax.Array]:
    """The grid's values and any offset. In 16 bits, their sum would round the offset away."""
    on_grid = _levels(matrix) * jnp.asarray(matrix._scales, jnp.float32)[..., None]
    offsets = [] if matrix._offset is None else [matrix._offset(matrix.shape)]
    return [on_grid.reshape(matrix.shape), *offsets]


def has_offset(weight: object) -> bool:
    return isinstance(weight, Quantized) and weight._offset is not None


def with_offset(matrix: Quantized, offset: jax.tree_util.Partial) -> Quantized:
    return dataclasses.replace(matrix, _offset=offset)


def moved(
    matrix: Quantized, change: jax.Array, rounded: Callable[[jax.Array], jax.Array]
) -> Quantized:
    """`matrix + change` on the same grid. `rounded` makes whole numbers of the steps."""
    levels = _levels(matrix)
    steps = change.reshape(levels.shape) / matrix._scales[..., None].astype(jnp.float32)
    return Quantized(_packed(levels + rounded(steps), matrix.bits), matrix._scales)


def _levels(matrix: Quantized) -> jax.Array:
    """The integers, in float32 [..., rows, runs, width]."""
    codes = jnp.asarray(matrix._codes)
    if matrix.bits == 8:
        return codes.astype(jnp.float32)
    halves = (codes[..., None, :] >> np.array([[0], [4]], np.uint8)) & 15  # [..., 2, width / 2]
    return jax.lax.collapse(halves, -2).astype(jnp.float32) - 8


def top_level(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def check_bits(bits: object) -> None:
    if not isinstance(bits, int | np.integer) or bits not in BITS:
        raise ValueError(f"bits must be 4 or 8, got {bits!r}")


def _packed(levels: jax.Array | np.ndarray, bits: int) -> jax.Array | np.ndarray:
    """The codes of whole numbers. Those past the grid's ends stop there."""
    levels = levels.clip(-top_level(bits), top_level(bits))
    if bits == 8:
        return levels.astype(np.int8)
    shifted = (levels + 8).astype(np.uint8)
    half = levels.shape[-1] // 2
    return shifted[..., :half] | (shifted[..., half:] << 4)
