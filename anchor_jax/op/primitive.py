"""The op as a JAX primitive, so that its backend is picked when the target is known.

Tracing cannot know whether the program will be compiled for a CPU, an A100 or an H100. Lowering
does, and traces only the backend that it picks.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import dispatch
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxlib.mlir import ir

from anchor_jax import backends
from anchor_jax.backends.tasks import (
    Answer,
    Backward,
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


def run(task: Task, plan: Plan, implementation: backends.Implementation) -> Answer:
    if isinstance(implementation, backends.Backend) and implementation.has_callbacks:
        return implementation.answer(task, plan)
    local = functools.partial(_bind, _local, implementation=implementation)
    if task.mask.axis is not None:
        return sequence.spread(local, task, plan)
    if (mesh := sharding.mesh_of(task)).explicit_axes:
        return sharding.explicit(local, task, plan, mesh)
    if sharding.may_be_automatic(mesh):
        return _bind(_splittable, task, plan, implementation=implementation)
    return local(task, plan)


def _bind(primitive: Primitive, task: Task, plan: Plan, **params: Any) -> Answer:
    leaves, tree = jax.tree.flatten(task)
    return sharding.answer_from(task, primitive.bind(*leaves, tree=tree, plan=plan, **params))


def _eager(primitive: Primitive, *leaves: jax.Array, **params: Any) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(primitive.bind, **params))(*leaves)


def _result_types(*leaves: Any, tree: Any, plan: Plan, **_: Any) -> list[Any]:
    task = tree.unflatten(leaves)
    query, key = task.query, task.key

    def like_query(shape: tuple[int, ...], dtype: Any) -> Any:
        unsharded = query.sharding.update(spec=jax.P())  # Explicit axes are split already.
        return query.update(shape=shape, dtype=jnp.dtype(dtype), sharding=unsharded)

    if isinstance(task, Backward):
        return [query, *[like_query(key.shape, jnp.float32)] * 2]
    lists = (query.shape[0], query.shape[2], plan.groups)
    if isinstance(task, Select):
        return [
            like_query((*lists, plan.selection.planes, ceil_div(key.shape[1], WORD)), jnp.uint32)
        ]
    return [query, like_query(query.shape[:3], jnp.float32), like_query(lists, jnp.int32)]


def _choice(
    platform: str,
    context: mlir.LoweringRuleContext,
    types: Any,
    plan: Plan,
    implementation: backends.Implementation,
) -> tuple[backends.Target, backends.Backend]:
    """`types` is a `Task` that holds the arrays' types."""
    target = lowering.target_of(platform, context)
    shape = backends.Shape(types.query.dtype, types.query.shape[-1], plan.step, types.key.shape[1])
    return target, backends.resolve(implementation, shape, target, isinstance(types, Backward))


def _lower(
    platform: str,
    context: mlir.LoweringRuleContext,
    *operands: ir.Value,
    tree: Any,
    plan: Plan,
    implementation: backends.Implementation = None,
    choice: tuple[backends.Target, backends.Backend] | None = None,
) -> Sequence[ir.Value]:
    types = tree.unflatten(context.avals_in)
    target, backend = choice or _choice(platform, context, types, plan, implementation)

    def answer(leaves: Sequence[jax.Array]) -> list[jax.Array]:
        return jax.tree.leaves(backend.answer(tree.unflatten(leaves), plan))

    return lowering.lower(answer, target, context, operands)


def _lower_splittable(
    platform: str,
    context: mlir.LoweringRuleContext,
    *operands: ir.Value,
    tree: Any,
    plan: Plan,
    implementation: backends.Implementation,
) -> Sequence[ir.Value]:
    # The shards are lowered only by the compiler, which a hit in JAX's cache skips. So the backend
    # is picked here: the cache's key then holds it, and no hit serves a kernel that has failed.
    types = tree.unflatten(context.avals_in)
    target, backend = _choice(platform, context, types, plan, implementation)

    def flat(*leaves: jax.Array) -> list[jax.Array]:
        local = functools.partial(_bind, _local, choice=(target, backend))
        return jax.tree.leaves(sharding.automatic(local, tree.unflatten(leaves), plan))

    results = mlir.lower_fun(flat)(context, *operands)
    cache_key.name_placeholder(context, results[0], (platform, backend, tree, plan))
    return results


def _fold_into_batch(
    primitive: Primitive, leaves: Sequence[jax.Array], axes: Sequence[Any], **params: Any
) -> Any:
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    folded = (
        jax.lax.collapse(batching.bdim_at_front(x, axis, size), 0, 2)
        for x, axis in zip(leaves, axes, strict=True)
    )
    results = [x.reshape(size, -1, *x.shape[1:]) for x in primitive.bind(*folded, **params)]
    return results, [0] * len(results)


def _no_derivative(*_: Any, **__: Any) -> Any:
    raise NotImplementedError(
        "anchor_attention has first derivatives only, by jax.grad or jax.vjp; "
        "use dense attention for higher ones"
    )


for _primitive, _rule in ((_local, _lower), (_splittable, _lower_splittable)):
    lowering.register(_primitive, _rule)
    _primitive.multiple_results = True
    _primitive.def_impl(functools.partial(_eager, _primitive))
    _primitive.def_abstract_eval(_result_types)
    batching.primitive_batchers[_primitive] = functools.partial(_fold_into_batch, _primitive)
    ad.primitive_jvps[_primitive] = _no_derivative
