"""Masks for a `MATRIX` of scores, in inline code. What is masked becomes minus infinity.

Each element compares a constant with one register. From iotas, every column would take a register,
and the kernels would spill.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import FragmentedArray, LaunchContext
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from anchor_jax.pallas_kernels.blocks import STRIP
from anchor_jax.pallas_kernels.mosaic import addresses, compat
from anchor_jax.pallas_kernels.mosaic.addresses import advance, element, elements, like, scalar
from anchor_jax.pallas_kernels.mosaic.layouts import MATRIX, PER_ROW, SCALAR


def causal(scores: jax.Array, diagonal: jax.Array, interpret: bool) -> jax.Array:
    """Row r keeps the columns up to `r + diagonal`."""
    if interpret:
        rows, columns = jnp.indices(scores.shape)
        return jnp.where(columns <= rows + diagonal, scores, -jnp.inf)
    result = plgpu.ShapeDtypeStruct(scores.shape, scores.dtype, MATRIX)

    @plgpu.inline_mgpu(arg_types=(MATRIX, SCALAR), return_type=result)
    def mask(
        _: LaunchContext, scores: FragmentedArray, diagonal: FragmentedArray
    ) -> FragmentedArray:
        # The same diagonal, counted from this thread's first row and first column.
        my_diagonal = advance(scalar(diagonal), addresses.my_warp(), 16)
        my_diagonal = advance(my_diagonal, addresses.my_row(), 1)
        my_diagonal = advance(my_diagonal, addresses.my_pair(), -2)

        def is_seen(strip: int, half: int, column: int) -> ir.Value:
            row = strip * STRIP + 8 * half
            ahead = like(my_diagonal, column - row)
            return arith.cmpi(arith.CmpIPredicate.sle, ahead, my_diagonal)

        return _keep(scores, is_seen)

    return mask(scores, diagonal)


def before(scores: jax.Array, firsts: jax.Array, interpret: bool) -> jax.Array:
    """Row r keeps the columns from `firsts[r]` on."""
    if interpret:
        return jnp.where(jnp.arange(scores.shape[1])[None] >= firsts[:, None], scores, -jnp.inf)
    result = plgpu.ShapeDtypeStruct(scores.shape, scores.dtype, MATRIX)

    @plgpu.inline_mgpu(arg_types=(MATRIX, PER_ROW), return_type=result)
    def mask(_: LaunchContext, scores: FragmentedArray, firsts: FragmentedArray) -> FragmentedArray:
        # For this thread's two rows of each strip, counted from its first column.
        my_firsts = [advance(first, addresses.my_pair(), -2) for first in elements(firsts)]

        def is_seen(strip: int, half: int, column: int) -> ir.Value:
            first = my_firsts[2 * strip + half]
            return arith.cmpi(arith.CmpIPredicate.sge, like(first, column), first)

        return _keep(scores, is_seen)

    return mask(scores, firsts)


def _keep(scores: FragmentedArray, is_seen: Callable[[int, int, int], ir.Value]) -> FragmentedArray:
    """`is_seen` gets a strip, its upper or lower row, and a column from this thread's first."""
    pairs = addresses.pairs_of(scores)
    for (strip, eighth, half), pair in np.ndenumerate(pairs):
        kept = []
        for i in range(2):
            score = element(pair, i)
            is_kept = is_seen(strip, half, 8 * eighth + i)
            kept.append(arith.select(is_kept, score, like(score, -np.inf)))
        pairs[strip, eighth, half] = vector.from_elements(pair.type, kept)
    return compat.with_registers(scores, pairs.flat)
