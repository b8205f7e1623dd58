"""Runs a kernel's thread blocks one after another, and their warps in a random order.

A *handler* takes a warp and an instruction, and returns a function of no arguments that executes
it. That function may return a test, and the warp then sleeps until the test is true.
"""

import collections
import functools
import itertools
import random

import ml_dtypes
import numpy as np

from tests.executor.memory import SHARED_BASE, Clock, Global, Shared
from tests.executor.program import Fault, Program, Unsupported

LANES = np.arange(32)
_FLOATS = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}
_HANDLERS = {}


def handles(*prefixes, modifiers="", guarded=False, blocks=False):
    """Registers a handler for the instructions whose names start with one of `prefixes`.

    Args:
        modifiers: All that may follow the prefix, types apart. Any other is refused, not ignored.
        guarded: The handler obeys `warp.guard(instruction)` itself, lane by lane.
        blocks: Other warps may run after it.
    """

    def register(handler):
        for prefix in prefixes:
            _HANDLERS[prefix] = (handler, set(modifiers.split()), guarded, blocks)
        return handler

    return register


@functools.cache
def dtype_of(name):
    """The NumPy type of a PTX type; None for any other word."""
    if name == "pred":
        return np.dtype(bool)
    if name in _FLOATS:
        return np.dtype(_FLOATS[name])
    if name[0] in "bus" and name[1:] in ("8", "16", "32", "64"):
        return np.dtype(f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}")
    return None


@functools.cache
def _handler_of(name):
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        if entry := _HANDLERS.get(".".join(parts[:length])):
            unknown = [x for x in parts[length:] if x not in entry[1] and not dtype_of(x)]
            if not unknown:
                return entry
            raise Unsupported(
                f"the executor does not know .{unknown[0]} in {name}; teach it to "
                f"{entry[0].__module__}.{entry[0].__name__}"
            )
    raise Unsupported(
        f"the executor does not know {name}; add a function with "
        f'@handles("{parts[0]}") in tests/executor'
    )


