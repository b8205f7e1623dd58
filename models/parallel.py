"""Running on the pieces of a model, and of its prompt, that are split over a mesh.

Along "model", each device holds some heads and some of the MLP's width, and the two projections
back to the residual stream give partial sums. Along "sequence", each holds a share of the tokens
and of the cache, and attention gathers one layer's keys and values at a time.
"""

from collections.abc import Callable

import jax
from jax.sharding import Mesh, NamedSharding

from anchor_jax.cache.kv_cache import KVCache

SEQUENCE = "sequence"


def axis_of(mesh: Mesh | None) -> str | None:
    """The axis that splits the heads."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    if "model" in mesh.axis_names or SEQUENCE in mesh.axis_names:
        return "model" if "model" in mesh.axis_names else None
    if len(mesh.axis_names) > 1:
        raise ValueError(
            f"mesh must have one axis, or one named 'model' or 'sequence', got {mesh.axis_names}"
        )
    return mesh.axis_names[0]


def ways(mesh: Mesh | None) -> int:
    """How many devices split the heads."""
    return 1 if mesh is None or (axis := axis_of(mesh)) is None else mesh.shape[axis]


def shares(mesh: Mesh | None) -> int:
    """How many devices split the tokens."""
    return 1 if mesh is None else mesh.shape.get(SEQUENCE, 1)


def sequence_axis(mesh: Mesh | None) -> str | None:
    return SEQUENCE if shares(mesh) > 1 else None


def spec_of(split: str | None, kind: str, axis: str | None, of_experts: bool = False) -> jax.P:
    """For a projection's `weight`, `bias`, `lora_a` or `lora_b`, stacked over the layers."""
    stack = (None,) * (1 + of_experts)
    if split == "outputs" and kind != "lora_a":
        return jax.P(*stack, axis)
    if split == "inputs" and kind not in ("bias", "lora_b"):
        return jax.P(*stack, None, axis)
    return jax.P()


def sharding(mesh: Mesh | None, spec: jax.P) -> NamedSharding | None:
    return None if mesh is None else NamedSharding(mesh, spec)


def split[Tree](tree: Tree, mesh: Mesh | None, spec: jax.P) -> Tree:
    """Ready for `on_shards`, which moves nothing along an explicit axis."""
    if mesh is None or axis_of(mesh) not in mesh.explicit_axes:
        return tree
    return jax.tree.map(lambda x: jax.reshard(x, NamedSharding(mesh, spec)), tree)


def on_shards[Result](
    function: Callable[..., Result], mesh: Mesh | None, in_specs: object, out_specs: object
) -> Callable[..., Result]:
    """`jax.shard_map`, if there is a mesh."""
    if mesh is None:
        return function
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def cache_specs(mesh: Mesh | None) -> KVCache:
    """With a `PartitionSpec` in place of each array."""
    by_head = jax.P(None, None, sequence_axis(mesh), axis_of(mesh))
    return KVCache(by_head, by_head, jax.P(), jax.P())  # type: ignore[arg-type]
