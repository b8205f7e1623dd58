"""Inline PTX that moves rows and indices, which Pallas cannot address.

TMA has no gather before Blackwell, and needs swizzled slices in multiples of 8 rows. So a warpgroup
moves rows itself, 16 bytes a thread. `standins.py` has the same functions for the interpreter.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from anchor_jax.pallas_kernels.blocks import Ref
from anchor_jax.pallas_kernels.mosaic import compat
from anchor_jax.pallas_kernels.mosaic.addresses import (
    Tile,
    advance,
    like,
    start_of,
    thread_bits,
)
from anchor_jax.pallas_kernels.mosaic.layouts import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    PER_THREAD,
    ROW_IDS,
    SCALAR,
    WGMMA_ROWS,
    iota,
    line_of,
    swizzle,
)

# An instruction that all the lanes of a warp must reach together, where it stands.
for_the_warp: Any = functools.partial(utils.inline_ptx, has_side_effects=True, convergent=True)


def gather_rows(src: Ref, batch: jax.Array, head: jax.Array, ids: jax.Array, tile: Ref) -> None:
    """Starts `tile[r] = src[batch, ids[r], head]`. Every id must be in bounds."""

    @plgpu.inline_mgpu(arg_types=(compat.READ_ONLY, SCALAR, SCALAR, ROW_IDS, _type_of(tile)))
    def gather(_: Any, *args: Any) -> None:
        for _, (shared, offset), glob, is_mine in _chunks(*args):
            ptx = f"cp.async.cg.shared.global [$0+{offset}], [$1], 16;"
            utils.inline_ptx(ptx, shared, glob, predicate=is_mine)

    gather(src, batch, head, ids, tile)


def commit_gathers() -> None:
    """Ends a batch of gathers, for `wait_gathers` to count."""
    _emit("cp.async.commit_group;")


def wait_gathers(*, but: int | None = None, fence: bool = False) -> None:
    """Waits for this warpgroup's gathers, `but` for that many batches, and for all its warps.

    With `fence`, wgmma may read what they wrote.
    """
    _emit("cp.async.wait_all;" if but is None else f"cp.async.wait_group {but};")
    plgpu.commit_smem() if fence else sync_warpgroup()


def sync_warpgroup() -> None:
    plgpu.inline_mgpu()(lambda _: utils.warpgroup_barrier())()


def sync_block() -> None:
    """Every warpgroup of the thread block must call it."""
    _emit("bar.sync 0;")


def scatter_rows(tile: Ref, dst: Ref, batch: jax.Array, head: jax.Array, first: jax.Array) -> None:
    """`dst[batch, first + r, head] = tile[r]`, for the rows that fall inside `dst`."""
    length = dst.shape[1]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR, ROW_IDS, _type_of(tile)))
    def scatter(_: Any, *args: Any) -> None:
        utils.warpgroup_barrier()  # Other warps wrote the rows that this one reads.
        for row, (shared, offset), glob, is_mine in _chunks(*args):
            data = utils.inline_ptx(
                f"ld.shared.v4.b32 {{$0, $1, $2, $3}}, [$4+{offset}];",
                shared,
                result_types=[row.type] * 4,
                has_side_effects=True,
            )
            # Unsigned, so a negative row is outside too.
            inside = arith.cmpi(arith.CmpIPredicate.ult, row, like(row, length))
            utils.inline_ptx(
                "st.global.v4.b32 [$0], {$1, $2, $3, $4};",
                glob,
                *data,
                predicate=inside if is_mine is None else arith.andi(inside, is_mine),
            )

    scatter(dst, batch, head, first + iota(tile.shape[0], ROW_IDS), tile)


def copy_run(src: Ref, row: jax.Array, first: jax.Array, dst: Ref) -> None:
    """Starts `dst[:] = src[row, first : first + len(dst)]`, in 32 bits. It lands as gathers do."""
    row_bytes, threads = 4 * src.shape[1], dst.shape[0] // 4

    @plgpu.inline_mgpu(arg_types=(compat.READ_ONLY, SCALAR, SCALAR, plgpu.RefType()))
    def copy(_: Any, src: Any, row: Any, first: Any, dst: Any) -> None:
        thread = thread_bits(0, 7)
        glob = advance(start_of(src, 64), row.registers.item(), row_bytes)
        utils.inline_ptx(
            "cp.async.cg.shared.global [$0], [$1], 16;",
            advance(start_of(dst, 32), thread, 16),
            advance(advance(glob, first.registers.item(), 4), thread, 16),
            predicate=arith.cmpi(arith.CmpIPredicate.ult, thread, like(thread, threads)),
        )

    copy(src, row, first, dst)


def store_where(
    dst: Ref, row: jax.Array, places: jax.Array, values: jax.Array, wanted: jax.Array
) -> None:
    """`dst[row, places[i]] = values[i]`, in 32 bits, for each thread i whose `wanted` is not 0."""
    row_bytes = 4 * dst.shape[1]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, PER_THREAD, PER_THREAD, PER_THREAD))
    def store(_: Any, dst: Any, row: Any, *per_thread: Any) -> None:
        place, value, wanted = (vector.extract(x.registers.item(), [], [0]) for x in per_thread)
        utils.inline_ptx(
            "st.global.b32 [$0], $1;",
            advance(advance(start_of(dst, 64), row.registers.item(), row_bytes), place, 4),
            value,
            predicate=arith.cmpi(arith.CmpIPredicate.ne, wanted, like(wanted, 0)),
        )

    store(dst, row, places, values, wanted)


def store_octets(
    dst: Ref, outer: jax.Array, lists: jax.Array, first: jax.Array, octets: jax.Array
) -> None:
    """Byte i of `octets[r, c]` becomes byte `first + r` of the plane `dst[outer, lists[c], i]`.

    A column whose list is -1 is not stored.
    """
    _, count, planes, width = dst.shape
    plane_bytes = 4 * width

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, PER_COLUMN, SCALAR, MATRIX))
    def store(_: Any, dst: Any, outer: Any, lists: Any, first: Any, octets: Any) -> None:
        base = advance(start_of(dst, 64), outer.registers.item(), count * planes * plane_bytes)
        base = advance(base, first.registers.item(), 1)
        # Thread (warp, r, c), in 2, 3 and 2 bits, has the rows 16 * warp + r and 8 after it.
        base = advance(advance(base, thread_bits(5, 2), 16), thread_bits(2, 3), 1)
        for (eighth, half), pair in np.ndenumerate(octets.registers.reshape(-1, 2)):
            for i in range(2):
                mine = vector.extract(lists.registers.flat[eighth], [], [i])
                is_wanted = arith.cmpi(arith.CmpIPredicate.sge, mine, like(mine, 0))
                at, octet = advance(base, mine, planes * plane_bytes), vector.extract(pair, [], [i])
                for plane in range(planes):
                    utils.inline_ptx(
                        f"st.global.u8 [$0+{plane * plane_bytes + 8 * half}], $1;",
                        at,
                        arith.shrui(octet, like(octet, 8 * plane)),
                        predicate=is_wanted,
                    )

    store(dst, outer, lists, first, octets)


def max_of_neighbours(x: jax.Array, count: int) -> jax.Array:
    """Each run of 2, 4 or 8 columns becomes its maximum. A NaN survives."""

    @plgpu.inline_mgpu(
        arg_types=(MATRIX,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, MATRIX)
    )
    def spread(_: Any, x: Any) -> Any:
        # A thread holds two neighbouring columns, and four neighbouring threads hold eight.
        registers = x.registers.flatten()
        for i, pair in enumerate(registers):
            top = arith.maximumf(*(vector.extract(pair, [], [element]) for element in range(2)))
            for distance in range(1, count // 4 + 1):
                top = arith.maximumf(top, utils.shfl_bfly(top, distance))
            registers[i] = vector.broadcast(pair.type, top)
        return compat.with_registers(x, registers)

    return spread(x)


def mask_causal(scores: jax.Array, lead: jax.Array) -> jax.Array:
    """Row r keeps the columns up to `r + lead`.

    Each element compares a constant with one register. From iotas, every column would take a
    register, and the kernels would spill.
    """

    @plgpu.inline_mgpu(
        arg_types=(MATRIX, SCALAR),
        return_type=plgpu.ShapeDtypeStruct(scores.shape, scores.dtype, MATRIX),
    )
    def mask(_: Any, scores: Any, lead: Any) -> Any:
        # Thread (warp, r, c), in 2, 3 and 2 bits, starts at row 16 * warp + r and column 2 * c.
        reach = lead.registers.item()
        for first, count, size in ((5, 2, 16), (2, 3, 1), (0, 2, -2)):
            reach = advance(reach, thread_bits(first, count), size)
        registers = scores.registers.reshape(scores.shape[0] // WGMMA_ROWS, -1, 2).copy()
        for (strip, eighth, half), pair in np.ndenumerate(registers):
            kept = []
            for i in range(2):
                ahead = like(reach, 8 * eighth + i - strip * WGMMA_ROWS - 8 * half)
                score = vector.extract(pair, [], [i])
                is_seen = arith.cmpi(arith.CmpIPredicate.sle, ahead, reach)
                kept.append(arith.select(is_seen, score, like(score, -np.inf)))
            registers[strip, eighth, half] = vector.from_elements(pair.type, kept)
        return compat.with_registers(scores, registers)

    return mask(scores, lead)


def mask_before(scores: jax.Array, lows: jax.Array) -> jax.Array:
    """Row r keeps the columns from `lows[r]` on. It saves registers as `mask_causal` does."""

    @plgpu.inline_mgpu(
        arg_types=(MATRIX, PER_ROW),
        return_type=plgpu.ShapeDtypeStruct(scores.shape, scores.dtype, MATRIX),
    )
    def mask(_: Any, scores: Any, lows: Any) -> Any:
        mine = [
            advance(vector.extract(x, [], [0]), thread_bits(0, 2), -2) for x in lows.registers.flat
        ]
        registers = scores.registers.reshape(scores.shape[0] // WGMMA_ROWS, -1, 2).copy()
        for (strip, eighth, half), pair in np.ndenumerate(registers):
            low, kept = mine[2 * strip + half], []
            for i in range(2):
                score = vector.extract(pair, [], [i])
                is_seen = arith.cmpi(arith.CmpIPredicate.sge, like(low, 8 * eighth + i), low)
                kept.append(arith.select(is_seen, score, like(score, -np.inf)))
            registers[strip, eighth, half] = vector.from_elements(pair.type, kept)
        return compat.with_registers(scores, registers)

    return mask(scores, lows)


def add_rows(dst: Ref, batch: jax.Array, head: jax.Array, ids: jax.Array, rows: jax.Array) -> None:
    """Atomically, `dst[batch, ids[r], head] += rows[r]`, for 64 rows of float32. From Hopper on."""
    _, length, heads, width = dst.shape

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR, PER_ROW, MATRIX))
    def add(_: Any, dst: Any, batch: Any, head: Any, ids: Any, rows: Any) -> None:
        base = advance(start_of(dst, 64), batch.registers.item(), 4 * length * heads * width)
        base = advance(advance(base, head.registers.item(), 4 * width), thread_bits(0, 2), 8)
        mine = [
            advance(base, vector.extract(x, [], [0]), 4 * heads * width) for x in ids.registers.flat
        ]
        for (eighth, half), pair in np.ndenumerate(rows.registers.reshape(-1, 2)):
            ptx = f"red.global.add.v2.f32 [$0+{32 * eighth}], {{$1, $2}};"
            utils.inline_ptx(ptx, mine[half], *(vector.extract(pair, [], [i]) for i in range(2)))

    add(dst, batch, head, ids, rows)


def afresh(x: jax.Array) -> jax.Array:
    """The scalar `x`, as a value that the compilers cannot tell from a new one.

    What is computed from it is neither hoisted nor shared with earlier code, and so takes no
    registers in between.
    """

    @plgpu.inline_mgpu(arg_types=(SCALAR,), return_type=plgpu.ShapeDtypeStruct((), x.dtype, SCALAR))
    def broadcast(_: Any, x: Any) -> Any:
        ptx, value = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", x.registers.item()
        new = for_the_warp(ptx, value, result_types=value.type)
        return compat.with_registers(x, np.array(new, object))

    return broadcast(x)


def _emit(ptx: str) -> None:
    plgpu.inline_mgpu()(lambda _: for_the_warp(ptx))()


def _type_of(tile: Ref) -> Any:
    return plgpu.RefType(swizzle(tile.shape[1]))


def _chunks(array: Any, batch: Any, head: Any, ids: Any, tile: Any) -> Iterator[tuple[Any, ...]]:
    """This thread's 16-byte chunks, as (row id, shared address, global address, predicate)."""
    _, length, heads, width = ir.MemRefType(array.type).shape
    row_bytes, line = 2 * width, line_of(width)
    # Eight threads share a row. In a row of under 128 bytes, some of them have nothing to move.
    chunk = thread_bits(0, (line // 8).bit_length() - 1)
    is_mine = arith.cmpi(arith.CmpIPredicate.eq, chunk, thread_bits(0, 3)) if line < 64 else None
    place = Tile(tile, width, thread_bits(3, 4), chunk)
    # In 64 bits: 32 heads of 128 pass 4 GiB at 512k tokens.
    base = advance(start_of(array, 64), batch.registers.item(), length * heads * row_bytes)
    base = advance(advance(base, head.registers.item(), row_bytes), chunk, 16)
    for j, register in enumerate(ids.registers.flat):
        row_id = vector.extract(register, [], [0])
        glob = advance(base, row_id, heads * row_bytes)
        for column in range(0, width, line):
            moved = arith.addi(glob, like(glob, 2 * column))
            yield row_id, place.address(16 * j, column), moved, is_mine
