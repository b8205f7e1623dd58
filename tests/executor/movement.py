"""Instructions that move data: loads, stores, atomics and asynchronous copies."""

import numpy as np

from tests.executor.machine import dtype_of, handles
from tests.executor.memory import Global
from tests.executor.program import Unsupported

_SPACES = "global shared shared::cta"


def _is_shared(instruction):
    """Mosaic names the space of every shared access, so one that names none is global."""
    return any(part.startswith("shared") for part in instruction.parts)


def _listed(operand):
    return (operand,) if isinstance(operand, str) else operand


@handles("ld.param", "ld.param::entry")
def load_parameter(warp, instruction):
    out, name = instruction.operands
    buffer = warp.machine.kernel.buffers[int(name[:-1].rpartition("_")[2])]
    return lambda: warp.whole(out).fill(Global.pointer(buffer))


@handles("ld", modifiers=f"{_SPACES} nc v2 v4")
def load(warp, instruction):
    outs, dtype = [warp.whole(x) for x in _listed(instruction.operands[0])], instruction.type
    address, size = warp.address(instruction.operands[1]), len(outs) * dtype_of(dtype).itemsize
    dtype, is_shared = dtype_of(dtype.replace("f", "b")), _is_shared(instruction)

    def step():
        if is_shared:
            rows, at, words = warp.block.shared.locate(address(), size)
            warp.block.shared.read(warp, words)
        else:
            rows, at = warp.machine.memory.locate(address(), size)
        for out, column in zip(outs, rows.take(at, 0).view(dtype).T, strict=True):
            out[...] = column

    return step


@handles("st", "red", modifiers=f"{_SPACES} add v2 v4", guarded=True)
def store(warp, instruction):
    """`red.add` is a store that adds, atomically."""
    sources = [warp.value(x, instruction.type) for x in _listed(instruction.operands[1])]
    address, size = warp.address(instruction.operands[0]), len(sources) * sources[0].itemsize
    guard, is_shared = warp.guard(instruction), _is_shared(instruction)
    is_atomic = instruction.parts[0] == "red"

    def step():
        if not len(lanes := guard()):
            return
        if is_shared:
            shared = warp.block.shared
            rows, at, words = shared.locate(address()[lanes], size)
            if is_atomic:
                shared.add(warp, words)
            else:
                shared.write(warp, words, warp.number, warp.time)
        else:
            rows, at = warp.machine.memory.locate(address()[lanes], size)
        values, space = np.array(sources).T.take(lanes, 0), "shared" if is_shared else "global"
        if is_atomic:
            np.add.at(rows.view(values.dtype), at, values)
            warp.machine.counts[f"{space} atomics"] += len(lanes)
        else:
            rows[at] = values.view(np.uint8)
            warp.machine.counts[f"bytes stored to {space}"] += values.nbytes

    return step


@handles("ldmatrix.sync.aligned.m8n8", modifiers=f"{_SPACES} x1 x2 x4 trans")
def load_matrices(warp, instruction):
    """Lane 8 * m + r points to row r of matrix m. Lane 4 * r + c gets that row's pair c."""
    outs, address = warp.rows(instruction.operands[0]), warp.address(instruction.operands[1])
    is_transposed = "trans" in instruction.parts

    def step():
        rows, at, words = warp.block.shared.locate(address()[: 8 * len(outs)], 16)
        warp.block.shared.read(warp, words)
        matrices = rows.take(at, 0).view(np.uint16).reshape(-1, 8, 8)
        matrices = matrices.swapaxes(1, 2).copy() if is_transposed else matrices
        warp.files[4][outs] = matrices.view(np.uint32).reshape(-1, 32)

    return step


@handles("stmatrix.sync.aligned.m8n8", modifiers=f"{_SPACES} x1 x2 x4")
def store_matrices(warp, instruction):
    sources = [warp.value(x, "b32") for x in instruction.operands[1]]
    address = warp.address(instruction.operands[0])

    def step():
        rows, at, words = warp.block.shared.locate(address()[: 8 * len(sources)], 16)
        warp.block.shared.write(warp, words, warp.number, warp.time)
        rows[at] = np.array(sources).view(np.uint8).reshape(-1, 16)

    return step


@handles("cp.async.cg.shared.global", guarded=True)
def start_copy(warp, instruction):
    """The bytes move at once. The clocks see to it that nobody counts on that."""
    if instruction.operands[2:] != ("16",):
        raise Unsupported(f"`{instruction}` is not a plain copy of 16 bytes")
    to, source = map(warp.address, instruction.operands[:2])
    guard = warp.guard(instruction)

    def step():
        if not len(lanes := guard()):
            return
        warp.copies += 1
        rows, at, words = warp.block.shared.locate(to()[lanes], 16)
        warp.block.shared.write(warp, words, warp.copier, warp.copies)
        data, where = warp.machine.memory.locate(source()[lanes], 16)
        rows[at] = data.take(where, 0)
        warp.machine.counts["bytes gathered"] += 16 * len(lanes)

    return step


@handles("cp.async.commit_group")
def commit_copies(warp, _):
    return lambda: warp.copy_groups.append(warp.copies)


@handles("cp.async.wait_group", "cp.async.wait_all")
def wait_for_copies(warp, instruction):
    def step():
        if not instruction.operands:
            warp.copy_groups.append(warp.copies)
        while len(warp.copy_groups) > int((*instruction.operands, 0)[0]):
            warp.landed = warp.copy_groups.pop(0)
        warp.machine.counts["waits for copies"] += 1

    return step


@handles("fence.proxy.async", modifiers="shared::cta")
def proxy_fence(warp, _):
    def step():
        np.maximum(warp.clock.fenced, warp.clock.seen, out=warp.clock.fenced)
        warp.clock.fenced[warp.copier] = max(warp.clock.fenced[warp.copier], warp.landed)
        warp.clock.seen[warp.number] += 1

    return step
