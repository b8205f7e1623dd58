"""Runs the op on each device's own sequences, heads and tokens. Only the last communicate."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding

from anchor_jax.backends.tasks import (
    Answer,
    Attended,
    Backward,
    Gradients,
    Plan,
    Select,
    Task,
)
from anchor_jax.op.sequence import Local, spread


def mesh_of(task: Task) -> Any:
    """Its axes are explicit (in the arrays' types), automatic (the compiler's), or manual."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(task)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def may_be_automatic(mesh: Any) -> bool:
    if mesh.empty:  # A mesh that only `in_shardings` names does not show while tracing.
        return jax.device_count() > 1
    # JAX cannot partition a call inside a `shard_map` over some of the axes.
    return mesh.size > 1 and not mesh.manual_axes


def answer_from(task: Task, results: Sequence[jax.Array]) -> Answer:
    if isinstance(task, Backward):
        return Gradients(*results)
    return results[0] if isinstance(task, Select) else Attended(*results)


def whole_along_tokens(x: jax.Array) -> jax.Array:
    """[B, T, ...], for what cannot be done to an explicitly sharded axis."""
    sharding = jax.typeof(x).sharding
    if len(sharding.spec) < 2 or sharding.spec[1] is None:
        return x
    return jax.reshard(x, sharding.update(spec=jax.P(sharding.spec[0], None, *sharding.spec[2:])))


def _on_shard(local: Local, plan: Plan, tokens: Any, task: Task) -> Answer:
    if tokens is None:
        return local(task, plan)
    answer = spread(local, task._replace(mask=dataclasses.replace(task.mask, axis=tokens)), plan)
    if isinstance(answer, Gradients):
        return Gradients(answer.query, *jax.lax.psum(answer[1:], tokens))
    return answer


def _layout(
    task: Task, batch: Any, tokens: Any, heads: Any, make: Callable[..., Any]
) -> tuple[Any, Any]:
    """`make(axes...)` for every input and result, given the axes that split the query."""
    rows, keys = make(batch, tokens, heads, None), make(batch, None, heads, None)
    per_row, per_head = make(batch, tokens, heads), make(batch, heads)
    lists = make(batch, heads, None, None, None)
    by_name = {
        "key": keys,
        "value": keys,
        "planes": lists,
        "limit": per_head,
        "sink_logits": per_head,
    }
    by_name |= {"lse": per_row, "delta": per_row}
    by_name["mask"] = jax.tree.map(lambda x: make(batch, *[None] * (x.ndim - 1)), task.mask)
    given: Any = (
        None if x is None else by_name.get(name, rows) for name, x in task._asdict().items()
    )
    results = {Select: [lists], Backward: [rows, keys, keys]}
    attended = [rows, per_row, make(batch, heads, None)]
    return type(task)(*given), answer_from(task, results.get(type(task), attended))


def explicit(local: Local, task: Task, plan: Plan, mesh: Any) -> Answer:
    batch, tokens, heads, head_dim = jax.typeof(task.query).sharding.spec
    if head_dim is not None:
        raise ValueError(
            "query may be sharded over batch, tokens and heads only, got "
            f"{jax.typeof(task.query).sharding.spec}; use jax.reshard first"
        )
    if task.key.shape[2] % _ways(mesh, heads):
        raise ValueError(
            f"query's heads are split {_ways(mesh, heads)} ways, which does not divide key's "
            f"{task.key.shape[2]} heads; repeat the KV heads, or split fewer ways"
        )
    in_specs, out_specs = _layout(task, batch, tokens, heads, jax.P)
    on_shard = functools.partial(_on_shard, local, plan, tokens)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(on_shard, in_specs=(in_specs,), out_specs=out_specs, check_vma=False)(
            jax.reshard(task, in_specs)
        )


def automatic(local: Local, task: Task, plan: Plan) -> Answer:
    leaves, tree = jax.tree.flatten(task)

    def flat(tokens: Any, *leaves: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(
            jax.tree.leaves(_on_shard(local, plan, tokens, jax.tree.unflatten(tree, leaves)))
        )

    def partition(mesh: Any, arguments: Any, _: Any) -> tuple[Any, ...]:
        batch, tokens, heads = (*arguments[0].sharding.spec, None, None, None)[:3]
        heads = None if task.key.shape[2] % _ways(mesh, heads) else heads
        tokens = None if task.query.shape[1] % _ways(mesh, tokens) else tokens
        ins, outs = _layout(
            task, batch, tokens, heads, lambda *axes: NamedSharding(mesh, jax.P(*axes))
        )
        on_shard = functools.partial(flat, tokens)
        return mesh, on_shard, tuple(jax.tree.leaves(outs)), tuple(jax.tree.leaves(ins))

    # For Shardy, `b`, `t` and `h` tie those axes of the arrays together. Others are unrelated.
    unrelated = (f"x{i}" for i in range(64))
    rule = " -> ".join(
        ", ".join(" ".join(axis or next(unrelated) for axis in spec) for spec in specs)
        for specs in map(jax.tree.leaves, _layout(task, "b", "t", "h", jax.P))
    )
    partitioned = custom_partitioning(lambda *leaves: flat(None, *leaves))
    partitioned.def_partition(partition, sharding_rule=rule)
    return answer_from(task, partitioned(*leaves))


def _ways(mesh: Any, axes: str | tuple[str, ...] | None) -> int:
    ways = 1
    for axis in jax.tree.leaves(axes):
        ways *= mesh.shape[axis]
    return ways
