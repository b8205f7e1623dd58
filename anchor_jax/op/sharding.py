"""Runs the op on each device's own sequences, heads and tokens. Only the last communicate."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from anchor_jax.backends.tasks import Answer, Attended, Backward, Gradients, Plan, Select, Task
from anchor_jax.op.sequence import Local, spread

type MeshAxes = str | tuple[str, ...] | None  # One entry of a `PartitionSpec`.
type _Shardings = tuple[NamedSharding, ...]


class _Split(NamedTuple):
    """The mesh axes that split each of the query's first three axes."""

    batch: MeshAxes
    tokens: MeshAxes
    heads: MeshAxes


def mesh_of(task: Task) -> AbstractMesh:
    """Its axes are explicit (in the arrays' types), automatic (the compiler's), or manual."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(task)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def may_be_automatic(mesh: AbstractMesh) -> bool:
    if mesh.empty:  # A mesh that only `in_shardings` names does not show while tracing.
        return jax.device_count() > 1
    # JAX cannot partition a call inside a `shard_map` over some of the axes.
    return mesh.size > 1 and not mesh.manual_axes


def answer_from(task: Task, results: Sequence[jax.Array]) -> Answer:
    """The task's kind of answer, from its leaves."""
    if isinstance(task, Backward):
        return Gradients(*results)
    return results[0] if isinstance(task, Select) else Attended(*results)


def whole_along_tokens(x: jax.Array) -> jax.Array:
    """[B, T, ...], for what cannot be done to an explicitly sharded axis."""
    sharding = jax.typeof(x).sharding
    if len(sharding.spec) < 2 or sharding.spec[1] is None:
        return x
    return jax.reshard(x, sharding.update(spec=jax.P(sharding.spec[0], None, *sharding.spec[2:])))


def varying_axes(arrays: object) -> frozenset[str]:
    """The axes of a `shard_map` over which any array of a pytree varies."""
    each = (jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(arrays))
    return frozenset().union(*each)


def varying_over(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    """In a `shard_map`, the gradient of what several devices hold is a sum, which this adds."""
    missing = axes - varying_axes(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def explicit(local: Local, task: Task, plan: Plan, mesh: AbstractMesh) -> Answer:
    """Where the query's type says how it is split: a `shard_map`."""
    spec = jax.typeof(task.query).sharding.spec
    *axes, head_dim_axes = spec
    split = _Split(*axes)
    if head_dim_axes is not None:
        raise ValueError(
            f"query may be sharded over batch, tokens and heads only, got {spec}; "
            "use jax.reshard first"
        )
    if task.key.shape[2] % _ways(mesh, split.heads):
        raise ValueError(
            f"query's heads are split {_ways(mesh, split.heads)} ways, which does not divide key's "
            f"{task.key.shape[2]} heads; repeat the KV heads, or split fewer ways"
        )
    in_specs, out_specs = _specs(task, split)
    on_shard = functools.partial(_on_shard, local, plan, split.tokens)
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = jax.shard_map(
            on_shard, in_specs=(in_specs,), out_specs=answer_from(task, out_specs), check_vma=False
        )
        return mapped(jax.reshard(task, in_specs))


def automatic(local: Local, task: Task, plan: Plan) -> Answer:
    """Where the compiler decides how the query is split, and then calls `partition`."""
    leaves, tree = jax.tree.flatten(task)

    def flat(token_axes: MeshAxes, *leaves: jax.Array) -> tuple[jax.Array, ...]:
        answer = _on_shard(local, plan, token_axes, jax.tree.unflatten(tree, leaves))
        return tuple(jax.tree.leaves(answer))

    def partition(
        mesh: Mesh, arguments: Sequence[jax.ShapeDtypeStruct], _: object
    ) -> tuple[Mesh, Callable[..., tuple[jax.Array, ...]], _Shardings, _Shardings]:
        split = _Split(*(*arguments[0].sharding.spec, None, None, None)[:3])
        # What does not divide evenly is not split.
        if task.key.shape[2] % _ways(mesh, split.heads):
            split = split._replace(heads=None)
        if task.query.shape[1] % _ways(mesh, split.tokens):
            split = split._replace(tokens=None)
        inputs, results = (
            tuple(NamedSharding(mesh, spec) for spec in jax.tree.leaves(specs))
            for specs in _specs(task, split)
        )
        return mesh, functools.partial(flat, split.tokens), results, inputs

    partitioned = custom_partitioning(lambda *leaves: flat(None, *leaves))
    partitioned.def_partition(partition, sharding_rule=_shardy_rule(task))
    return answer_from(task, partitioned(*leaves))


def _shardy_rule(task: Task) -> str:
    """Like an einsum's: `b`, `t` and `h` tie those axes of the arrays together."""
    unrelated = (f"x{i}" for i in itertools.count())

    def of_array(spec: jax.P) -> str:
        return " ".join(axis or next(unrelated) for axis in spec)

    sides = _specs(task, _Split("b", "t", "h"))
    return " -> ".join(", ".join(map(of_array, jax.tree.leaves(specs))) for specs in sides)


def _on_shard(local: Local, plan: Plan, token_axes: MeshAxes, task: Task) -> Answer:
    if token_axes is None:
        return local(task, plan)
    mask = dataclasses.replace(task.mask, axis=token_axes)
    answer = spread(local, task._replace(mask=mask), plan)
    if isinstance(answer, Gradients):  # Each device's rows have added to every key's.
        return Gradients(answer.query, *lax.psum((answer.key, answer.value), token_axes))
    return answer


def _specs(task: Task, split: _Split) -> tuple[Task, list[Any]]:
    """The task with a `PartitionSpec` in each array's place, and one for each of its results."""
    batch, tokens, heads = split
    like_query = jax.P(batch, tokens, heads, None)
    like_key = jax.P(batch, None, heads, None)  # Every row may need any key.
    per_row = jax.P(batch, tokens, heads)
    per_head = jax.P(batch, heads)
    planes = jax.P(batch, heads, None, None, None)
    by_name = {
        "query": like_query,
        "key": like_key,
        "value": like_key,
        "mask": jax.tree.map(lambda x: jax.P(batch, *[None] * (x.ndim - 1)), task.mask),
        "limit": per_head,
        "sink_logits": per_head,
        "planes": planes,
        "lse": per_row,
        "d_out": like_query,
        "delta": per_row,
    }
    given = {name: by_name[name] for name, x in task._asdict().items() if x is not None}
    inputs = task._replace(**given)
    if isinstance(task, Select):
        return inputs, [planes]
    if isinstance(task, Backward):
        return inputs, [like_query, like_key, like_key]
    return inputs, [like_query, per_row, jax.P(batch, heads, None)]


def _ways(mesh: Mesh | AbstractMesh, axes: MeshAxes) -> int:
    return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))
