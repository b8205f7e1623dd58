"""The op as a JAX primitive, so that its backend is picked when the target is known.

Tracing cannot know whether the program will be compiled for a CPU, an A100 or an H100. Lowering
does, and traces only the backend that it picks. So `run` only records a task's arrays, and
`_lower` later rebuilds the task and gives it to `Backend.answer`.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, NoReturn, overload

import jax
import jax.numpy as jnp
from jax._src import dispatch
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike
from jaxlib.mlir import ir

from anchor_jax import backends
from anchor_jax.backends import Implementation
from anchor_jax.backends.tasks import (
    Answer,
    Attend,
    Attended,
    Backward,
    Gradients,
    Plan,
    Select,
    Task,
)
from anchor_jax.core.geometry import ceil_div
from anchor_jax.op import cache_key, lowering, sequence, sharding
from anchor_jax.pallas_kernels.blocks import WORD

_local = Primitive("anchor_attention")
# The same, where the compiler may split the work. It asks for the devices, to tell it how.
_splittable = Primitive("anchor_attention_splittable")
dispatch.prim_requires_devices_during_lowering.add(_splittable)


class _Choice(NamedTuple):
    target: backends.Target
    backend: backends.Backend


@overload
def run(task: Select, plan: Plan, implementation: Implementation) -> jax.Array: ...
@overload
def run(task: Attend, plan: Plan, implementation: Implementation) -> Attended: ...
@overload
def run(task: Backward, plan: Plan, implementation: Implementation) -> Gradients: ...
def run(task: Task, plan: Plan, implementation: Implementation) -> Answer:
    """The task's answer, wherever its arrays lie."""
    if isinstance(implementation, backends.Backend) and implementation.has_callbacks:
        return implementation.answer(task, plan)
    on_one_device = functools.partial(_bind, _local, implementation=implementation)
    if task.mask.axis is not None:  # In a `shard_map` that splits the rows.
        return sequence.spread(on_one_device, task, plan)
    mesh = sharding.mesh_of(task)
    if mesh.explicit_axes:
        return sharding.explicit(on_one_device, task, plan, mesh)
    if sharding.may_be_automatic(mesh):
        return _bind(_splittable, task, plan, implementation=implementation)
    return on_one_device(task, plan)


def _bind(primitive: Primitive, task: Task, plan: Plan, **params: object) -> Answer:
    """A primitive takes a flat list of arrays, and `tree` says how they make the task."""
    leaves, tree = jax.tree.flatten(task)
    return sharding.answer_from(task, primitive.bind(*leaves, tree=tree, plan=plan, **params))


def _lower(
    platform: str,
    context: mlir.LoweringRuleContext,
    *operands: ir.Value,
    tree: PyTreeDef,
    plan: Plan,
    implementation: Implementation = None,
    choice: _Choice | None = None,
) -> Sequence[ir.Value]:
    """Picks the backend, unless `_lower_splittable` has, and traces it."""
    target, backend = choice or _choose(platform, context, tree, plan, implementation)

    def answer(leaves: Sequence[jax.Array]) -> list[jax.Array]:
        return jax.tree.leaves(backend.answer(tree.unflatten(leaves), plan))

    return lowering.lower(answer, target, context, operands)


def _lower_splittable(
    platform: str,
    context: mlir.LoweringRuleContext,
    *operands: ir.Value,
    tree: PyTreeDef,
    plan: Plan,
    implementation: Implementation,
) -> Sequence[ir.Value]:
    # The shards are lowered only by the compiler, which a hit in JAX's cache skips. So the backend
    # is picked here: the cache's key then holds it, and no hit serves a kernel that has failed.
    choice = _choose(platform, context, tree, plan, implementation)

    def flat(*leaves: jax.Array) -> list[jax.Array]:
        on_one_device = functools.partial(_bind, _local, choice=choice)
        return jax.tree.leaves(sharding.automatic(on_one_device, tree.unflatten(leaves), plan))

    results = mlir.lower_fun(flat)(context, *operands)
    cache_key.name_placeholder(context, results[0], (platform, choice.backend, tree, plan))
    return results


def _choose(
    platform: str,
    context: mlir.LoweringRuleContext,
    tree: PyTreeDef,
    plan: Plan,
    implementation: Implementation,
) -> _Choice:
    task: Task = tree.unflatten(context.avals_in)  # With each array's type in its place.
    target = lowering.target_of(platform, context)
    shape = backends.Shape(task.query.dtype, task.query.shape[-1], plan.step, task.key.shape[1])
    backend = backends.resolve(implementation, shape, target, backward=isinstance(task, Backward))
    return _Choice(target, backend)


def _result_types(
    *leaves: ShapedArray, tree: PyTreeDef, plan: Plan, **_: object
) -> list[ShapedArray]:
    task: Task = tree.unflatten(leaves)  # With each array's type in its place.
    query = leaves[0]
    batch_size, length, heads, _head_dim = query.shape

    def like_query(shape: tuple[int, ...], dtype: DTypeLike) -> ShapedArray:
        unsharded = query.sharding.update(spec=jax.P())  # Explicit axes are split already.
        return query.update(shape=shape, dtype=jnp.dtype(dtype), sharding=unsharded)

    if isinstance(task, Backward):
        d_key = d_value = like_query(task.key.shape, jnp.float32)
        return [query, d_key, d_value]
    if isinstance(task, Select):
        words = ceil_div(task.key.shape[1], WORD)
        shape = (batch_size, heads, plan.groups, plan.selection.planes, words)
        return [like_query(shape, jnp.uint32)]
    lse = like_query((batch_size, length, heads), jnp.float32)
    kept = like_query((batch_size, heads, plan.groups), jnp.int32)
    return [query, lse, kept]


def _eager(primitive: Primitive, *leaves: jax.Array, **params: object) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(primitive.bind, **params))(*leaves)


def _fold_into_batch(
    primitive: Primitive, leaves: Sequence[jax.Array], axes: Sequence[int | None], **params: object
) -> tuple[list[jax.Array], list[int]]:
    """The rule for `vmap`. Every array starts with the batch axis, which takes in the new one."""
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    folded = (
        jax.lax.collapse(batching.bdim_at_front(x, axis, size), 0, 2)
        for x, axis in zip(leaves, axes, strict=True)
    )
    results = [x.reshape(size, -1, *x.shape[1:]) for x in primitive.bind(*folded, **params)]
    return results, [0] * len(results)


def _no_derivative(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "anchor_attention has first derivatives only, by jax.grad or jax.vjp; "
        "use jax.nn.dot_product_attention for higher ones"
    )


for _primitive, _rule in ((_local, _lower), (_splittable, _lower_splittable)):
    lowering.register(_primitive, _rule)
    _primitive.multiple_results = True
    _primitive.def_impl(functools.partial(_eager, _primitive))
    _primitive.def_abstract_eval(_result_types)
    batching.primitive_batchers[_primitive] = functools.partial(_fold_into_batch, _primitive)
    ad.primitive_jvps[_primitive] = _no_derivative
