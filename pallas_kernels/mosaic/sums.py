"""Sums across a warpgroup's threads, in inline code. In the interpreter they are plain sums.

Warps meet in a `scratch` array of shared memory. Each function ends in a barrier, after which the
next may use it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith, vector

from anchor_jax.pallas_kernels.blocks import Ref
from anchor_jax.pallas_kernels.mosaic import compat, ptx
from anchor_jax.pallas_kernels.mosaic.addresses import advance, like, start_of, thread_bits
from anchor_jax.pallas_kernels.mosaic.layouts import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    PER_THREAD,
    WGMMA_ROWS,
)

WARPS = 4


def of_columns(x: jax.Array, scratch: Ref, interpret: bool) -> jax.Array:
    """float32 [rows, columns] to [columns]. `scratch` is float32 [WARPS, columns]."""
    if interpret:
        return x.sum(axis=0)
    strips, columns = len(x) // WGMMA_ROWS, x.shape[1]

    @plgpu.inline_mgpu(arg_types=(MATRIX, plgpu.RefType()))
    def store_each_warps(_: Any, x: Any, scratch: Any) -> None:
        # Thread (warp, r, c), in 2, 3 and 2 bits, has the columns 2c and 2c + 1 of every eight.
        at = advance(start_of(scratch, 32), thread_bits(5, 2), 4 * columns)
        at = advance(at, thread_bits(0, 2), 8)
        has_first_row = _is(thread_bits(2, 3), 0)
        registers = x.registers.reshape(strips, -1, 2)
        for eighth in range(columns // 8):
            pair = functools.reduce(arith.addf, registers[:, eighth].flat)
            totals = [_over_lanes(vector.extract(pair, [], [i]), (4, 8, 16)) for i in range(2)]
            store = f"st.shared.v2.f32 [$0+{32 * eighth}], {{$1, $2}};"
            utils.inline_ptx(store, at, *totals, predicate=has_first_row)

    store_each_warps(x, scratch)
    ptx.sync_warpgroup()
    each = (plgpu.load(scratch.at[i], layout=PER_COLUMN, optimized=False) for i in range(WARPS))
    totals = functools.reduce(jnp.add, each)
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
    def scan(_: Any, counts: Any, scratch: Any) -> tuple[Any, Any]:
        total = vector.extract(counts.registers.item(), [], [0])
        before = like(total, 0)
        for bit in range(5):  # Lanes that differ in this bit join their halves.
            other = utils.shfl_bfly(total, 1 << bit)
            before = arith.addi(before, arith.muli(other, thread_bits(bit, 1)))
            total = arith.addi(total, other)

        warp, start = thread_bits(5, 2), start_of(scratch, 32)
        is_first_lane = _is(thread_bits(0, 5), 0)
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

        for other, theirs in enumerate(totals[:-1]):
            is_earlier = arith.cmpi(arith.CmpIPredicate.ugt, warp, like(warp, other))
            before = arith.addi(before, arith.select(is_earlier, theirs, like(theirs, 0)))
        return _as(counts, [before]), _as(counts, [functools.reduce(arith.addi, totals)])

    return scan(counts, scratch)


def plus_own_columns(shares: jax.Array, x: jax.Array, interpret: bool) -> jax.Array:
    """Adds to each thread's share [rows] of a row's sum the columns of `x` that it holds.

    A row lies in four threads. Their shares differ, and `joined` adds them up: so a loop needs no
    shuffle, whose latency nothing would hide.
    """
    if interpret:
        return shares + x.sum(axis=1)
    result = plgpu.ShapeDtypeStruct(shares.shape, shares.dtype, PER_ROW)

    add = plgpu.inline_mgpu(arg_types=(PER_ROW, MATRIX), return_type=result)
    return add(lambda _, shares, x: shares + own_columns(x, shares))(shares, x)


def own_columns(x: Any, per_row: Any) -> Any:
    """In inline code: each thread's sum of its own columns of `x`, in an array like `per_row`."""
    registers = x.registers.reshape(x.shape[0] // WGMMA_ROWS, -1, 2)
    totals = []
    for strip, half in np.ndindex(len(registers), 2):
        pair = functools.reduce(arith.addf, registers[strip, :, half])
        totals.append(arith.addf(*(vector.extract(pair, [], [i]) for i in range(2))))
    return _as(per_row, totals)


def joined(shares: jax.Array, interpret: bool) -> jax.Array:
    """The rows' sums, from what `plus_own_columns` has added up."""
    if interpret:
        return shares
    result = plgpu.ShapeDtypeStruct(shares.shape, shares.dtype, PER_ROW)

    join = plgpu.inline_mgpu(arg_types=(PER_ROW,), return_type=result)
    return join(lambda _, shares: over_rows(shares, arith.addf))(shares)


def over_rows(shares: Any, combine: Any) -> Any:
    """In inline code: combines the shares of the four threads of each row."""
    each = (vector.extract(share, [], [0]) for share in shares.registers.flat)
    return _as(shares, [_over_lanes(share, (1, 2), combine) for share in each])


def _over_lanes(value: Any, distances: tuple[int, ...], combine: Any = arith.addf) -> Any:
    for distance in distances:
        value = combine(value, utils.shfl_bfly(value, distance))
    return value


def _is(value: Any, constant: int) -> Any:
    return arith.cmpi(arith.CmpIPredicate.eq, value, like(value, constant))


def _as(array: Any, scalars: list[Any]) -> Any:
    """An array like one whose registers hold a scalar each."""
    kind = array.registers.flat[0].type
    return compat.with_registers(array, np.array([vector.broadcast(kind, x) for x in scalars]))
