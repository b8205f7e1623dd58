"""Inline PTX that moves rows and indices, which Pallas cannot address.

TMA has no gather before Blackwell, and needs swizzled slices in multiples of 8 rows. So a warpgroup
moves rows itself, 16 bytes a thread. `standins.py` has the same functions for the interpreter.

A `src` or a `dst` is in global memory unless it is said otherwise. A `tile` is a
`layouts.swizzled` array [rows, D] in shared memory.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Ref
from jax.experimental.mosaic.gpu import FragmentedArray, LaunchContext, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from anchor_jax.pallas_kernels.mosaic import compat
from anchor_jax.pallas_kernels.mosaic.addresses import (
    SwizzledPlace,
    advance,
    element,
    elements,
    global_address,
    is_within,
    like,
    my_pair,
    my_row,
    my_warp,
    pairs_of,
    scalar,
    shared_address,
    thread_bits,
)
from anchor_jax.pallas_kernels.mosaic.layouts import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    PER_THREAD,
    ROW_IDS,
    SCALAR,
    iota,
    line_of,
    swizzle,
)


def gather_rows(src: Ref, batch: jax.Array, head: jax.Array, ids: jax.Array, tile: Ref) -> None:
    """Starts `tile[r] = src[batch, ids[r], head]`. Every id must be in bounds."""

    @plgpu.inline_mgpu(arg_types=(compat.READ_ONLY, SCALAR, SCALAR, ROW_IDS, _type_of(tile)))
    def gather(_: LaunchContext, *arguments: ir.Value | FragmentedArray) -> None:
        for piece in _my_pieces(*arguments):
            # `cp.async` needs no register for the data, and `.cg` keeps it out of the L1 cache.
            copy = f"cp.async.cg.shared.global [$0+{piece.offset}], [$1], 16;"
            utils.inline_ptx(copy, piece.in_tile, piece.in_array, predicate=piece.is_mine)

    gather(src, batch, head, ids, tile)


def copy_run(src: Ref, row: jax.Array, first: jax.Array, dst: Ref) -> None:
    """Starts `dst[:] = src[row, first : first + len(dst)]`, in 32 bits. It lands as gathers do.

    `dst` is in shared memory.
    """
    row_bytes = 4 * src.shape[1]
    threads = dst.shape[0] // 4  # Each copies four elements.

    @plgpu.inline_mgpu(arg_types=(compat.READ_ONLY, SCALAR, SCALAR, plgpu.RefType()))
    def copy(
        _: LaunchContext, src: ir.Value, row: FragmentedArray, first: FragmentedArray, dst: ir.Value
    ) -> None:
        thread = thread_bits(0, 7)
        row_start = advance(global_address(src), scalar(row), row_bytes)
        target = advance(shared_address(dst), thread, 16)
        source = advance(advance(row_start, scalar(first), 4), thread, 16)
        copy = "cp.async.cg.shared.global [$0], [$1], 16;"
        utils.inline_ptx(copy, target, source, predicate=is_within(thread, threads))

    copy(src, row, first, dst)


def commit_gathers() -> None:
    """Ends a set of gathers, for `wait_gathers` to count. An empty set counts too."""
    _emit("cp.async.commit_group;")


def wait_gathers(*, but: int | None = None, fence: bool = False) -> None:
    """Waits for this warpgroup's gathers, `but` for that many of the latest sets.

    A thread can wait only for its own copies, so a barrier of the whole warpgroup follows. With
    `fence`, wgmma may read what they wrote.
    """
    _emit("cp.async.wait_all;" if but is None else f"cp.async.wait_group {but};")
    if fence:
        plgpu.commit_smem()  # The fence, and then the same barrier.
    else:
        sync_warpgroup()


def sync_warpgroup() -> None:
    """Its four warps wait for each other."""
    plgpu.inline_mgpu()(lambda _: utils.warpgroup_barrier())()


def sync_block() -> None:
    """Every warpgroup of the thread block must call it."""
    _emit("bar.sync 0;")


def scatter_rows(tile: Ref, dst: Ref, batch: jax.Array, head: jax.Array, first: jax.Array) -> None:
    """`dst[batch, first + r, head] = tile[r]`, for the rows that fall inside `dst`."""
    length = dst.shape[1]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR, ROW_IDS, _type_of(tile)))
    def scatter(_: LaunchContext, *arguments: ir.Value | FragmentedArray) -> None:
        utils.warpgroup_barrier()  # Other warps wrote the rows that this one reads.
        for piece in _my_pieces(*arguments):
            words = utils.inline_ptx(
                f"ld.shared.v4.b32 {{$0, $1, $2, $3}}, [$4+{piece.offset}];",
                piece.in_tile,
                result_types=[piece.row.type] * 4,
                has_side_effects=True,
            )
            is_wanted = is_within(piece.row, length)
            if piece.is_mine is not None:
                is_wanted = arith.andi(is_wanted, piece.is_mine)
            store = "st.global.v4.b32 [$0], {$1, $2, $3, $4};"
            utils.inline_ptx(store, piece.in_array, *words, predicate=is_wanted)

    scatter(dst, batch, head, first + iota(tile.shape[0], ROW_IDS), tile)


def store_rows(
    rows: jax.Array, dst: Ref, batch: jax.Array, head: jax.Array, first: jax.Array
) -> None:
    """`scatter_rows`, for a strip of float32 [64, D] in registers."""
    _, length, heads, width = dst.shape

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR, PER_ROW, MATRIX))
    def store(_: LaunchContext, dst: ir.Value, *arguments: FragmentedArray) -> None:
        batch, head, ids, rows = arguments
        in_row_0 = _my_first_pair(dst, batch, head)
        my_ids = list(elements(ids))  # Of the upper row and the lower one.
        for (eighth, half), pair in np.ndenumerate(pairs_of(rows)[0]):
            utils.inline_ptx(
                f"st.global.v2.f32 [$0+{32 * eighth}], {{$1, $2}};",
                advance(in_row_0, my_ids[half], 4 * heads * width),
                element(pair, 0),
                element(pair, 1),
                predicate=is_within(my_ids[half], length),
            )

    store(dst, batch, head, first + iota(len(rows), PER_ROW), rows)


def add_rows(dst: Ref, batch: jax.Array, head: jax.Array, ids: jax.Array, rows: jax.Array) -> None:
    """Atomically, `dst[batch, ids[r], head] += rows[r]`, for float32 [64, D]. From Hopper on."""
    _, _, heads, width = dst.shape

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR, PER_ROW, MATRIX))
    def add(_: LaunchContext, dst: ir.Value, *arguments: FragmentedArray) -> None:
        batch, head, ids, rows = arguments
        in_row_0 = _my_first_pair(dst, batch, head)
        in_my_rows = [advance(in_row_0, row, 4 * heads * width) for row in elements(ids)]
        for (eighth, half), pair in np.ndenumerate(pairs_of(rows)[0]):
            add = f"red.global.add.v2.f32 [$0+{32 * eighth}], {{$1, $2}};"
            utils.inline_ptx(add, in_my_rows[half], element(pair, 0), element(pair, 1))

    add(dst, batch, head, ids, rows)


def store_where(
    dst: Ref, row: jax.Array, places: jax.Array, values: jax.Array, wanted: jax.Array
) -> None:
    """`dst[row, places[i]] = values[i]`, in 32 bits, for each thread i whose `wanted` is not 0."""
    row_bytes = 4 * dst.shape[1]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, PER_THREAD, PER_THREAD, PER_THREAD))
    def store(
        _: LaunchContext, dst: ir.Value, row: FragmentedArray, *per_thread: FragmentedArray
    ) -> None:
        place, value, wanted = (element(x.registers.item()) for x in per_thread)
        row_start = advance(global_address(dst), scalar(row), row_bytes)
        address = advance(row_start, place, 4)
        is_wanted = arith.cmpi(arith.CmpIPredicate.ne, wanted, like(wanted, 0))
        utils.inline_ptx("st.global.b32 [$0], $1;", address, value, predicate=is_wanted)

    store(dst, row, places, values, wanted)


def store_octets(
    dst: Ref, outer: jax.Array, lists: jax.Array, first: jax.Array, octets: jax.Array
) -> None:
    """Byte i of `octets[r, c]` becomes byte `first + r` of the plane `dst[outer, lists[c], i]`.

    `octets` is int32 [64, columns]. A column whose list is -1 is not stored.
    """
    _, list_count, planes, words = dst.shape
    plane_bytes = 4 * words
    list_bytes = planes * plane_bytes

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, PER_COLUMN, SCALAR, MATRIX))
    def store(_: LaunchContext, dst: ir.Value, *arguments: FragmentedArray) -> None:
        outer, lists, first, octets = arguments
        # The byte of this thread's upper row, in the first plane of list 0.
        base = advance(global_address(dst), scalar(outer), list_count * list_bytes)
        base = advance(base, scalar(first), 1)
        base = advance(base, my_warp(), 16)
        base = advance(base, my_row(), 1)
        for (eighth, half), pair in np.ndenumerate(pairs_of(octets)[0]):
            for column in range(2):
                my_list = element(lists.registers.flat[eighth], column)
                is_wanted = arith.cmpi(arith.CmpIPredicate.sge, my_list, like(my_list, 0))
                address = advance(base, my_list, list_bytes)
                octet = element(pair, column)
                for plane in range(planes):
                    store = f"st.global.u8 [$0+{plane * plane_bytes + 8 * half}], $1;"
                    byte = arith.shrui(octet, like(octet, 8 * plane))
                    utils.inline_ptx(store, address, byte, predicate=is_wanted)

    store(dst, outer, lists, first, octets)


def afresh(x: jax.Array) -> jax.Array:
    """The scalar `x`, as a value that the compilers cannot tell from a new one.

    What is computed from it is neither hoisted nor merged with earlier code, and so takes no
    registers in between.
    """

    @plgpu.inline_mgpu(arg_types=(SCALAR,), return_type=plgpu.ShapeDtypeStruct((), x.dtype, SCALAR))
    def from_lane_0(_: LaunchContext, x: FragmentedArray) -> FragmentedArray:
        shuffle = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        return compat.with_registers(x, for_the_warp(shuffle, [scalar(x)], [scalar(x).type]))

    return from_lane_0(x)


def for_the_warp(
    ptx: str, operands: Sequence[ir.Value] = (), result_types: Sequence[ir.Type] = ()
) -> tuple[ir.Value, ...]:
    """In inline code: an instruction that all of a warp's lanes reach together, where it stands."""
    return utils.inline_ptx(
        ptx, *operands, result_types=result_types, has_side_effects=True, convergent=True
    )


