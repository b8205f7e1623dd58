"""Running on the pieces of a model, and of its prompt, that are split over a mesh.

Along "model", each device holds some heads and some of the MLP's width, and the two projections
back to the residual stream give partial sums. Along "sequence", each holds a share of the tokens
and of the cache, and attention gathers one layer's keys and values at a time.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.pallas_kernels.blocks import pad_to

SEQUENCE = "sequence"


def axis_of(mesh: Mesh | None) -> str | None:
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
    return 1 if mesh is None or (axis := axis_of(mesh)) is None else mesh.shape[axis]


def shares(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.shape.get(SEQUENCE, 1)


def sequence_axis(mesh: Mesh | None) -> str | None:
    return SEQUENCE if shares(mesh) > 1 else None


def own_share(x: jax.Array, axis: str | None) -> jax.Array:
    """In a `shard_map`, this device's rows of [B, T, ...], which is first padded to divide."""
    if axis is None:
        return x
    length = -(-x.shape[1] // jax.lax.axis_size(axis))
    padded = pad_to(x, 1, length * jax.lax.axis_size(axis))
    return jax.lax.dynamic_slice_in_dim(padded, jax.lax.axis_index(axis) * length, length, 1)


def all_shares(x: jax.Array, axis: str | None, length: int) -> jax.Array:
    return x if axis is None else jax.lax.all_gather(x, axis, axis=1, tiled=True)[:, :length]


def own_rows(rows: jax.Array, length: int, axis: str | None) -> tuple[jax.Array, jax.Array]:
    """The index of `rows` [B, n] in this device's share of `length`; past its end if not there."""
    rows = rows - (0 if axis is None else jax.lax.axis_index(axis) * length)
    return jnp.arange(len(rows))[:, None], jnp.where(rows < 0, length, rows)


def rows_of(x: jax.Array, rows: jax.Array, axis: str | None) -> jax.Array:
    """Those `rows` [B, n] of a shared [B, T, ...], on every device. Zeros where there are none."""
    mine = x.at[own_rows(rows, x.shape[1], axis)].get(mode="fill", fill_value=0)
    return mine if axis is None else jax.lax.psum(mine, axis)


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


def cache_specs(mesh: Mesh | None) -> KVCache:
    by_head = jax.P(None, None, sequence_axis(mesh), axis_of(mesh))
    return KVCache(by_head, by_head, jax.P(), jax.P())  # type: ignore[arg-type]
