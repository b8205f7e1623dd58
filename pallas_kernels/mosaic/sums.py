"""Sums and maxima across a warpgroup's threads, in inline code; in the interpreter, plain ones.

The lanes of a warp trade registers by *shuffles*. Warps can only meet in shared memory, in a
`scratch` array. A function that takes one ends in a barrier, after which the next may use it.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref
from jax.experimental.mosaic.gpu import FragmentedArray, LaunchContext, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from anchor_jax.pallas_kernels.mosaic import compat, ptx
from anchor_jax.pallas_kernels.mosaic.addresses import (
    advance,
    element,
    elements,
    is_equal,
    like,
    my_pair,
    my_row,
    my_warp,
    pairs_of,
    shared_address,
    thread_bits,
)
from anchor_jax.pallas_kernels.mosaic.layouts import MATRIX, PER_COLUMN, PER_ROW, PER_THREAD, WARPS

# In a `MATRIX`, the bits in which lanes differ that hold the same row, or the same columns.
_SAME_ROW = (1, 2)
_SAME_COLUMNS = (4, 8, 16)

type _Combine = Callable[[ir.Value, ir.Value], ir.Value]


def of_columns(x: jax.Array, scratch: Ref, interpret: bool) -> jax.Array:
    """float32 [rows, columns] to [columns]. `scratch` is float32 [WARPS, columns]."""
    if interpret:
        return x.sum(axis=0)
    columns = x.shape[1]

    @plgpu.inline_mgpu(arg_types=(MATRIX, plgpu.RefType()))
    def store_each_warps(_: LaunchContext, x: FragmentedArray, scratch: ir.Value) -> None:
        address = advance(shared_address(scratch), my_warp(), 4 * columns)
        address = advance(address, my_pair(), 8)
        has_first_row = is_equal(my_row(), 0)  # Eight lanes end with each sum, and one stores it.
        pairs = pairs_of(x)
        for eighth in range(columns // 8):
            pair = functools.reduce(arith.addf, pairs[:, eighth].flat)  # Over this thread's rows.
            totals = [_over_lanes(element(pair, i), _SAME_COLUMNS, arith.addf) for i in range(2)]
            store = f"st.shared.v2.f32 [$0+{32 * eighth}], {{$1, $2}};"
            utils.inline_ptx(store, address, *totals, predicate=has_first_row)

    store_each_warps(x, scratch)
    ptx.sync_warpgroup()
    each_warps = (compat.load_uncoalesced(scratch.at[warp], PER_COLUMN) for warp in range(WARPS))
    totals = functools.reduce(jnp.add, each_warps)
    ptx.sync_warpgroup()
    return totals


def running(counts: jax.Array, scratch: Ref, interpret: bool) -> tuple[jax.Array, jax.Array]:
    """For each thread, the sum of the `counts` [128] before its own; and the sum of all.

    `scratch` is int32 [WARPS].
    """
    if interpret:
        return jnp.cumsum(counts) - counts, jnp.full_like(counts, counts.sum())
    result = plgpu.ShapeDtypeStruct(counts.shape, counts.dtype, PER_THREAD)

    @plgpu.inline_mgpu(arg_types=(PER_THREAD, plgpu.RefType()), return_type=(result, result))
    def scan(
        _: LaunchContext, counts: FragmentedArray, scratch: ir.Value
    ) -> tuple[FragmentedArray, FragmentedArray]:
        # Within the warp. Lanes that differ in a bit join their halves, and the upper half's lanes
        # count the lower half as before them.
        total = element(counts.registers.item())
        before = like(total, 0)
        for bit in range(5):
            other_half = utils.shfl_bfly(total, 1 << bit)
            before = arith.addi(before, arith.muli(other_half, thread_bits(bit, 1)))
            total = arith.addi(total, other_half)

        # Every thread gets all four warps' totals.
        warp = my_warp()
        start = shared_address(scratch)
        is_first_lane = is_equal(thread_bits(0, 5), 0)
        store = "st.shared.b32 [$0], $1;"
        utils.inline_ptx(store, advance(start, warp, 4), total, predicate=is_first_lane)
        utils.warpgroup_barrier()
        totals = utils.inline_ptx(
            "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];",
            start,
            result_types=[total.type] * WARPS,
            has_side_effects=True,
        )
        utils.warpgroup_barrier()

        for other_warp, theirs in enumerate(totals[:-1]):
            is_earlier = arith.cmpi(arith.CmpIPredicate.ugt, warp, like(warp, other_warp))
            before = arith.addi(before, arith.select(is_earlier, theirs, like(theirs, 0)))
        return _as(counts, [before]), _as(counts, [functools.reduce(arith.addi, totals)])

    return scan(counts, scratch)


def max_of_neighbours(x: jax.Array, count: int, interpret: bool) -> jax.Array:
    """In [rows, columns], each run of 2, 4 or 8 columns becomes its maximum. A NaN survives."""
    if interpret:
        return jnp.repeat(x.reshape(len(x), -1, count).max(axis=2), count, axis=1)
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, MATRIX)

    @plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)
    def maxima(_: LaunchContext, x: FragmentedArray) -> FragmentedArray:
        # A thread holds two neighbouring columns, and four neighbouring lanes hold eight.
        pairs = []
        for pair in x.registers.flat:
            top = arith.maximumf(element(pair, 0), element(pair, 1))
            top = _over_lanes(top, _SAME_ROW[: count // 4], arith.maximumf)
            pairs.append(vector.broadcast(pair.type, top))
        return compat.with_registers(x, pairs)

    return maxima(x)


def plus_own_columns(partials: jax.Array, x: jax.Array, interpret: bool) -> jax.Array:
    """Adds to each thread's *partial* sums [rows] the columns of `x` that it holds.

    A row lies in four threads. Their partial sums differ, and `joined` adds them up: so a loop
    needs no shuffle, whose latency nothing would hide.
    """
    if interpret:
        return partials + x.sum(axis=1)
    result = plgpu.ShapeDtypeStruct(partials.shape, partials.dtype, PER_ROW)

    @plgpu.inline_mgpu(arg_types=(PER_ROW, MATRIX), return_type=result)
    def add(_: LaunchContext, partials: FragmentedArray, x: FragmentedArray) -> FragmentedArray:
        return partials + own_columns(x, partials)

    return add(partials, x)


def joined(partials: jax.Array, interpret: bool) -> jax.Array:
    """The rows' sums, from what `plus_own_columns` has added up."""
    if interpret:
        return partials
    result = plgpu.ShapeDtypeStruct(partials.shape, partials.dtype, PER_ROW)

    @plgpu.inline_mgpu(arg_types=(PER_ROW,), return_type=result)
    def join(_: LaunchContext, partials: FragmentedArray) -> FragmentedArray:
        return over_rows(partials, arith.addf)

    return join(partials)


