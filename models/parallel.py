"""Running on the pieces of a model, and of its prompt, that are split over a mesh.

Along "model", each device holds some heads and some of the MLP's width, and the two projections
back to the residual stream give partial sums. Along "sequence", each holds a share of the tokens
and of the cache, and attention gathers one layer's keys and values at a time. Along "data", each
holds some of the batch's sequences.
"""

from collections.abc import Callable

import jax
from jax.sharding import Mesh, NamedSharding

from anchor_jax.cache.kv_cache import KVCache

DATA = "data"
SEQUENCE = "sequence"


def axis_of(mesh: Mesh | None) -> str | None:
    """The axis that splits the heads."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    if {"model", SEQUENCE, DATA} & set(mesh.axis_names):
        return "model" if "model" in mesh.axis_names else None
    if len(mesh.axis_names) > 1:
        raise ValueError(
            "mesh must have one axis, or one named 'model', 'sequence' or 'data', "
            f"got {mesh.axis_names}"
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


def replicas(mesh: Mesh | None) -> int:
    """How many devices split the batch."""
    return 1 if mesh is None else mesh.shape.get(DATA, 1)


def data_axis(mesh: Mesh | None) -> str | None:
    return DATA if replicas(mesh) > 1 else None


def batch_axis(mesh: Mesh | None, batch_size: int) -> str | None:
    """That of a pass and its cache. A batch that does not divide is whole on every device."""
    return None if batch_size % replicas(mesh) else data_axis(mesh)


def spelt(data: int, sequence: int, model: int) -> str:
    """A mesh's shape, as `--mesh` takes it."""
    return f"data={data}," * (data > 1) + f"sequence={sequence},model={model}"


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


def placed[Tree](tree: Tree, mesh: Mesh | None, specs: object) -> Tree:
    """Moved along the explicit axes, to `specs` or a prefix of them. The compiler does the rest."""
    if mesh is None or not mesh.explicit_axes:
        return tree

    def place(spec: jax.P, part: object) -> object:
        explicit = jax.P(*(axis if axis in mesh.explicit_axes else None for axis in spec))
        return jax.reshard(part, NamedSharding(mesh, explicit))

    return jax.tree.map(place, specs, tree)


def on_shards[Result](
    function: Callable[..., Result], mesh: Mesh | None, in_specs: object, out_specs: object
) -> Callable[..., Result]:
    """`jax.shard_map`, if there is a mesh. The arguments may lie anywhere on it."""
    if mesh is None:
        return function
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
    return lambda *arguments: mapped(*placed(arguments, mesh, in_specs))


def cache_specs(mesh: Mesh | None, batch_size: int = 1) -> KVCache:
    """With a `PartitionSpec` in place of each array. Every host can read the lengths."""
    by_head = jax.P(None, batch_axis(mesh, batch_size), sequence_axis(mesh), axis_of(mesh))
    return KVCache(by_head, by_head, jax.P(), jax.P())  # type: ignore[arg-type]
