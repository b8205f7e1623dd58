"""A compiled kernel, and its PTX as a list of instructions."""

import dataclasses
import functools
import itertools
import re


class Fault(AssertionError):
    """The kernel did something whose result a GPU does not define."""


class Unsupported(NotImplementedError):
    """The kernel may be right, but the executor cannot tell."""


@dataclasses.dataclass(frozen=True)
class Instruction:
    """`@guard name operands`. An operand is a string, or a tuple of them for `{a, b}`."""

    name: str
    operands: tuple
    guard: str | None

    @functools.cached_property
    def parts(self):
        return self.name.split(".")

    @functools.cached_property
    def type(self):
        return self.parts[-1]

    def __str__(self):
        short = (x if isinstance(x, str) else f"{{{x[0]}, ...}}" for x in self.operands)
        return f"{self.name} {', '.join(short)}"


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    ptx: str
    buffers: tuple[int, ...]  # For each parameter, which of the launch's buffers it points to.
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    registers: int  # For each thread, as ptxas allotted them.
    spilled_bytes: int


_STATEMENT = re.compile(r"\s*(?:([{}])|([$\w]+):(?!:)|([^;]+);)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^\s,|]+")
_NAME = re.compile(r"[%$\w]+")


class Program:
    """`code` is the instructions, `labels` their indices, and `types` every register's type."""

    def __init__(self, ptx):
        body = ptx[ptx.index("{", ptx.index(".entry")) : ptx.index("$L__func_end0")]
        self.code, self.labels, self.types = [], {}, {}
        statements = _STATEMENT.findall(re.sub(r"//.*|\.loc\s.*", "", body))
        # Inline assembly reuses its names in scopes of its own, so each gets its scope's number.
        numbers, scopes, scoped = itertools.count(), [], []
        for brace, label, text in statements:
            if brace == "{":
                scopes.append((next(numbers), {}))
            elif brace == "}":
                scopes.pop()
            elif label:
                self.labels[self._declare(label, scopes)] = len(scoped)
            elif text.startswith(".reg"):
                self._declare_registers(text, scopes)
            elif not text.startswith("."):
                scoped.append((text, scopes[1:]))
        self.code = [self._parse(text, inner) for text, inner in scoped]

    def _declare(self, name, scopes):
        number, names = scopes[-1]
        return names.setdefault(name, f"{name}_in_{number}" if number else name)

    def _declare_registers(self, text, scopes):
        _, kind, names = text.split(None, 2)
        for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", names):
            for each in [f"{name}{i}" for i in range(int(count))] if count else [name]:
                self.types[self._declare(each, scopes)] = kind[1:]

    def _parse(self, text, scopes):
        if renamed := {old: new for _, names in scopes for old, new in names.items()}:
            text = _NAME.sub(lambda match: renamed.get(match[0], match[0]), text)
        guard, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)(.*)", text, re.DOTALL).groups()
        operands = (
            tuple(re.findall(r"[^\s,{}]+", x)) if x[0] == "{" else x for x in _OPERAND.findall(rest)
        )
        return Instruction(name, tuple(operands), guard)
