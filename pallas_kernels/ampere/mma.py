"""Matmuls by `ldmatrix` and `mma`, on the layouts that wgmma uses.

A warp's 16 rows lie in its registers in the same way for both instructions, so the softmax and the
masks are Hopper's. But `mma` reads only registers. So its operands are loaded from shared memory a
few registers at a time, just before their use: one `mma` multiplies [16, 16] by [16, 8].
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import Ref
from jax.experimental.mosaic.gpu import FragmentedArray, LaunchContext, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, scf, vector

from anchor_jax.pallas_kernels.blocks import STRIP
from anchor_jax.pallas_kernels.mosaic import compat
from anchor_jax.pallas_kernels.mosaic.addresses import (
    SwizzledPlace,
    element,
    elements,
    int32,
    like,
    my_warp,
    pairs_of,
    thread_bits,
)
from anchor_jax.pallas_kernels.mosaic.layouts import MATRIX, PER_ROW, swizzle
from anchor_jax.pallas_kernels.mosaic.ptx import for_the_warp

_TERMS = 16  # Of the sum, in one `mma`.


def multiply_add(total: jax.Array, a: jax.Array | Ref, b: Ref, *, transposed: bool) -> jax.Array:
    """`total + a @ b`, or `total + a @ b.T`.

    Args:
        total: float32 [rows, columns].
        a: [rows, depth], in registers or in shared memory.
        b: [depth, columns] in shared memory; or, if it is `transposed`, [columns, depth].
    """
    rows, columns = total.shape
    depth = a.shape[1]
    strips = rows // STRIP
    b_width = b.shape[1]
    kind = "bf16" if b.dtype == "bfloat16" else "f16"
    terms_per_load = min(32, depth)  # For which one `ldmatrix` brings 8 columns of `b`.
    is_in_registers = isinstance(a, jax.Array) and not isinstance(a, Ref)
    a_type = MATRIX if is_in_registers else plgpu.RefType(swizzle(depth))

    @plgpu.inline_mgpu(
        arg_types=(MATRIX, a_type, plgpu.RefType(swizzle(b_width))),
        return_type=plgpu.ShapeDtypeStruct(total.shape, total.dtype, MATRIX),
    )
    def multiply(
        _: LaunchContext, total: FragmentedArray, a: FragmentedArray | ir.Value, b: ir.Value
    ) -> FragmentedArray:
        sums = pairs_of(total)  # [strips, columns / 8, 2]

        # `ldmatrix` loads up to four matrices of [8, 8], and each lane points to one row of one.
        if is_in_registers:
            a_pairs = a.registers.reshape(strips, depth // _TERMS, 4)
        else:  # Lanes 0-15 point to the warp's 16 rows, and lanes 16-31 to their next 8 columns.
            row = utils.dyn_dot([thread_bits(0, 4), my_warp()], [int32(1), int32(16)])
            a_place = SwizzledPlace(a, depth, row, thread_bits(4, 1))
        if transposed:  # Every eight lanes point to the same 8 rows, each eight at the next terms.
            row = thread_bits(0, 3)
            b_place = SwizzledPlace(b, b_width, row, thread_bits(3, terms_per_load // 16))
        else:  # Each lane points to the row of one term.
            b_place = SwizzledPlace(b, b_width, thread_bits(0, 5), int32(0))

        def load_a(strip: int, term: int) -> Sequence[ir.Value]:
            """Four registers: the warp's 16 rows, for the 16 terms from `term` on."""
            if is_in_registers:
                return [llvm.bitcast(_word(), pair) for pair in a_pairs[strip, term // _TERMS]]
            return _ldmatrix(a_place.address(strip * STRIP, term), 4)

        def load_b(column: int, term: int) -> Sequence[ir.Value]:
            """Two registers for every 16 terms from `term` on, of 8 columns from `column` on."""
            if transposed:
                return _ldmatrix(b_place.address(column, term), terms_per_load // 8)
            return _ldmatrix(b_place.address(term, column), terms_per_load // 8, ".trans")

        for first in range(0, depth, terms_per_load):
            terms = range(first, first + terms_per_load, _TERMS)
            lefts = {(strip, k): load_a(strip, k) for strip in range(strips) for k in terms}
            for column in range(0, columns, 8):
                if column % 32 == 0:  # Or ptxas starts the loads so early that they spill.
                    utils.warp_barrier()
                rights = load_b(column, first)
                # Every strip uses the load, which is what keeps shared memory from being the limit.
                for (strip, term), left in lefts.items():
                    right = rights[(term - first) // 8 :][:2]
                    _mma(kind, sums[strip, column // 8], left, right)
        return compat.with_registers(total, sums.flat)

    return multiply(total, a, b)


def scale_rows(x: jax.Array, factors: jax.Array) -> jax.Array:
    """`x * factors[:, None]`. A warp skips it if all of its factors are 1, as most decays are."""
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, MATRIX)

    @plgpu.inline_mgpu(arg_types=(MATRIX, PER_ROW), return_type=result)
    def scale(_: LaunchContext, x: FragmentedArray, factors: FragmentedArray) -> FragmentedArray:
        mine = list(elements(factors))
        differ = (arith.cmpf(arith.CmpFPredicate.UNE, factor, like(factor, 1)) for factor in mine)
        every_lane = int32(-1)
        is_needed = nvvm.vote_sync(every_lane, functools.reduce(arith.ori, differ), "any")
        branch = scf.IfOp(is_needed, [pair.type for pair in x.registers.flat], has_else=True)
        with ir.InsertionPoint(branch.then_block):
            scaled = x * factors.broadcast_in_dim(x.shape, (0,), x.layout)
            scf.yield_(list(scaled.registers.flat))
        with ir.InsertionPoint(branch.else_block):
            scf.yield_(list(x.registers.flat))
        return compat.with_registers(x, branch.results)

    return scale(x, factors)


def _word() -> ir.Type:
    """The type of an operand's register, which holds two 16-bit numbers."""
    return ir.IntegerType.get_signless(32)


def _ldmatrix(address: tuple[ir.Value, int], count: int, modifier: str = "") -> Sequence[ir.Value]:
    """A register for each of `count` matrices of [8, 8]."""
    variable, constant = address
    name = f"ldmatrix.sync.aligned.m8n8.x{count}{modifier}.shared.b16"
    outs = ", ".join(f"${i}" for i in range(count))
    load = f"{name} {{{outs}}}, [${count}+{constant}];"
    return for_the_warp(load, [variable], [_word()] * count)


def _mma(kind: str, sums: np.ndarray, left: Sequence[ir.Value], right: Sequence[ir.Value]) -> None:
    """Adds a [16, 16] by [16, 8] product to the two pairs in `sums`, in place."""
    old = [element(pair, i) for pair in sums for i in range(2)]
    new = for_the_warp(
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
        [*left, *right, *old],
        [x.type for x in old],
    )
    for half in range(2):
        sums[half] = vector.from_elements(sums[half].type, new[2 * half : 2 * half + 2])
