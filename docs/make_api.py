"""Writes `docs/api.md` from the docstrings of the public names: python -m docs.make_api

Signatures are read from the source as it is written, so the page does not depend on how a version
of Python or JAX prints a type.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
MODULES = (
    "anchor_jax",
    "anchor_jax.models",
    "anchor_jax.evaluation",
    "anchor_jax.evaluation.harness",
    "anchor_jax.testing",
    "anchor_jax.tuning",
)
# Classes whose constructors are not public: the library, or a class method, makes them.
_NO_CONSTRUCTOR = {"Calibration", "Generation", "KVCache", "Quantized", "Stripes", "Tokenizer"}
# Classes of which only these members are public. The harness calls `HarnessModel`'s.
_ONLY_MEMBERS = {"LlamaConfig": {"from_dict", "to_dict", "stop_tokens"}, "HarnessModel": set()}
_INTRODUCTION = """\
# API reference

Every public name. `python -m docs.make_api` writes this page from the docstrings, so edit those.
The letters in a shape are those of [the glossary](internals.md#glossary).
"""
_WIDTH = 100
# Docstring sections whose entries are `name: meaning`, and the title of their first column.
_TABLES = {"Args:": "Argument", "Attributes:": "Attribute", "Raises:": "Raises"}


@dataclasses.dataclass(frozen=True)
class Entry:
    """A function or a class; or a class's method or property."""

    name: str  # As `Llama.prefill`.
    signature: str  # Empty for a property, and for a class that only the library makes.
    docstring: str

    @property
    def is_member(self) -> bool:
        return "." in self.name


def entries_of(module_name: str) -> Iterator[Entry]:
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            yield Entry(name, _constructor(value), _docstring(value))
            yield from _members(value)
        else:
            yield Entry(name, _signature(name, value), _docstring(value))


def _members(cls: type) -> Iterator[Entry]:
    """Public methods and properties, also those of the library's own base classes."""
    members: dict[str, object] = {}
    for owner in cls.__mro__:
        if owner.__module__.startswith("anchor_jax."):
            members |= {name: x for name, x in vars(owner).items() if name not in members}
    for name, member in members.items():
        is_private = name.startswith("_") and name != "__call__"
        if is_private or name not in _ONLY_MEMBERS.get(cls.__name__, members):
            continue
        full_name = f"{cls.__name__}.{name}"
        if isinstance(member, property) and member.fget:
            yield Entry(full_name, "", _docstring(member.fget))
        elif isinstance(member, functools.cached_property):
            yield Entry(full_name, "", _docstring(member.func))
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            function = getattr(cls, name)
            yield Entry(full_name, _signature(full_name, function), _docstring(function))


def _definition(value: Callable[..., object]) -> ast.FunctionDef | ast.ClassDef:
    definition = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    assert isinstance(definition, ast.FunctionDef | ast.ClassDef)
    return definition


def _docstring(value: Callable[..., object]) -> str:
    """`inspect.getdoc` would move an example to the margin, if nothing follows it."""
    written = ast.get_docstring(_definition(value), clean=False) or ""
    return "\n".join(line.removeprefix("    ") for line in written.splitlines()).strip()


def _signature(name: str, function: Callable[..., object]) -> str:
    definition = _definition(function)
    assert isinstance(definition, ast.FunctionDef)
    arguments = definition.args
    positional = arguments.posonlyargs + arguments.args
    defaults: list[ast.expr | None] = [None] * (len(positional) - len(arguments.defaults))
    defaults += arguments.defaults

    parameters = [
        _parameter(argument, default)
        for argument, default in zip(positional, defaults, strict=True)
        if argument.arg not in ("self", "cls")
    ]
    if arguments.posonlyargs:
        parameters.insert(len(parameters) - len(arguments.args), "/")
    if arguments.vararg:
        parameters.append("*" + ast.unparse(arguments.vararg))
    elif arguments.kwonlyargs:
        parameters.append("*")
    parameters += map(_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append("**" + ast.unparse(arguments.kwarg))

    returns = ast.unparse(definition.returns).strip("'") if definition.returns else "None"
    return _call(name, parameters, "" if returns == "None" else f" -> {returns}")


def _parameter(argument: ast.arg, default: ast.expr | None) -> str:
    return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")


def _constructor(cls: type) -> str:
    if cls.__name__ in _NO_CONSTRUCTOR:
        return ""
    if not dataclasses.is_dataclass(cls) and not issubclass(cls, tuple):
        return _signature(cls.__name__, inspect.getattr_static(cls, "__init__"))
    declared = [ast.unparse(x) for x in _definition(cls).body if isinstance(x, ast.AnnAssign)]
    fields = [field for field in declared if not field.startswith("_")]
    is_keyword_only = dataclasses.is_dataclass(cls) and dataclasses.fields(cls)[0].kw_only
    return _call(cls.__name__, ["*", *fields] if is_keyword_only else fields, "")


def _call(name: str, parameters: list[str], result: str) -> str:
    """On one line if that fits, and otherwise with a line for each parameter."""
    line = f"{name}({', '.join(parameters)}){result}"
    if len(line) <= _WIDTH:
        return line
    return f"{name}(\n" + "".join(f"    {x},\n" for x in parameters) + f"){result}"


def markdown(docstring: str) -> str:
    """An indented block is an example, and a section of arguments is a table."""
    blocks = []
    # A block is a paragraph at the margin, and any indented lines under it.
    for text, indented in re.findall(r"((?:\S.*\n)+)((?:(?: .*)?\n)*)", docstring + "\n"):
        title = text.strip()
        body = textwrap.dedent(indented).strip()
        if title in _TABLES:
            blocks.append(_table(_TABLES[title], body))
        elif title in ("Returns:", "Yields:"):
            blocks.append(f"**{title}** {body}")
        else:
            blocks += [title, f"```py\n{body}\n```"] if body else [title]
    return "\n\n".join(blocks)


def _table(title: str, body: str) -> str:
    lines = [f"| {title} | |", "|---|---|"]
    for entry in re.split(r"\n(?=\S)", body):  # An entry's further lines are indented.
        names, meaning = " ".join(entry.split()).replace("|", r"\|").split(": ", 1)
        quoted = ", ".join(f"`{name}`" for name in names.split(", "))
        lines.append(f"| {quoted} | {meaning} |")
    return "\n".join(lines)


def page() -> str:
    contents = ["| Module | Names |", "|---|---|"]
    sections = []
    described: set[str] = set()  # A name that two modules export is described under the first.
    for module_name in MODULES:
        entries = list(entries_of(module_name))
        links = [f"[`{x.name}`](#{x.name.lower()})" for x in entries if not x.is_member]
        contents.append(f"| `{module_name}` | {', '.join(links)} |")
        sections.append(f"## `{module_name}`")
        for entry in entries:
            if entry.name in described:
                continue
            described.add(entry.name)
            sections.append(f"{'####' if entry.is_member else '###'} `{entry.name}`")
            if entry.signature:
                sections.append(f"```py\n{entry.signature}\n```")
            sections.append(markdown(entry.docstring))
    return "\n\n".join([_INTRODUCTION.strip(), "\n".join(contents), *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
