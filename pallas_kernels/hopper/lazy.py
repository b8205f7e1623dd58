"""An update of the online softmax that seldom looks for the rows' maxima.

Finding them, and decaying the results to them, is a third of an update's instructions. But any
reference near the maximum serves as well. So a warp first weighs a tile by the tops that its rows
have. Only if a sum comes out large does it weigh the tile again, with a new top for just those
rows. Any other row gets the same bits either way, so no row depends on another.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import FragmentedArray, LaunchContext, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math, nvvm, scf

from anchor_jax.pallas_kernels.mosaic import compat, sums
from anchor_jax.pallas_kernels.mosaic.addresses import elements, int32, like
from anchor_jax.pallas_kernels.mosaic.layouts import MATRIX, PER_ROW
from anchor_jax.pallas_kernels.mosaic.softmax import Running

_LARGE = 1024.0  # Of one thread's sum of weights. Any below it are safe in float16.


class Update(NamedTuple):
    weights: jax.Array  # [64, key_tile], in 16 bits.
    running: Running  # Its result has decayed, and lacks only `weights @ V`.


def update(
    scores: jax.Array, running: Running, factor: float, dtype: DTypeLike, interpret: bool
) -> Update:
    """Takes in `scores * factor`, [64, key_tile]. The total is each thread's partial sum."""
    if interpret:
        return _interpreted(scores, running, factor, dtype)

    @plgpu.inline_mgpu(
        arg_types=(MATRIX, MATRIX, PER_ROW, PER_ROW),
        return_type=(
            plgpu.ShapeDtypeStruct(scores.shape, jnp.dtype(dtype), MATRIX),
            plgpu.ShapeDtypeStruct(running.result.shape, running.result.dtype, MATRIX),
            plgpu.ShapeDtypeStruct(running.top.shape, running.top.dtype, PER_ROW),
            plgpu.ShapeDtypeStruct(running.total.shape, running.total.dtype, PER_ROW),
        ),
    )
    def inline(_: LaunchContext, *arrays: FragmentedArray) -> tuple[FragmentedArray, ...]:
        scores, result, top, total = arrays

        def weigh(top: FragmentedArray) -> tuple[FragmentedArray, FragmentedArray]:
            """The narrow weights, and this thread's sum of them in each of its rows."""
            weights = _exponents(scores, top, factor).exp2(approx=True)
            return weights.astype(utils.dtype_to_ir_type(dtype)), sums.own_columns(weights, top)

        weights, added = weigh(top)
        first_try = (weights, added, result, top, total)

        types = [register.type for register in _registers_of(first_try)]
        branch = scf.IfOp(_is_any_large(added), types, has_else=True)
        with ir.InsertionPoint(branch.then_block):
            highest = scores.reduce("max", 1) * factor
            is_large = sums.over_rows(added, arith.maximumf) > _LARGE  # [64]
            new_top = is_large.select(highest, top)
            decay = (top - new_top).exp2(approx=True)
            decayed = result * decay.broadcast_in_dim(result.shape, (0,), result.layout)
            second_try = (*weigh(new_top), decayed, new_top, total * decay)
            scf.yield_(_registers_of(second_try))
        with ir.InsertionPoint(branch.else_block):
            scf.yield_(_registers_of(first_try))

        weights, added, result, top, total = _arrays_like(first_try, branch.results)
        return weights, result, top, total + added

    weights, result, top, total = inline(scores, *running)
    return Update(weights, Running(result, top, total))


def _interpreted(scores: jax.Array, running: Running, factor: float, dtype: DTypeLike) -> Update:
    """The same idea, with no threads: a row's top moves only if a weight would be large."""
    highest = scores.max(axis=1) * factor
    top = jnp.where(jnp.exp2(highest - running.top) > _LARGE, highest, running.top)
    weights = jnp.exp2(scores * factor - top[:, None])
    decay = jnp.exp2(running.top - top)
    total = running.total * decay + weights.sum(axis=1)
    return Update(weights.astype(dtype), Running(running.result * decay[:, None], top, total))


def _exponents(scores: FragmentedArray, top: FragmentedArray, factor: float) -> FragmentedArray:
    """`scores * factor - top`, fused by hand: both tries must round alike."""
    minus_top = (-top).broadcast_in_dim(scores.shape, (0,), scores.layout)
    pairs = zip(scores.registers.flat, minus_top.registers.flat, strict=True)
    fused = [math.fma(score, like(score, factor), addend) for score, addend in pairs]
    return compat.with_registers(scores, fused)


def _is_any_large(added: FragmentedArray) -> ir.Value:
    """In the whole warp, so that all of its lanes take the same branch."""
    large = (arith.cmpf(arith.CmpFPredicate.OGT, x, like(x, _LARGE)) for x in elements(added))
    every_lane = int32(-1)
    return nvvm.vote_sync(every_lane, functools.reduce(arith.ori, large), "any")


def _registers_of(arrays: Sequence[FragmentedArray]) -> list[ir.Value]:
    """An MLIR branch yields registers, and not arrays."""
    return [register for x in arrays for register in x.registers.flat]


def _arrays_like(
    arrays: Sequence[FragmentedArray], registers: Sequence[ir.Value]
) -> list[FragmentedArray]:
    """The inverse of `_registers_of`."""
    left = iter(registers)
    return [compat.with_registers(x, itertools.islice(left, x.registers.size)) for x in arrays]
