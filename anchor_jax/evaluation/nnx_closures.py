"""Lets a function that closes over an NNX model be traced, and keeps the model whole.

Flax ties a module to the trace that made it, and `nnx.jit`, `nnx.scan` and any change of state
refuse a module from outside the current one. So the function runs on clones of the modules that it
names, which share their arrays. `nnx.jit` and `nnx.remat` empty a module before they refuse it, so
one that the function reaches in some other way is put back as it was.
"""

import contextlib
import functools
import gc
import types
from collections.abc import Callable, Iterator

import flax.errors
from flax import nnx


def call(function: Callable[..., object], *arguments: object) -> object:
    """`function(*arguments)`, inside a trace."""
    with _keeping_modules_whole(), contextlib.ExitStack() as undo:
        try:
            return _Cloner(undo).of(function)(*arguments)
        except (ValueError, flax.errors.TraceContextError) as error:
            if "different trace level" in str(error):
                error.add_note("logits is traced. In it, use nnx.clone(model) in place of model.")
            raise


@contextlib.contextmanager
def _keeping_modules_whole() -> Iterator[None]:
    """Any live module may be the one that Flax empties."""
    modules = [x for x in gc.get_objects() if nnx.Pytree in type(x).__mro__]
    saved = [(vars(module), dict(vars(module))) for module in modules]
    try:
        yield
    finally:
        for attributes, before in saved:
            if before.keys() - attributes.keys():
                attributes.clear()
                attributes.update(before)


class _Cloner:
    """Puts clones in a function's globals and closure, and its helpers', until `undo` closes."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        self._seen: set[int] = set()  # The functions that were searched, and the clones.

    def of[T](self, x: T) -> T:
        """What to use in place of `x`."""
        if id(x) in self._seen:
            return x
        other: object = x
        if isinstance(x, nnx.Module):
            other = nnx.clone(x)
            self._seen.add(id(other))
        elif isinstance(x, types.MethodType) and isinstance(x.__self__, nnx.Module):
            other = types.MethodType(x.__func__, self.of(x.__self__))
        elif isinstance(x, functools.partial):
            other = self._of_partial(x)
        elif isinstance(x, types.FunctionType):
            self._seen.add(id(x))
            self._swap_globals(x)
            self._swap_closure(x)
        return other  # type: ignore[return-value]

    def _of_partial(self, partial: functools.partial[object]) -> functools.partial[object]:
        function = self.of(partial.func)
        arguments = [self.of(x) for x in partial.args]
        keywords = {name: self.of(x) for name, x in partial.keywords.items()}
        before = [partial.func, *partial.args, *partial.keywords.values()]
        after = [function, *arguments, *keywords.values()]
        if all(old is new for old, new in zip(before, after, strict=True)):
            return partial
        return functools.partial(function, *arguments, **keywords)

    def _swap_globals(self, function: types.FunctionType) -> None:
        scope = function.__globals__
        for name in _names(function.__code__) & scope.keys():
            original = scope[name]
            if isinstance(original, types.FunctionType) and original.__globals__ is not scope:
                continue  # A library's.
            if (other := self.of(original)) is not original:
                self._undo.callback(scope.__setitem__, name, original)
                scope[name] = other

    def _swap_closure(self, function: types.FunctionType) -> None:
        for cell in function.__closure__ or ():
            if cell == types.CellType():  # Its variable has no value yet.
                continue
            original = cell.cell_contents
            if (other := self.of(original)) is not original:
                self._undo.callback(setattr, cell, "cell_contents", original)
                cell.cell_contents = other


def _names(code: types.CodeType) -> set[str]:
    """The globals that it may read, with those of the functions inside it."""
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)
