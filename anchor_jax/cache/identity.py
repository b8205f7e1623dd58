"""What the contents of a cache depend on, read off the module that fills it."""

import dataclasses
import functools
import hashlib
import inspect
import numbers
import re
import types
from collections.abc import Iterator, Mapping, Set

import jax
import numpy as np

from anchor_jax.system import tensors

# How a module rounds, and the mode that it is in, are no part of what it is.
_IGNORED = ("implementation", "precision", "deterministic", "use_running_average", "decode")
_PLACEMENTS = (jax.sharding.Mesh, jax.sharding.Sharding, jax.P, jax.Device)
_FLAX_BOOKKEEPING = "_pytree__"


def weights_of(module: object) -> str:
    """A hash of its arrays, less the state of its random numbers, which moves with each draw."""
    leaves = _leaves(module)
    arrays = [x for x in leaves if isinstance(x, jax.Array | np.ndarray)]
    if not arrays or len(arrays) < len(leaves):
        raise TypeError(
            f"model must be the module that fills the cache, got {type(module).__name__}"
        )
    return tensors.digest(arrays)


def settings_of(module: object) -> dict[str, str]:
    """A hash of each static value in it, by its place, such as `model.blocks.0.rope_theta`.

    They are hashes because a user's module may hold any text, and a cache's file may be shared.
    """
    weights = frozenset(map(id, _leaves(module)))
    return {
        place: hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
        for place, text in _settings(module, "model", weights)
    }


def _leaves(module: object) -> list[object]:
    from flax import nnx  # `import anchor_jax` does not load Flax.

    def is_random(x: object) -> bool:
        return isinstance(x, nnx.RngState)

    return [x for x in jax.tree.leaves(module, is_leaf=is_random) if not is_random(x)]


def _settings(node: object, place: str, known: Set[int]) -> Iterator[tuple[str, str]]:
    """`known` has the ids of the weights, and of all that holds `node`."""
    if node is None or isinstance(node, _PLACEMENTS) or id(node) in known:
        return
    if hasattr(node, "_identity"):  # A `Llama` within a user's module.
        yield from ((f"{place}.{name}", x) for name, x in node._identity().items())
    elif (parts := _parts(node)) is None:
        yield place, _text(node)
    else:
        yield place, getattr(node, "__name__", type(node).__name__)
        known = known | {id(node)}
        for name, part in parts.items():
            yield from _settings(part, f"{place}.{name}", known)


def _parts(node: object) -> Mapping[str, object] | None:
    """What a module, a container or a function holds. None for a value that is one setting."""
    from flax import nnx

    if isinstance(node, nnx.Variable):
        return {} if isinstance(node, nnx.RngState) else {"value": node.get_value()}
    if isinstance(node, nnx.Pytree):
        return _attributes(node)
    if isinstance(node, Mapping | list | tuple):
        items = dict(node.items() if isinstance(node, Mapping) else enumerate(node))
        is_data = all(isinstance(x, str | numbers.Number) for x in jax.tree.leaves(items))
        return None if is_data else {str(name): x for name, x in items.items()}
    if isinstance(node, functools.partial):
        return {"func": node.func, "args": node.args, **node.keywords}
    if isinstance(node, types.MethodType):
        return {"self": node.__self__}
    if isinstance(node, types.FunctionType) and "<" in node.__qualname__:  # A lambda, or nested.
        return {"defaults": node.__defaults__, **inspect.getclosurevars(node).nonlocals}
    if type(node).__module__.startswith("anchor_jax."):  # A config prints the defaults that apply.
        return None
    is_record = dataclasses.is_dataclass(type(node)) or type(node).__repr__ is object.__repr__
    return _attributes(node) if is_record else None


def _attributes(node: object) -> dict[str, object]:
    found = dict(getattr(node, "__dict__", {}))
    if dataclasses.is_dataclass(node):  # It may have slots.
        found |= {x.name: getattr(node, x.name, None) for x in dataclasses.fields(node)}
    return {
        name: x
        for name, x in found.items()
        if name not in _IGNORED and not name.startswith(_FLAX_BOOKKEEPING)
    }


def _text(value: object) -> str:
    """The same in every process, and for each spelling of a number or a dtype."""
    if isinstance(value, jax.Array | np.ndarray):
        return tensors.digest([value])
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if isinstance(value, str | np.dtype):
        return str(value)
    if isinstance(value, Mapping | Set):
        return str(sorted(map(_text, value.items() if isinstance(value, Mapping) else value)))
    if isinstance(value, list | tuple):
        return str(list(map(_text, value)))
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))
