"""The matrix instructions. In both, a warp holds 16 rows, in the same arrangement of registers."""

import functools
import re

import numpy as np

from tests.executor.machine import dtype_of, handles
from tests.executor.memory import SHARED_BASE
from tests.executor.program import Fault, Unsupported

_SHAPES = " ".join(f"m64n{n}k16" for n in range(8, 257, 8))
_MARK = 0x7FA00000  # A signalling NaN. The low 16 bits are free.


def _left(registers, kind):
    """Four registers to [16, 16]. Lane 4 * r + c holds pair c of row r of each 8 x 8 quarter."""
    values = registers.view(dtype_of(kind)).astype(np.float32)
    return values.reshape(2, 2, 8, 8).transpose(1, 2, 0, 3).reshape(16, 16)


def _as_registers(product):
    """[16, N] to N / 2 registers."""
    return product.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)


@handles("mma.sync.aligned.m16n8k16.row.col.f32")
def mma(warp, instruction):
    out, a, b, c = instruction.operands
    out, a, b, file, kind = *map(warp.rows, (out, a, b)), warp.files[4], instruction.parts[-2]
    c = [warp.value(x, "f32") for x in c]

    def step():
        right = file.take(b, 0).view(dtype_of(kind)).astype(np.float32).reshape(2, 8, 8)
        product = _left(file.take(a, 0), kind) @ right.transpose(0, 2, 1).reshape(16, 8)
        file[out] = (_as_registers(product) + np.array(c)).view(np.uint32)

    return step


class _Group:
    def __init__(self):
        self.words, self.marks = [], set()  # Of shared memory that it reads, and of what it writes.
        self.registers = []  # That it reads, with their values.


class _InFlight:
    """A warp's unfinished wgmmas.

    Until it is waited for, an accumulator's registers hold a mark in place of their values. A
    `mov` carries the mark along, as ptxas would by giving both names one register. Any other use
    gets a NaN.
    """

    def __init__(self):
        self.is_fenced, self.started = False, 0
        self.values = {}  # By the first register's mark.
        self.groups = [_Group()]  # The last is still open.


def _state(warp):
    warp.wgmmas = warp.wgmmas or _InFlight()
    return warp.wgmmas


@functools.cache
def _operand(descriptor, first, count, is_transposed):
    """For rows `first` on of a [count, 16] operand: each element's index, and the words."""
    start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    if not (mode := descriptor >> 62) or descriptor >> 49 & 7:
        raise Unsupported("a wgmma operand has no swizzle, or a base offset")
    width = 256 >> mode  # Of a swizzled row, in bytes.
    row, k = first + np.arange(count)[:, None], np.arange(16)
    if is_transposed:
        at = 2 * row % width + 2 * row // width * leading + k % 8 * width + k // 8 * stride
    else:
        at = row // 8 * stride + row % 8 * width + 2 * k
    at += start
    at = (at ^ (at >> 7 & width // 16 - 1) << 4) - SHARED_BASE
    return at // 2, np.unique(at // 4)


@handles("wgmma.mma_async.sync.aligned", modifiers=_SHAPES)
def wgmma(warp, instruction):
    out, a, b, accumulates, *flags = instruction.operands
    if flags[:2] != ["1", "1"] or instruction.parts[-3] != "f32":
        raise Unsupported(f"`{instruction}` negates an operand, or does not add in float32")
    out, file, kind = warp.rows(out), warp.files[4], instruction.type
    columns = int(re.search(r"n(\d+)", instruction.parts[4])[1])
    is_in_registers = not isinstance(a, str)
    a = warp.rows(a) if is_in_registers else warp.value(a, "b64")
    b, accumulates = warp.value(b, "b64"), warp.value(accumulates, "pred")
    numbers = np.arange(len(out), dtype=np.uint32)

    def read(descriptor, first, count, flag):
        shared = warp.block.shared
        at, words = _operand(int(descriptor[0]), first, count, flag == "1")
        if words[0] < 0 or 4 * words[-1] >= len(shared.data):
            raise Fault("an operand is outside shared memory")
        shared.start_wgmma(warp, words)
        warp.wgmmas.groups[-1].words.append(words)
        return shared.data.view(np.uint16).take(at).view(dtype_of(kind)).astype(np.float32)

    def step():
        state, mark = _state(warp), int(file[out[0], 0])
        is_new = mark not in state.values
        if (is_new or is_in_registers) and not state.is_fenced:
            raise Fault("uses registers with no wgmma.fence before it")
        if is_new:
            state.started += 1
            mark = _MARK | state.started % 256 << 8
            state.values[mark] = file[out].view(np.float32)
            file[out] = (mark + numbers)[:, None]
        elif (file[out, 0] != mark + numbers).any():
            raise Fault("part of an accumulator was changed while a wgmma was in flight")
        state.groups[-1].marks.add(mark)
        if is_in_registers:
            state.groups[-1].registers.append((a, file[a]))
        left = (
            _left(file[a], kind) if is_in_registers else read(a, warp.number % 4 * 16, 16, flags[2])
        )
        product = _as_registers(left @ read(b, 0, columns, flags[-1]).T)
        state.values[mark] = state.values[mark] + product if accumulates[0] else product
        warp.machine.counts["tensor core flops"] += 2 * 16 * 16 * columns

    return step


@handles("wgmma.fence.sync.aligned")
def fence(warp, _):
    return lambda: setattr(_state(warp), "is_fenced", True)


@handles("wgmma.commit_group.sync.aligned")
def commit(warp, _):
    return lambda: _state(warp).groups.append(_Group())


@handles("wgmma.wait_group.sync.aligned")
def wait(warp, instruction):
    left, file = int(instruction.operands[0]), warp.files[4]

    def step():
        state = _state(warp)
        state.is_fenced = False
        warp.machine.counts["waits for wgmma"] += 1
        while len(state.groups) - 1 > left:
            group = state.groups.pop(0)
            if any((file[rows] != values).any() for rows, values in group.registers):
                raise Fault("an operand's registers were changed while a wgmma was in flight")
            if group.words:
                others = [words for later in state.groups for words in later.words]
                warp.block.shared.end_wgmma(warp, np.concatenate(group.words), others)
            for mark in group.marks.difference(*(later.marks for later in state.groups)):
                rows = np.flatnonzero(file[:, 0] >> 8 == mark >> 8)
                rows = rows[(file[rows] == file[rows, :1]).all(1)]
                file[rows] = state.values.pop(mark).view(np.uint32)[file[rows, 0] & 0xFF]

    return step
