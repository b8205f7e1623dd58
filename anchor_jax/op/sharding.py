"""Runs the op on each device's own sequences and heads, with no communication."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding

from anchor_jax.core.tasks import (
    Answer,
    Attended,
    Backward,
    Gradients,
    Select,
    Task,
)

type Local = Callable[[Task], Answer]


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


def _layout(task: Task, batch: Any, heads: Any, make: Callable[..., Any]) -> tuple[Any, Any]:
    """`make(axes...)` for every input and result, given the axes of the batch and the heads."""
    rows, lists = make(batch, None, heads, None), make(batch, heads, None, None)
    per_row, per_head = make(batch, None, heads), make(batch, heads)
    by_name = {"words": lists, "limit": per_head, "sink_logits": per_head}
    by_name |= {"lse": per_row, "delta": per_row}
    by_name["mask"] = jax.tree.map(lambda x: make(batch, *[None] * (x.ndim - 1)), task.mask)
    given = (None if x is None else by_name.get(name, rows) for name, x in task._asdict().items())
    results = {Select: [lists], Backward: [rows] * 3}
    attended = [rows, per_row, make(batch, heads, None)]
    return type(task)(*given), answer_from(task, results.get(type(task), attended))


def explicit(local: Local, task: Task, mesh: Any) -> Answer:
    batch, length, heads, head_dim = jax.typeof(task.query).sharding.spec
    if length is not None or head_dim is not None:
        raise ValueError(
            "query may be sharded over batch and heads only, got "
            f"{jax.typeof(task.query).sharding.spec}; use jax.reshard first"
        )
    if task.key.shape[2] % _ways(mesh, heads):
        raise ValueError(
            f"query's heads are split {_ways(mesh, heads)} ways, which does not divide key's "
            f"{task.key.shape[2]} heads; repeat the KV heads, or split fewer ways"
        )
    in_specs, out_specs = _layout(task, batch, heads, jax.P)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(local, in_specs=(in_specs,), out_specs=out_specs, check_vma=False)(
            jax.reshard(task, in_specs)
        )


def automatic(local: Local, task: Task) -> Answer:
    leaves, tree = jax.tree.flatten(task)

    def flat(*leaves: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.tree.leaves(local(jax.tree.unflatten(tree, leaves))))

    def partition(mesh: Any, arguments: Any, _: Any) -> tuple[Any, ...]:
        batch, _, heads = (*arguments[0].sharding.spec, None, None, None)[:3]
        if task.key.shape[2] % _ways(mesh, heads):
            heads = None
        ins, outs = _layout(task, batch, heads, lambda *axes: NamedSharding(mesh, jax.P(*axes)))
        return mesh, flat, tuple(jax.tree.leaves(outs)), tuple(jax.tree.leaves(ins))

    # For Shardy, `b` and `h` tie the arrays' batch and heads together. Other axes are unrelated.
    unrelated = (f"x{i}" for i in range(64))
    rule = " -> ".join(
        ", ".join(" ".join(axis or next(unrelated) for axis in spec) for spec in specs)
        for specs in map(jax.tree.leaves, _layout(task, "b", "h", jax.P))
    )
    partitioned = custom_partitioning(flat)
    partitioned.def_partition(partition, sharding_rule=rule)
    return answer_from(task, partitioned(*leaves))


def _ways(mesh: Any, axes: str | tuple[str, ...] | None) -> int:
    ways = 1
    for axis in jax.tree.leaves(axes):
        ways *= mesh.shape[axis]
    return ways
