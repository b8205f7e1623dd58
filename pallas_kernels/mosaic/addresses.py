"""Addresses and registers, for *inline code*: that which `plgpu.inline_mgpu` runs at lowering.

Inline code is one thread's. A ref arrives in it as an MLIR value, and an array as a
`FragmentedArray`, whose `registers` are the MLIR values that this thread holds.
"""

from collections.abc import Iterator

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import FragmentedArray, utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from anchor_jax.pallas_kernels.blocks import STRIP
from anchor_jax.pallas_kernels.mosaic.layouts import line_of


def like(value: ir.Value, constant: float) -> ir.Value:
    """A constant with the type of `value`."""
    return mgpu.c(constant, value.type)


def int32(constant: int) -> ir.Value:
    return mgpu.c(constant, ir.IntegerType.get_signless(32))


def scalar(x: FragmentedArray) -> ir.Value:
    """The value of a `SCALAR`."""
    return x.registers.item()


def element(register: ir.Value, index: int = 0) -> ir.Value:
    """A register is a vector: of two neighbouring columns in a `MATRIX`, or else of one element."""
    return vector.extract(register, [], [index])


def elements(x: FragmentedArray) -> Iterator[ir.Value]:
    """This thread's, of an array whose registers hold one each."""
    return (element(register) for register in x.registers.flat)


def pairs_of(x: FragmentedArray) -> np.ndarray:
    """A copy of a `MATRIX`'s registers, as [strips, columns / 8, upper or lower 8 rows]."""
    return x.registers.reshape(x.shape[0] // STRIP, -1, 2).copy()


def shared_address(ref: ir.Value) -> ir.Value:
    return llvm.ptrtoint(ir.IntegerType.get_signless(32), utils.memref_ptr(ref))


def global_address(ref: ir.Value) -> ir.Value:
    """In 64 bits: 32 heads of 128 pass 4 GiB at 512k tokens."""
    return llvm.ptrtoint(ir.IntegerType.get_signless(64), utils.memref_ptr(ref))


def advance(address: ir.Value, index: ir.Value, size: int) -> ir.Value:
    """`address + index * size`, in the width of the address."""
    if index.type != address.type:
        index = arith.extui(address.type, index)
    return arith.addi(address, arith.muli(index, like(address, size)))


def is_equal(value: ir.Value, constant: int) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.eq, value, like(value, constant))


def is_within(index: ir.Value, length: int) -> ir.Value:
    """`0 <= index < length`, in one comparison: as unsigned, a negative index is huge."""
    return arith.cmpi(arith.CmpIPredicate.ult, index, like(index, length))


def bits_of(value: ir.Value, first: int, count: int) -> ir.Value:
    return arith.andi(arith.shrui(value, like(value, first)), like(value, (1 << count) - 1))


def thread_bits(first: int, count: int) -> ir.Value:
    """Of the thread's number. Bits 0 to 4 are its lane, and bits 5 and 6 its warp."""
    return bits_of(utils.thread_idx(), first, count)


def my_warp() -> ir.Value:
    """0 to 3. In a `MATRIX`, a warp has 16 rows of each strip."""
    return thread_bits(5, 2)


def my_row() -> ir.Value:
    """0 to 7: the upper of this thread's two rows, among its warp's 16."""
    return thread_bits(2, 3)


def my_pair() -> ir.Value:
    """0 to 3: which two of every eight columns this thread has."""
    return thread_bits(0, 2)


class SwizzledPlace:
    """A thread's place in a `layouts.swizzled` array: a `row`, and a 16-byte `piece` of a line.

    In memory, the array is [rows / 8, lines of a row, 8 rows, line], with 2 bytes an element.
    """

    def __init__(self, ref: ir.Value, width: int, row: ir.Value, piece: ir.Value) -> None:
        self._width = width
        self._line = line_of(width)
        start = advance(shared_address(ref), bits_of(row, 3, 8), 16 * width)  # To its eight rows.
        start = advance(start, bits_of(row, 0, 3), 2 * self._line)  # To its row of those.
        # The swizzle flips the piece's bits by those of the address from bit 7 up.
        flipped = (self._line // 8).bit_length() - 1
        self._start = advance(start, arith.xori(piece, bits_of(row, 3 - flipped, flipped)), 16)

    def address(self, rows: int, columns: int) -> tuple[ir.Value, int]:
        """That place, moved on by multiples of 8. `columns // 8` has no bit that `piece` has.

        The constant part is apart, for the instruction's text. Added here, it would be hoisted out
        of loops and take a register for each value.
        """
        lines, within = divmod(columns, self._line)
        variable = arith.xori(self._start, like(self._start, 2 * within))
        constant = 2 * rows * self._width + 16 * self._line * lines
        return variable, constant
