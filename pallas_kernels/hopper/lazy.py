"""A step of the online softmax that seldom looks for the rows' maxima.

Finding them, and decaying the results to them, is a third of a step's instructions. But any
reference near the maximum serves as well. So a warp first weighs a tile by the tops that its rows
have. Only if a sum comes out large does it do the step again, with a new top for just those rows.
Any other row gets the same bits either way, so no row depends on another.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math, nvvm, scf, vector

from anchor_jax.pallas_kernels.mosaic import compat, sums
from anchor_jax.pallas_kernels.mosaic.addresses import like
from anchor_jax.pallas_kernels.mosaic.layouts import MATRIX, PER_ROW

_LARGE = 1024.0  # Of one thread's sum of weights. Any below it are safe in float16.


class Strip(NamedTuple):
    """The running softmax of 64 rows."""

    result: Any  # [64, D], relative to `top`.
    top: Any  # [64], in bits.
    total: Any  # [64]. In the loop, each thread's share of it: see `sums.plus_own_columns`.


def update(
    scores: jax.Array, strip: Strip, factor: float, dtype: DTypeLike, interpret: bool
) -> tuple[jax.Array, Strip]:
    """The weights in `dtype` of `scores * factor`, and the strip that awaits their values."""
    if interpret:
        highest = scores.max(axis=1) * factor
        top = jnp.where(jnp.exp2(highest - strip.top) > _LARGE, highest, strip.top)
        weights, decay = jnp.exp2(scores * factor - top[:, None]), jnp.exp2(strip.top - top)
        total = strip.total * decay + weights.sum(axis=1)
        return weights.astype(dtype), Strip(strip.result * decay[:, None], top, total)

    def type_of(x: jax.Array, layout: Any) -> Any:
        return plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout)

    layouts = (MATRIX, PER_ROW, PER_ROW)  # Of a strip.
    results = (
        plgpu.ShapeDtypeStruct(scores.shape, jnp.dtype(dtype), MATRIX),
        *map(type_of, strip, layouts),
    )

    @plgpu.inline_mgpu(arg_types=(MATRIX, *layouts), return_type=results)
    def step(_: Any, scores: Any, result: Any, top: Any, total: Any) -> tuple[Any, ...]:
        def weighed(top: Any) -> tuple[Any, Any]:
            weights = _exponents(scores, top, factor).exp2(approx=True)
            return weights.astype(utils.dtype_to_ir_type(dtype)), sums.own_columns(weights, top)

        weights, added = weighed(top)
        hopeful = (weights, added, result, top, total)
        branch = scf.IfOp(_is_any_large(added), [x.type for x in _flat(hopeful)], has_else=True)
        with ir.InsertionPoint(branch.then_block):
            highest = scores.reduce("max", 1) * factor
            new_top = (sums.over_rows(added, arith.maximumf) > _LARGE).select(highest, top)
            decay = (top - new_top).exp2(approx=True)
            decayed = result * decay.broadcast_in_dim(result.shape, (0,), result.layout)
            scf.yield_(_flat((*weighed(new_top), decayed, new_top, total * decay)))
        with ir.InsertionPoint(branch.else_block):
            scf.yield_(_flat(hopeful))

        registers = iter(branch.results)
        weights, added, result, top, total = (
            compat.with_registers(x, np.array([next(registers) for _ in x.registers.flat], object))
            for x in hopeful
        )
        return weights, result, top, total + added

    weights, *new = step(scores, *strip)
    return weights, Strip(*new)


def _exponents(scores: Any, top: Any, factor: float) -> Any:
    """`scores * factor - top`, fused by hand: both ways through the step must round alike."""
    lowered = (-top).broadcast_in_dim(scores.shape, (0,), scores.layout)
    pairs = zip(scores.registers.flat, lowered.registers.flat, strict=True)
    fused = [math.fma(score, like(score, factor), less) for score, less in pairs]
    return compat.with_registers(scores, np.array(fused, object))


def _is_any_large(added: Any) -> Any:
    """In the whole warp."""
    each = (vector.extract(x, [], [0]) for x in added.registers.flat)
    large = (arith.cmpf(arith.CmpFPredicate.OGT, x, like(x, _LARGE)) for x in each)
    every_lane = utils.c(-1, ir.IntegerType.get_signless(32))
    return nvvm.vote_sync(every_lane, functools.reduce(arith.ori, large), "any")


def _flat(arrays: tuple[Any, ...]) -> list[Any]:
    return [register for x in arrays for register in x.registers.flat]
