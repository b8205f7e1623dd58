"""Calls a function when the target of the compile is known, and tells it which backend serves.

Dense attention is a kernel on one target and plain XLA on another. Plain XLA has derivatives of
every order, and `vmap` and the compiler's partitioner can rewrite it, while a kernel allows none of
that. So the primitive here holds a *program*, which is traced only when it is lowered. A
transformation wraps the program, and tells it to launch no kernel directly.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax._src import dispatch
from jax._src.sharding_impls import SPMDAxisContext
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef
from jaxlib.mlir import ir

from anchor_jax import backends
from anchor_jax.op import lowering
from anchor_jax.op.sharding import varying_axes, varying_over


class Choice(NamedTuple):
    implementation: backends.Implementation  # As the caller gave it, to pass on to the op.
    backend: backends.Backend
    # Whether its methods may be called on these arrays. If not, it serves only through the op.
    is_direct: bool

    @property
    def direct(self) -> backends.Backend:
        """The best backend whose methods may be called."""
        return self.backend if self.is_direct else backends.BACKENDS["xla"]


type _Arrays = Sequence[jax.Array]
type _Program = Callable[[Choice, _Arrays], _Arrays]  # Hashable, so that compiles are shared.

_deferred = Primitive("anchor_deferred")
dispatch.prim_requires_devices_during_lowering.add(_deferred)


def call(
    function: Callable[..., object],
    implementation: backends.Implementation,
    query: jax.Array,
    *arguments: object,
) -> Sequence[jax.Array]:
    """The arrays that `function(choice, query, *arguments)` returns, in a list.

    The function must close over nothing. Its results have the same types whatever the choice.
    """
    need = _Need(implementation, query.dtype, query.shape[-1])
    if (choice := need.known_choice()) is not None:
        return jax.tree.leaves(function(choice, query, *arguments))
    leaves, tree = jax.tree.flatten((query, *arguments))
    arrays = [jnp.asarray(x) for x in leaves]
    axes = varying_axes(arrays)
    arrays = [varying_over(x, axes) for x in arrays]
    return _deferred.bind(*arrays, program=_Flat(function, tree), need=need)


class _Need(NamedTuple):
    """What the choice depends on, apart from the target."""

    implementation: backends.Implementation
    dtype: jnp.dtype
    head_dim: int

    def known_choice(self) -> Choice | None:
        """The choice, if it is the same for every target or cannot wait."""
        if isinstance(self.implementation, backends.Backend):
            can_wait = self.implementation.has_kernels and not self.implementation.has_callbacks
        else:
            names = [self.implementation] if self.implementation else backends.BACKENDS
            can_wait = any(x.has_kernels and self._fits(x) for x in map(backends.named, names))
        return None if can_wait else self.choice(backends.Target("any platform"), is_local=True)

    def choice(self, target: backends.Target, is_local: bool) -> Choice:
        if isinstance(self.implementation, backends.Backend):
            return Choice(self.implementation, self.implementation, is_local)
        name = self.implementation or backends.choose(None, self.dtype, self.head_dim, target)
        backend = backends.named(name)
        if not self._fits(backend, target):  # It was named, and the op says why it cannot serve.
            return Choice(self.implementation, backend, False)
        return Choice(self.implementation, backend.configured(target), is_local)

    def _fits(self, backend: backends.Backend, target: backends.Target | None = None) -> bool:
        return backend.objection(self.dtype, self.head_dim, target) is None


@dataclasses.dataclass(frozen=True)
class _Flat:
    """The caller's function, as a program."""

    function: Callable[..., object]
    tree: PyTreeDef

    def __call__(self, choice: Choice, arrays: _Arrays) -> _Arrays:
        return jax.tree.leaves(self.function(choice, *self.tree.unflatten(arrays)))


@dataclasses.dataclass(frozen=True)
class _Indirect:
    """The base of the transformed programs."""

    program: _Program

    def __call__(self, choice: Choice, arrays: _Arrays) -> _Arrays:
        plain = functools.partial(self.program, choice._replace(is_direct=False))
        return self.transformed(plain, arrays)

    def transformed(self, plain: Callable[[_Arrays], _Arrays], arrays: _Arrays) -> _Arrays:
        return plain(arrays)


@dataclasses.dataclass(frozen=True)
class _Mapped(_Indirect):
    axes: tuple[int | None, ...]

    def transformed(self, plain: Callable[[_Arrays], _Arrays], arrays: _Arrays) -> _Arrays:
        return jax.vmap(plain, (self.axes,))(tuple(arrays))