def own_columns(x: FragmentedArray, per_row: FragmentedArray) -> FragmentedArray:
    """In inline code: each thread's sum of its own columns of `x`, in an array like `per_row`."""
    pairs = pairs_of(x)
    partials = []
    for strip, half in np.ndindex(len(pairs), 2):
        pair = functools.reduce(arith.addf, pairs[strip, :, half])
        partials.append(arith.addf(element(pair, 0), element(pair, 1)))
    return _as(per_row, partials)


def over_rows(partials: FragmentedArray, combine: _Combine) -> FragmentedArray:
    """In inline code: combines the partial results of the four threads of each row."""
    return _as(partials, [_over_lanes(x, _SAME_ROW, combine) for x in elements(partials)])


def _over_lanes(value: ir.Value, bits: Sequence[int], combine: _Combine) -> ir.Value:
    """Combines the values of the lanes whose numbers differ in `bits`. Each gets the result."""
    for bit in bits:
        value = combine(value, utils.shfl_bfly(value, bit))
    return value


def _as(array: FragmentedArray, scalars: Sequence[ir.Value]) -> FragmentedArray:
    """An array like one whose registers hold one element each."""
    register_type = array.registers.flat[0].type
    return compat.with_registers(array, [vector.broadcast(register_type, x) for x in scalars])
