"""Tensor parallelism: which weights are split over a mesh, and running on the pieces.

Each device holds some heads and some of the MLP's width. The two projections back to the residual
stream give partial sums, which are the only communication.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.quantized import Quantized

SPLIT_OUTPUTS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
SPLIT_INPUTS = ("o_proj", "down_proj")


def axis_of(mesh: Mesh | None) -> str | None:
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    if len(mesh.axis_names) > 1 and "model" not in mesh.axis_names:
        raise ValueError(f"mesh must have one axis, or one named 'model', got {mesh.axis_names}")
    return "model" if "model" in mesh.axis_names else mesh.axis_names[0]


def check(config: LlamaConfig, mesh: Mesh | None, bits: int | None) -> None:
    ways = 1 if mesh is None or (axis := axis_of(mesh)) is None else mesh.shape[axis]
    for name in ("num_key_value_heads", "intermediate_size"):
        if getattr(config, name) % ways:
            raise ValueError(
                f"mesh splits the model {ways} ways, which must divide {name}, "
                f"{getattr(config, name)}"
            )
    if bits is not None:
        for inputs in (config.intermediate_size, config.num_attention_heads * config.head_dim):
            groups = Quantized._abstract((1, inputs), bits)._scales.shape[-1]
            if groups % ways:
                raise ValueError(
                    f"mesh splits the model {ways} ways, which with bits={bits} must divide the "
                    f"{groups} scales of a row of {inputs} weights"
                )


def weight_spec(name: str, axis: str | None) -> jax.P:
    """For a weight named like `q_proj.bias`. A layer's weights are [layers, outputs, inputs]."""
    module, _, kind = name.rpartition(".")
    if module in SPLIT_OUTPUTS and kind != "lora_a":
        return jax.P(None, axis)
    if module in SPLIT_INPUTS and kind not in ("bias", "lora_b"):
        return jax.P(None, None, axis)
    return jax.P()


def sharding(mesh: Mesh | None, spec: jax.P) -> NamedSharding | None:
    return None if mesh is None else NamedSharding(mesh, spec)


def model_specs(model: Any, axis: str | None) -> Any:
    def spec(path: tuple[Any, ...], _: Any) -> jax.P:
        if axis is not None and jax.tree_util.GetAttrKey("_offset") in path:
            # Each device would draw the same perturbation for its own piece of a matrix.
            raise ValueError("the integers of a model on a mesh cannot be tuned; tune adapters")
        # A path ends in (module, variable, one of the variable's arrays).
        return weight_spec(jax.tree_util.keystr(path[-3:-1], simple=True, separator="."), axis)

    return jax.tree.map_with_path(spec, model)


def on_shards(
    function: Callable[..., Any], mesh: Mesh | None, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    if mesh is None:
        return function
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def total(partial: jax.Array, axis: str | None) -> jax.Array:
    return partial if axis is None else jax.lax.psum(partial, axis)
