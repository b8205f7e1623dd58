"""Tensor parallelism: running on the pieces of weights that are split over a mesh.

Each device holds some heads and some of the MLP's width. The two projections back to the residual
stream give partial sums, which are the only communication.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from anchor_jax.core.cache import KVCache


def axis_of(mesh: Mesh | None) -> str | None:
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    if len(mesh.axis_names) > 1 and "model" not in mesh.axis_names:
        raise ValueError(f"mesh must have one axis, or one named 'model', got {mesh.axis_names}")
    return "model" if "model" in mesh.axis_names else mesh.axis_names[0]


def ways(mesh: Mesh | None) -> int:
    return 1 if mesh is None or (axis := axis_of(mesh)) is None else mesh.shape[axis]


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


def split(tree: Any, mesh: Mesh | None, spec: jax.P) -> Any:
    """Ready for `on_shards`, which moves nothing along an explicit axis."""
    if mesh is None or axis_of(mesh) not in mesh.explicit_axes:
        return tree
    return jax.tree.map(lambda x: jax.reshard(x, NamedSharding(mesh, spec)), tree)


def on_shards(
    function: Callable[..., Any], mesh: Mesh | None, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    if mesh is None:
        return function
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def cache_specs(axis: str | None) -> KVCache:
    by_head = jax.P(None, None, None, axis)
    return KVCache(by_head, by_head, jax.P(), jax.P())  # type: ignore[arg-type]
