"""Runs the op on each device's own sequences and heads, with no communication."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding

from anchor_jax import backends, primitive
from anchor_jax.geometry import Span
from anchor_jax.problem import Answer, Attended, Inputs, Plan


def run(inputs: Inputs, plan: Plan, implementation: backends.Implementation) -> Answer:
    def local(inputs: Inputs) -> Answer:
        return primitive.run(inputs, plan, implementation)

    # Mesh axes are explicit (in the arrays' types), automatic (the compiler's), or manual already.
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(inputs))
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is not None and mesh.explicit_axes:
        return _explicit(local, inputs, mesh)
    if mesh is not None and mesh.auto_axes and mesh.size > 1:
        return _automatic(local, inputs)
    return local(inputs)


def _layout(inputs: Inputs, batch: Any, heads: Any, make: Callable[..., Any]) -> tuple[Any, Any]:
    """`make(axes...)` for every input and result, given the axes of the batch and the heads."""
    rows, lists = make(batch, None, heads, None), make(batch, heads, None, None)
    value = None if inputs.value is None else rows
    words = None if inputs.words is None else lists
    attended = Attended(rows, make(batch, None, heads), make(batch, heads, None))
    return (
        Inputs(rows, rows, value, Span(make(batch), make(batch)), make(batch), words),
        lists if inputs.value is None else attended,
    )


def _explicit(local: Callable[[Inputs], Answer], inputs: Inputs, mesh: Any) -> Answer:
    batch, length, heads, head_dim = jax.typeof(inputs.query).sharding.spec
    if length is not None or head_dim is not None:
        raise ValueError(
            "query may be sharded over batch and heads only, got "
            f"{jax.typeof(inputs.query).sharding.spec}; use jax.reshard first"
        )
    if inputs.key.shape[2] % _ways(mesh, heads):
        raise ValueError(
            f"query's heads are split {_ways(mesh, heads)} ways, which does not divide key's "
            f"{inputs.key.shape[2]} heads; repeat the KV heads, or split fewer ways"
        )
    in_specs, out_specs = _layout(inputs, batch, heads, jax.P)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(local, in_specs=(in_specs,), out_specs=out_specs, check_vma=False)(
            jax.reshard(inputs, in_specs)
        )


def _automatic(local: Callable[[Inputs], Answer], inputs: Inputs) -> Answer:
    leaves, tree = jax.tree.flatten(inputs)

    def flat(*leaves: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.tree.leaves(local(jax.tree.unflatten(tree, leaves))))

    def partition(mesh: Any, arguments: Any, _: Any) -> tuple[Any, ...]:
        batch, _, heads = (*arguments[0].sharding.spec, None, None, None)[:3]
        if inputs.key.shape[2] % _ways(mesh, heads):
            heads = None
        ins, outs = _layout(inputs, batch, heads, lambda *axes: NamedSharding(mesh, jax.P(*axes)))
        return mesh, flat, tuple(jax.tree.leaves(outs)), tuple(jax.tree.leaves(ins))

    # For Shardy, `b` and `h` tie the arrays' batch and heads together. Other axes are unrelated.
    unrelated = (f"x{i}" for i in range(64))
    rule = " -> ".join(
        ", ".join(" ".join(axis or next(unrelated) for axis in spec) for spec in specs)
        for specs in map(jax.tree.leaves, _layout(inputs, "b", "h", jax.P))
    )
    partitioned = custom_partitioning(flat)
    partitioned.def_partition(partition, sharding_rule=rule)
    results = partitioned(*leaves)
    return results[0] if inputs.value is None else Attended(*results)


def _ways(mesh: Any, axes: str | tuple[str, ...] | None) -> int:
    ways = 1
    for axis in jax.tree.leaves(axes):
        ways *= mesh.shape[axis]
    return ways
