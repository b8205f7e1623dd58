"""All the inline PTX: moving rows and indices that Pallas cannot address on Hopper.

Hopper's TMA has no gather, and needs swizzled slices in multiples of 8 rows. So a warpgroup moves
rows itself, 16 bytes a thread. `standins.py` has the same functions for the interpreter.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from anchor_jax.pallas_kernels.blocks import WORD, Ref
from anchor_jax.pallas_kernels.mosaic.compat import READ_ONLY
from anchor_jax.pallas_kernels.mosaic.layouts import MATRIX, PER_THREAD, ROW_IDS, SWIZZLED, THREADS

_SCALAR = plgpu.Layout.WG_SPLAT
_TILE = plgpu.RefType(SWIZZLED)


def gather_rows(src: Ref, batch: jax.Array, head: jax.Array, ids: jax.Array, tile: Ref) -> None:
    """Starts `tile[r] = src[batch, ids[r], head]`. Every id must be in bounds."""

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, _SCALAR, _SCALAR, ROW_IDS, _TILE))
    def gather(_: Any, *args: Any) -> None:
        for _, shared, glob in _chunks(*args):
            utils.inline_ptx("cp.async.cg.shared.global [$0], [$1], 16;", shared, glob)

    gather(src, batch, head, ids, tile)


def wait_gathers() -> None:
    """Waits for this warpgroup's gathers, and makes them visible to its loads and to wgmma."""
    plgpu.inline_mgpu()(lambda _: utils.inline_ptx("cp.async.wait_all;"))()
    plgpu.commit_smem()


def scatter_rows(tile: Ref, dst: Ref, batch: jax.Array, head: jax.Array, first: jax.Array) -> None:
    """`dst[batch, first + r, head] = tile[r]`, for the rows that fall inside `dst`."""
    length = dst.shape[1]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR, _SCALAR, ROW_IDS, _TILE))
    def scatter(_: Any, *args: Any) -> None:
        utils.warpgroup_barrier()  # Other warps wrote the rows that this one reads.
        for row, shared, glob in _chunks(*args):
            data = utils.inline_ptx(
                "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];",
                shared,
                result_types=[row.type] * 4,
                has_side_effects=True,
            )
            # Unsigned, so a negative row is outside too.
            inside = arith.cmpi(arith.CmpIPredicate.ult, row, _like(row, length))
            utils.inline_ptx(
                "st.global.v4.b32 [$0], {$1, $2, $3, $4};", glob, *data, predicate=inside
            )

    rows = plgpu.broadcasted_iota(jnp.int32, tile.shape[:1], 0, layout=ROW_IDS)
    scatter(dst, batch, head, first + rows, tile)


def store_set_bits(
    dst: Ref, row: jax.Array, words: jax.Array, starts: jax.Array, keys: jax.Array
) -> None:
    """For each word i, writes `keys[i] + b` for its set bits b, from `dst[row, starts[i]]` on."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR, PER_THREAD, PER_THREAD, PER_THREAD))
    def store(_: Any, dst: Any, row: Any, *per_thread: Any) -> None:
        word, at, key = (vector.extract(x.registers.item(), [], [0]) for x in per_thread)
        row_bytes = 4 * ir.MemRefType(dst.type).shape[1]
        base = _advance(_address(dst, 64), row.registers.item(), row_bytes)
        for bit in range(WORD):
            one = arith.andi(arith.shrui(word, _like(word, bit)), _like(word, 1))
            utils.inline_ptx(
                "st.global.b32 [$0], $1;",
                _advance(base, at, 4),
                arith.addi(key, _like(key, bit)),
                predicate=arith.cmpi(arith.CmpIPredicate.ne, one, _like(one, 0)),
            )
            at = arith.addi(at, one)

    store(dst, row, words, starts, keys)


def add_vectors(dst: Ref, table: jax.Array, slots: jax.Array, values: list[jax.Array]) -> None:
    """Atomically, `dst[table, slots[i], j] += values[j][i]` for j below 4, if `slots[i] >= 0`."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR, *[MATRIX] * 5))
    def add(_: Any, dst: Any, table: Any, *arrays: Any) -> None:
        table_bytes = 16 * ir.MemRefType(dst.type).shape[1]
        base = _advance(_address(dst, 64), table.registers.item(), table_bytes)
        for registers in zip(*(x.registers.flat for x in arrays), strict=True):
            for element in range(2):
                slot, *floats = (vector.extract(x, [], [element]) for x in registers)
                utils.inline_ptx(
                    "red.global.add.v4.f32 [$0], {$1, $2, $3, $4};",
                    _advance(base, slot, 16),
                    *floats,
                    predicate=arith.cmpi(arith.CmpIPredicate.sge, slot, _like(slot, 0)),
                )

    add(dst, table, slots, *values)