class Warp:
    """32 threads in lockstep. A register is a row of 32 values in the file of its width."""

    def __init__(self, machine, number):
        self.machine, self.number = machine, number
        self.files = {
            size: np.zeros((count, 32), f"u{size}") for size, count in machine.file_sizes.items()
        }
        self.special = {f"%{x}.{d}": np.zeros(32, "u4") for x in ("tid", "ctaid") for d in "xyz"}
        self.special["%tid.x"][:] = 32 * number + LANES
        self.special["%laneid"] = LANES.astype("u4")
        self._runs, self._values = {}, {}

    def start(self, block):
        self.block, self.pc = block, 0
        for size, file in self.files.items():
            file[...] = 0 if size == 1 else np.iinfo(file.dtype).max  # NaN, and no valid address.
        for axis, index in zip("xyz", block.index, strict=True):
            self.special[f"%ctaid.{axis}"][:] = index
        self.clock = Clock(len(self.machine.warps))
        self.clock.seen[self.number] = 1
        self.copier = len(self.machine.warps) + self.number  # The agent of this warp's copies.
        self.copies = self.landed = 0  # How many it has started, and how many it has waited for.
        self.copy_groups = []
        self.wgmmas = None
        self.registers = self.machine.kernel.registers

    @property
    def time(self):
        return self.clock.seen[self.number]

    def release(self, clock):
        """Tells `clock` all that this warp knows to be over."""
        clock.join(self.clock)
        # Only here, since a thread waits for its own copies and not for the other lanes'.
        clock.seen[self.copier] = max(clock.seen[self.copier], self.landed)
        self.clock.seen[self.number] += 1

    def value(self, operand, kind):
        """A live view of a register, or a constant, as 32 values of the PTX type `kind`."""
        if (view := self._values.get((operand, kind))) is None:
            view = self._values[operand, kind] = self._view(operand, kind)
        return view

    def _view(self, operand, kind):
        dtype = dtype_of(kind)
        if operand in self.machine.places:
            size, row = self.machine.places[operand]
            register = self.files[size][row]
        elif operand in self.special:
            register = self.special[operand]
        else:
            return _constant(operand, kind)
        if register.itemsize < dtype.itemsize:
            raise Unsupported(f"{operand} is narrower than {kind}")
        if register.itemsize == dtype.itemsize:
            return register.view(dtype)
        return register.view(dtype)[:: register.itemsize // dtype.itemsize]

    def whole(self, operand):
        """A register at its own width, for the instructions that extend what they write."""
        size, row = self.machine.places[operand]
        return self.files[size][row]

    def rows(self, operands):
        """Where 32-bit registers lie in `files[4]`."""
        return np.array([self.machine.places[x][1] for x in operands])

    def address(self, operand):
        """A function that gives each lane's `[register + offset]`."""
        base, _, offset = operand[1:-1].partition("+")
        offset = int(offset or "0", 0)
        if base not in self.machine.places:
            return functools.partial(np.add, _constant(base, "s64"), offset)
        register = self.whole(base)
        return functools.partial(np.add, register.view(f"i{register.itemsize}"), np.int64(offset))

    def guard(self, instruction):
        """A function that gives the lanes that execute `instruction`."""
        if instruction.guard is None:
            return lambda: LANES
        predicate = self.value(instruction.guard.lstrip("!"), "pred")
        if instruction.guard.startswith("!"):
            return lambda: (~predicate).nonzero()[0]
        return lambda: predicate.nonzero()[0]

    def advance(self):
        """Runs until the warp sleeps, which returns its test, or ends, which returns None."""
        while self.pc is not None:
            first = self.pc
            steps = self._runs.get(first) or self._runs.setdefault(first, self._bind(first))
            self.machine.visits[first, len(steps)] += 1
            self.pc += len(steps)
            try:
                for step in steps:
                    test = step()
            except Fault as fault:
                instruction = self.machine.program.code[first + steps.index(step)]
                raise Fault(f"warp {self.number}, `{instruction}`: {fault}") from None
            if callable(test):
                return test
        return None

    def _bind(self, first):
        """The instructions from `first` to the next that may jump or sleep."""
        steps = []
        for instruction in self.machine.program.code[first:]:
            handler, _, guarded, blocks = _handler_of(instruction.name)
            step = handler(self, instruction)
            if instruction.guard is not None and not guarded:
                step = functools.partial(_all_or_none, step, self.guard(instruction), instruction)
            steps.append(step)
            if blocks:
                break
        return steps


def _all_or_none(step, guard, instruction):
    count = len(guard())
    if 0 < count < 32:
        raise Unsupported(f"the lanes of a warp diverge at `{instruction}`; predicate it instead")
    return step() if count else None


@functools.cache
def _constant(text, kind):
    if "shmem" in text:
        bits = SHARED_BASE
    else:
        bits = int(text[2:], 16) if text[:2] == "0f" else int(text.rstrip("U"), 0)
    dtype = dtype_of(kind)
    if kind == "pred":
        return np.full(32, bits != 0)
    return np.full(32, bits % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)


class ThreadBlock:
    def __init__(self, machine, index):
        self.index = index
        self.shared = Shared(machine.kernel.shared_bytes, len(machine.warps))
        self.barriers, self.mbarriers = {}, {}
        self.spare_registers = 0


class Machine:
    """One kernel, ready to launch."""

    def __init__(self, kernel):
        self.kernel, self.program = kernel, Program(kernel.ptx)
        for instruction in self.program.code:  # Also those that no test reaches.
            _handler_of(instruction.name)
        self.places, self.file_sizes = {}, collections.Counter()
        for name, kind in self.program.types.items():
            size = dtype_of(kind).itemsize
            self.places[name] = size, self.file_sizes[size]
            self.file_sizes[size] += 1
        self.warps = [Warp(self, number) for number in range(kernel.threads // 32)]

    def launch(self, buffers, seed=0):
        """Runs the grid on NumPy arrays, in place.

        Returns counts: of what the handlers tally, and of each instruction, once for a warp.
        """
        self.memory, self.random = Global(buffers), random.Random(seed)
        self.counts, self.visits = collections.Counter(launches=1), collections.Counter()
        indices = list(itertools.product(*map(range, self.kernel.grid)))
        self.random.shuffle(indices)
        with np.errstate(all="ignore"):
            for index in indices:
                try:
                    self._run(ThreadBlock(self, index))
                except Fault as fault:
                    raise Fault(f"{self.kernel.name}, thread block {index}, {fault}") from None
        for (first, length), visits in self.visits.items():
            self.counts["instructions"] += length * visits
            for instruction in self.program.code[first : first + length]:
                self.counts[instruction.name] += visits
        return self.counts

    def _run(self, block):
        for warp in self.warps:
            warp.start(block)
        # Very unequal speeds, so that some warps run as far ahead as the barriers let them.
        speeds = {warp: self.random.random() ** 3 + 0.01 for warp in self.warps}
        tests = dict.fromkeys(self.warps, always)
        while tests:
            if not (ready := [warp for warp, test in tests.items() if test()]):
                stuck = (f"{x.number} at `{self.program.code[x.pc - 1]}`" for x in tests)
                raise Fault(f"deadlock: warps {', '.join(stuck)}")
            (warp,) = self.random.choices(ready, [speeds[x] for x in ready])
            tests[warp] = warp.advance()
            if tests[warp] is None:
                del tests[warp]


def always():
    return True


@handles("bra", modifiers="uni", blocks=True)
def branch(warp, instruction):
    target = warp.machine.program.labels[instruction.operands[0]]
    return functools.partial(setattr, warp, "pc", target)


@handles("ret", blocks=True)
def end(warp, _):
    def step():
        if warp.copies > max(warp.landed, warp.clock.seen[warp.copier]):
            raise Fault("ends while its copies may be in flight")
        warp.pc = None

    return step
