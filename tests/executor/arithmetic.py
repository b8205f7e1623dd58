"""Instructions that compute in registers. Approximate ones are exact here."""

import functools

import numpy as np

from tests.executor.machine import LANES, dtype_of, handles
from tests.executor.program import Unsupported

_FLOAT = "rn ftz approx full f32x2"
_PLAIN = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "ex2": np.exp2,
    "lg2": np.log2,
    "mul": np.multiply,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rcp": np.reciprocal,
    "rem": np.fmod,
    "sub": np.subtract,
    "tanh": np.tanh,
    "xor": np.bitwise_xor,
}
_TESTS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    # These are also true of a NaN.
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
}


def _values(warp, instruction):
    if instruction.type == "f32x2":  # Blackwell's, on two floats in a 64-bit register.
        return [warp.value(x, "b64").view(np.float32) for x in instruction.operands]
    return [warp.value(x, instruction.type) for x in instruction.operands]


def _assign(out, function, *arguments):
    def step():
        out[...] = function(*arguments)

    return step


@handles(*_PLAIN, modifiers=f"lo {_FLOAT}")
def plain(warp, instruction):
    out, *arguments = _values(warp, instruction)
    return functools.partial(_PLAIN[instruction.parts[0]], *arguments, out)


@handles("max", "min", modifiers="NaN ftz")
def extreme(warp, instruction):
    out, *arguments = _values(warp, instruction)
    name = instruction.parts[0]
    function = getattr(np, f"{name}imum" if "NaN" in instruction.parts else f"f{name}")
    return _assign(out, functools.reduce, function, arguments)


@handles("fma", "mad.lo", modifiers=_FLOAT)
def multiply_add(warp, instruction):
    out, a, b, c = _values(warp, instruction)
    product = np.float64 if instruction.parts[0] == "fma" else out.dtype  # Rounds only once.
    return _assign(out, lambda: np.multiply(a, b, dtype=product) + c)


@handles("mul.wide", "mad.wide")
def multiply_wide(warp, instruction):
    wide = f"{instruction.type[0]}{2 * int(instruction.type[1:])}"
    out, a, b, c = (*instruction.operands, "0")[:4]
    a, b = (warp.value(x, instruction.type) for x in (a, b))
    out, c = (warp.value(x, wide) for x in (out, c))
    return _assign(out, lambda: np.multiply(a, b, dtype=out.dtype) + c)


@handles("mul.hi")
def multiply_high(warp, instruction):
    out, a, b = _values(warp, instruction)
    return _assign(out, lambda: a.astype(object) * b.astype(object) >> 8 * out.itemsize)


@handles("shl", "shr")
def shift(warp, instruction):
    out, a = (warp.value(x, instruction.type) for x in instruction.operands[:2])
    count = warp.value(instruction.operands[2], "u32")
    function = np.left_shift if instruction.parts[0] == "shl" else np.right_shift
    return _assign(out, lambda: function(a, np.minimum(count, 64).astype(a.dtype)))


@handles("bfe.u32", "bfe.u64")
def extract_bits(warp, instruction):
    out, a = (warp.value(x, instruction.type) for x in instruction.operands[:2])
    first, count = map(int, instruction.operands[2:])
    return _assign(out, lambda: a >> first & (1 << count) - 1)


@handles("prmt")
def permute_bytes(warp, instruction):
    out, a, b, selectors = _values(warp, instruction)

    def permuted():
        nibbles = selectors[:, None] >> np.arange(0, 16, 4)
        picked = np.stack([a, b], 1).view(np.int8)[LANES[:, None], nibbles & 7]
        return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0]

    return _assign(out, permuted)


@handles("selp")
def select(warp, instruction):
    out, a, b = (warp.value(x, instruction.type) for x in instruction.operands[:3])
    return _assign(out, np.where, warp.value(instruction.operands[3], "pred"), a, b)


@handles("setp", modifiers=f"{' '.join(_TESTS)} and or xor ftz")
def compare(warp, instruction):
    out, a, b, *other = instruction.operands
    a, b = (warp.value(x, instruction.type) for x in (a, b))
    out, test = warp.value(out, "pred"), _TESTS[instruction.parts[1]]
    if not other:
        return _assign(out, test, a, b)
    combine, is_negated = _PLAIN[instruction.parts[2]], other[0].startswith("!")
    predicate = warp.value(other[0].lstrip("!"), "pred")
    return _assign(out, lambda: combine(test(a, b), predicate ^ is_negated))


@handles("mov", "cvta.to.global", "cvta.global")
def move(warp, instruction):
    """Also packs `{low, high}` into a register, and unpacks it."""
    out, source = instruction.operands
    if isinstance(out, str) and isinstance(source, str):
        return functools.partial(np.copyto, *_values(warp, instruction))
    is_packing = isinstance(out, str)
    packed, pieces = (out, source) if is_packing else (source, out)
    kind = f"b{int(instruction.type[1:]) // len(pieces)}"
    columns = warp.value(packed, instruction.type).view(dtype_of(kind)).reshape(32, -1).T
    pairs = [(a, warp.value(b, kind)) for a, b in zip(columns, pieces, strict=True) if b != "_"]

    def step():
        for pair in pairs:
            np.copyto(*(pair if is_packing else pair[::-1]))

    return step


@handles("cvt", modifiers="rn rzi ftz bf16x2 f16x2")
def convert(warp, instruction):
    to, (out, *sources) = instruction.parts[-2], instruction.operands
    sources = [warp.value(x, instruction.type) for x in sources]
    if to.endswith("x2"):
        halves = warp.whole(out).view(dtype_of(to[:-2]))

        def step():
            halves[1::2], halves[::2] = sources

        return step
    if warp.whole(out).itemsize != dtype_of(to).itemsize:
        raise Unsupported(f"`{instruction}` writes part of a register")
    out, (source,) = warp.value(out, to), sources
    if "rzi" in instruction.parts:  # Saturates, and takes NaN to zero.
        low, high = np.iinfo(out.dtype).min, np.iinfo(out.dtype).max
        return _assign(out, lambda: np.nan_to_num(source.astype(np.float64)).clip(low, high))
    return functools.partial(np.copyto, out, source, "unsafe")


@handles("shfl.sync.bfly", "shfl.sync.idx")
def shuffle(warp, instruction):
    out, source, lane = (warp.value(x, "b32") for x in instruction.operands[:3])
    if instruction.operands[3:] != ("31", "-1"):
        raise Unsupported(f"`{instruction}` shuffles part of a warp")
    mine = LANES * (instruction.parts[2] == "bfly")
    return _assign(out, lambda: source[(mine ^ lane) & 31])


@handles("elect.sync")
def elect(warp, instruction):
    return functools.partial(np.copyto, warp.value(instruction.operands[1], "pred"), LANES == 0)


@handles("vote.sync.any", "vote.sync.all")
def vote(warp, instruction):
    out, votes = (warp.value(x, "pred") for x in instruction.operands[:2])
    return _assign(out, getattr(np, instruction.parts[2]), votes)