# The "signal" route: copies arrive on an mbarrier as they land, so the producer never waits for
# one. A Pallas barrier cannot enter inline code, so these are raw 8-byte words of shared memory.


def init_signal(words: Ref, slot: int) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def init(_: Any, words: Any) -> None:
        utils.inline_ptx(
            f"mbarrier.init.shared::cta.b64 [$0+{8 * slot}], {THREADS};",
            _address(words, 32),
            predicate=utils.single_thread_predicate(utils.ThreadSubset.WARPGROUP),
        )

    init(words)


def signal_gathers(words: Ref, slot: jax.Array) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR))
    def signal(_: Any, words: Any, slot: Any) -> None:
        at = _advance(_address(words, 32), slot.registers.item(), 8)
        utils.inline_ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", at)

    signal(words, slot)


def wait_signal(words: Ref, slot: jax.Array, lap: jax.Array) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR, _SCALAR))
    def wait(_: Any, words: Any, slot: Any, lap: Any) -> None:
        parity = arith.trunci(ir.IntegerType.get_signless(1), lap.registers.item())
        no_phases: Any = None
        barrier = utils.BarrierRef(utils.memref_ptr(words), slot.registers.item(), no_phases, 1)
        barrier.wait_parity(parity)
        utils.inline_ptx("fence.proxy.async.shared::cta;")  # wgmma reads through the async proxy.

    wait(words, slot, lap)


def _chunks(array: Any, batch: Any, head: Any, ids: Any, tile: Any) -> Iterator[tuple[Any, ...]]:
    """This thread's 16-byte chunks, as (row id, shared address, global address)."""
    _, length, heads, head_dim = ir.MemRefType(array.type).shape
    row_bytes = 2 * head_dim
    thread = utils.thread_idx()
    # thread = (row // 8, row % 8, chunk), in 1, 3 and 3 bits.
    upper, row, chunk = (
        arith.andi(arith.shrui(thread, _like(thread, shift)), _like(thread, mask))
        for shift, mask in ((6, 1), (3, 7), (0, 7))
    )
    shared = _address(tile, 32)
    for index, size in ((upper, 8 * row_bytes), (row, 128), (arith.xori(chunk, row), 16)):
        shared = _advance(shared, index, size)
    # In 64 bits: 32 heads of 128 pass 4 GiB at 512k tokens.
    base = _advance(_address(array, 64), batch.registers.item(), length * heads * row_bytes)
    base = _advance(_advance(base, head.registers.item(), row_bytes), chunk, 16)
    for j, register in enumerate(ids.registers.flat):
        row_id = vector.extract(register, [], [0])
        glob = _advance(base, row_id, heads * row_bytes)
        for line in range(row_bytes // 128):
            yield (
                row_id,
                arith.addi(shared, _like(shared, 16 * j * row_bytes + 1024 * line)),
                arith.addi(glob, _like(glob, 128 * line)),
            )


def _like(value: Any, constant: int) -> Any:
    return mgpu.c(constant, value.type)


def _address(ref: Any, bits: int) -> Any:
    return llvm.ptrtoint(ir.IntegerType.get_signless(bits), utils.memref_ptr(ref))


def _advance(address: Any, index: Any, size: int) -> Any:
    """`address + index * size`, in the width of the address."""
    if index.type != address.type:
        index = arith.extui(address.type, index)
    return arith.addi(address, arith.muli(index, _like(address, size)))