@dataclasses.dataclass(frozen=True)
class _Tangents(_Indirect):
    """Takes the program's inputs, then the tangents of those at `places`."""

    places: tuple[int, ...]

    def transformed(self, plain: Callable[[_Arrays], _Arrays], arrays: _Arrays) -> _Arrays:
        primals = arrays[: -len(self.places)]
        tangents = arrays[-len(self.places) :]

        def of_moving(*moving: jax.Array) -> _Arrays:
            given = dict(enumerate(primals)) | dict(zip(self.places, moving, strict=True))
            return plain(list(given.values()))

        return jax.jvp(of_moving, [primals[i] for i in self.places], list(tangents))[1]


@dataclasses.dataclass(frozen=True)
class _Transposed(_Indirect):
    """Of a program that is linear in some inputs. Takes the others, then the cotangents."""

    # For each input: its type if it is one of those, or else None.
    linear: tuple[ShapedArray | None, ...]

    def transformed(self, plain: Callable[[_Arrays], _Arrays], arrays: _Arrays) -> _Arrays:
        count = sum(x is None for x in self.linear)

        def of_linear(*linear: jax.Array) -> _Arrays:
            others = iter(arrays[:count])
            given = iter(linear)
            return list(plain([next(others if x is None else given) for x in self.linear]))

        # All the arrays vary alike over a `shard_map`, until lowering forgets that.
        varying = jax.typeof(arrays[0]).manual_axis_type
        types = [x.update(manual_axis_type=varying) for x in self.linear if x is not None]
        return jax.linear_transpose(of_linear, *types)(list(arrays[count:]))


def _jvp(
    primals: _Arrays, tangents: Sequence[jax.Array | ad.Zero], *, program: _Program, need: _Need
) -> tuple[_Arrays, _Arrays]:
    places = tuple(i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero))
    moving = (tangents[i] for i in places)
    return (
        _deferred.bind(*primals, program=_Indirect(program), need=need),
        _deferred.bind(*primals, *moving, program=_Tangents(program, places), need=need),
    )


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero],
    *inputs: jax.Array | ad.UndefinedPrimal,
    program: _Program,
    need: _Need,
) -> list[jax.Array | None]:
    linear = tuple(x.aval if isinstance(x, ad.UndefinedPrimal) else None for x in inputs)
    others = [x for x in inputs if not isinstance(x, ad.UndefinedPrimal)]
    cotangents = [ad.instantiate_zeros(x) for x in cotangents]
    program = _Transposed(program, linear)
    found = iter(_deferred.bind(*others, *cotangents, program=program, need=need))
    return [None if x is None else next(found) for x in linear]


def _batch(
    arrays: _Arrays, axes: Sequence[int | None], *, program: _Program, need: _Need
) -> tuple[_Arrays, list[int]]:
    results = _deferred.bind(*arrays, program=_Mapped(program, tuple(axes)), need=need)
    return results, [0] * len(results)


def _result_types(*types: ShapedArray, program: _Program, need: _Need) -> Sequence[AbstractValue]:
    portable = Choice(need.implementation, backends.BACKENDS["xla"], False)
    function = lowering.in_32_bits(functools.partial(program, portable))
    return jax.make_jaxpr(function)(*types).out_avals


def _is_local(context: mlir.LoweringRuleContext) -> bool:
    """Whether each device has whole arrays, so that nothing is left for a partitioner to split."""
    devices = context.module_context.axis_context
    if isinstance(devices, SPMDAxisContext):
        return devices.manual_axes == frozenset(devices.mesh.axis_names)
    return (
        getattr(devices, "num_devices", None) == 1 and not lowering.mesh_of(context).explicit_axes
    )


def _lower(
    platform: str,
    context: mlir.LoweringRuleContext,
    *operands: ir.Value,
    program: _Program,
    need: _Need,
) -> Sequence[ir.Value]:
    target = lowering.target_of(platform, context)
    choice = need.choice(target, _is_local(context))
    return lowering.lower(functools.partial(program, choice), target, context, operands)


_deferred.multiple_results = True
_deferred.def_impl(functools.partial(dispatch.apply_primitive, _deferred))
_deferred.def_abstract_eval(_result_types)
ad.primitive_jvps[_deferred] = _jvp
ad.primitive_transposes[_deferred] = _transpose
batching.primitive_batchers[_deferred] = _batch
lowering.register(_deferred, _lower)
