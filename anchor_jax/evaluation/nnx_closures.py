"""Lets a function that closes over an NNX model be traced.

Flax ties a module to the trace that made it, and `nnx.jit`, `nnx.scan` and any change of state
refuse a module from outside the current one. So such a function is run on copies of its modules,
which share their arrays. The user's own stay as they were.
"""

import functools
import types
from collections.abc import Callable

import flax.errors
from flax import nnx


def call(function: Callable[..., object], *arguments: object) -> object:
    """`function(*arguments)`, inside a trace."""
    try:
        return function(*arguments)
    except (ValueError, flax.errors.TraceContextError) as error:
        if "different trace level" not in str(error):
            raise
    try:
        return _with_copies(function)(*arguments)
    except (ValueError, flax.errors.TraceContextError) as error:
        if "different trace level" in str(error):
            error.add_note("logits is traced. Inside it, use nnx.clone(model) in place of model.")
        raise


def _with_copies(function: Callable[..., object]) -> Callable[..., object]:
    """It finds the modules that `function` itself names or holds, and looks no deeper."""
    if isinstance(function, types.MethodType):
        return types.MethodType(function.__func__, _copy(function.__self__))
    if isinstance(function, functools.partial):
        keywords = {name: _copy(x) for name, x in function.keywords.items()}
        return functools.partial(
            _with_copies(function.func), *map(_copy, function.args), **keywords
        )
    if not isinstance(function, types.FunctionType):
        return _copy(function)

    named = function.__globals__.keys() & function.__code__.co_names
    copies = {name: _copy(function.__globals__[name]) for name in named}
    cells = tuple(types.CellType(_copy(cell.cell_contents)) for cell in function.__closure__ or ())
    other = types.FunctionType(function.__code__, function.__globals__ | copies, closure=cells)
    other.__defaults__ = tuple(map(_copy, function.__defaults__ or ()))
    other.__kwdefaults__ = function.__kwdefaults__
    return other


def _copy[T](x: T) -> T:
    return nnx.clone(x) if isinstance(x, nnx.Module) else x