def _emit(ptx: str) -> None:
    plgpu.inline_mgpu()(lambda _: for_the_warp(ptx))()


def _type_of(tile: Ref) -> plgpu.RefType:
    return plgpu.RefType(swizzle(tile.shape[1]))


def _my_first_pair(array: ir.Value, batch: FragmentedArray, head: FragmentedArray) -> ir.Value:
    """Where this thread's first columns of a `MATRIX` go in float32 `array[batch, 0, head]`."""
    _, length, heads, width = ir.MemRefType(array.type).shape
    address = advance(global_address(array), scalar(batch), 4 * length * heads * width)
    address = advance(address, scalar(head), 4 * width)
    return advance(address, my_pair(), 8)


class _Piece(NamedTuple):
    """16 bytes of one row, which one thread moves between an array and a tile."""

    row: ir.Value  # In the array.
    in_tile: ir.Value  # Its address in shared memory is `in_tile + offset`.
    offset: int
    in_array: ir.Value  # Its address in global memory.
    is_mine: ir.Value | None  # None if every thread has one.


def _my_pieces(
    array: ir.Value,
    batch: FragmentedArray,
    head: FragmentedArray,
    ids: FragmentedArray,
    tile: ir.Value,
) -> Iterator[_Piece]:
    """Those of `array[batch, ids, head]` that this thread moves. See `layouts.ROW_IDS`."""
    _, length, heads, width = ir.MemRefType(array.type).shape
    row_bytes = 2 * width
    line = line_of(width)
    # Eight threads take a line. In one of under 128 bytes, some of them have nothing to move.
    piece = thread_bits(0, (line // 8).bit_length() - 1)
    is_mine = arith.cmpi(arith.CmpIPredicate.eq, piece, thread_bits(0, 3)) if line < 64 else None
    place = SwizzledPlace(tile, width, thread_bits(3, 4), piece)  # In the tile's first 16 rows.

    in_row_0 = advance(global_address(array), scalar(batch), length * heads * row_bytes)
    in_row_0 = advance(in_row_0, scalar(head), row_bytes)
    in_row_0 = advance(in_row_0, piece, 16)
    for sixteenth, row in enumerate(elements(ids)):
        in_row = advance(in_row_0, row, heads * row_bytes)
        for column in range(0, width, line):
            in_array = arith.addi(in_row, like(in_row, 2 * column))
            in_tile, offset = place.address(16 * sixteenth, column)
            yield _Piece(row, in_tile, offset, in_array, is_mine)
