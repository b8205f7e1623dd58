"""Runs straight-line PTX for one warpgroup, in lockstep, in NumPy."""

import re

import numpy as np

_THREADS = np.arange(128, dtype=np.uint64)
_SPACE = 40  # A global address is `(buffer number + 1) << 40`, plus an offset.
_NO_EFFECT = ("elect", "bar", "barrier", "fence", "ret", "cp.async.wait_all")
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "shl": np.left_shift,
    "xor": np.bitwise_xor,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "mov": lambda a: a,
    "cvta": lambda a: a,
    "cvt": lambda a: a,
    "selp": lambda a, b, on: np.where(on, a, b),
    "bfe": lambda a, at, bits: (a >> at) & ((1 << bits) - 1),
}
_COMPARE = {"lt": np.less, "gt": np.greater, "eq": np.equal, "ne": np.not_equal}


class Warpgroup:
    """Raises IndexError on an access that is out of bounds or misaligned."""

    def __init__(self, buffers):
        self.buffers = [x.reshape(-1).view(np.uint8) for x in buffers]
        self.shared = np.full(1 << 18, 0xFF, np.uint8)
        self.registers = {"%tid.x": _THREADS, "__dynamic_shmem__0": 0 * _THREADS + 1024}

    def run(self, ptx):
        for line in re.findall(r"^\s*((?:@%p\d+ )?[a-z].*?);", ptx, re.MULTILINE):
            active = np.ones(128, bool)
            if line.startswith("@"):
                guard, line = line.split(None, 1)
                active = self.registers[guard[1:]] != 0
            op, *operands = re.findall(r"[^\s,{}]+", line)
            if op.startswith(_NO_EFFECT):
                continue
            if op.startswith(("ld", "st", "cp", "red")):
                self._move(op, operands, np.flatnonzero(active))
            else:
                self._compute(op.split("."), operands)

    def _value(self, operand):
        if operand in self.registers:
            return self.registers[operand]
        base, plus, offset = operand.strip("[]").partition("+")
        if plus or operand.startswith("["):
            return self._value(base) + self._value(offset or "0")
        return np.full(128, int(operand, 0) % 2**64, np.uint64)

    def _compute(self, parts, operands):
        name, kind = parts[0], parts[-1]
        values = [self._value(x) for x in operands[1:]]
        if name in ("setp", "shr", "cvt") or "wide" in parts:  # These see the source's sign.
            narrow = {"s32": np.int32, "s64": np.int64, "u32": np.uint32, "b32": np.uint32}
            values[:2] = [x.astype(narrow.get(kind, np.uint64)) for x in values[:2]]
        if name == "setp":
            result = _COMPARE[parts[1]](*values)
        elif name == "shr":
            result = values[0] >> values[1]
        elif name == "shfl":
            assert parts[2] == "idx", parts
            result = values[0][_THREADS // 32 * 32 + values[1]]
        else:
            assert "hi" not in parts and kind != "f32", parts
            result = _ARITHMETIC[name](*(x.astype(np.uint64) for x in values))
        is_wide = "wide" in parts or "64" in (parts[1] if name == "cvt" else kind)
        self.registers[operands[0]] = result.astype(np.uint64) & (
            2**64 - 1 if is_wide else 2**32 - 1
        )

    def _bytes(self, address, size, is_shared=False):
        number, offset = divmod(int(address), 1 << _SPACE)
        if not is_shared and not 1 <= number <= len(self.buffers):
            raise IndexError("no such buffer")
        memory = self.shared if is_shared else self.buffers[number - 1]
        if offset % size or offset + size > len(memory):
            raise IndexError("misaligned or out of bounds")
        return memory[offset : offset + size]

    def _move(self, op, operands, threads):
        if op.startswith("ld.param"):
            number = int(operands[1].rstrip("]").rsplit("_", 1)[1])
            self.registers[operands[0]] = 0 * _THREADS + ((number + 1) << _SPACE)
        elif op == "cp.async.cg.shared.global":
            for to, source in zip(*map(self._value, operands[:2]), strict=True):
                self._bytes(to, 16, is_shared=True)[:] = self._bytes(source, 16)
        elif op == "ldmatrix.sync.aligned.m8n8.x4.shared.b16":
            rows, words = self._value(operands[4]), self.shared.view(np.uint32)
            for i in range(4):
                row = rows[_THREADS // 32 * 32 + 8 * i + _THREADS % 32 // 4]
                self.registers[operands[i]] = words[row // 4 + _THREADS % 4].astype(np.uint64)
        elif op.startswith("ld."):
            size = 4 * (len(operands) - 1)
            rows = [self._bytes(x, size, "shared" in op) for x in self._value(operands[-1])]
            for name, words in zip(operands, np.array(rows).view(np.uint32).T, strict=False):
                self.registers[name] = words.astype(np.uint64)
        else:
            assert op.startswith(("st.global", "red.global.add")) and op.endswith("32"), op
            words = np.stack([self._value(x) for x in operands[1:]], 1).astype(np.uint32)
            for address, data in zip(
                self._value(operands[0])[threads], words[threads], strict=True
            ):
                target = self._bytes(address, data.nbytes)
                if op.startswith("red"):
                    target.view(np.float32)[:] += data.view(np.float32)
                else:
                    target[:] = data.view(np.uint8)
