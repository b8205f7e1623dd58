"""Granite 4, where every layer is attention and none has experts: Granite with a fused MLP."""

import dataclasses
from collections.abc import Mapping

from anchor_jax.models.families import granite, llama
from anchor_jax.models.families.family import Config, Family, LayerSpec, Table

_ATTENTION = ("attention", "full_attention")  # Before and since transformers 5.
_MLP = "model.layers.{}.shared_mlp."


def layer(config: Config, number: int) -> LayerSpec:
    if config.mlp_bias:
        raise ValueError("mlp_bias is not supported for model_type 'granitemoehybrid'")
    if config.position_embedding_type not in ("rope", "nope", None):
        raise ValueError(
            "position_embedding_type must be 'rope', 'nope' or null, "
            f"got {config.position_embedding_type!r}"
        )
    rotates = config.position_embedding_type == "rope"
    return dataclasses.replace(granite.layer(config, number), rope="usual" if rotates else "none")


def weights(config: Config) -> Table:
    table = llama.weights(config)
    width = config.intermediate_size
    places = {
        "gate_proj": ("input_linear", (0, 2 * width)),
        "up_proj": ("input_linear", (width, 2 * width)),
        "down_proj": ("output_linear", None),
    }
    for part, (stored, within) in places.items():
        table[f"{part}.weight"] = dataclasses.replace(
            table[f"{part}.weight"], stored_as=f"{_MLP}{stored}.weight", within=within
        )
    return table


def read(file: Mapping[str, object]) -> Mapping[str, object]:
    """Where the file is silent, transformers assumes Mamba layers and eight experts."""
    kinds = file.get("layer_types") or file.get("layers_block_type")
    if not isinstance(kinds, list | tuple) or any(kind not in _ATTENTION for kind in kinds):
        raise ValueError(
            "layer_types must name every layer as 'attention': Mamba layers are not supported. "
            "Granite 4 models with no '-h-' in their name, such as granite-4.0-350m, have none."
        )
    if (experts := file.get("num_experts", 8)) != 0:
        raise ValueError(
            f"num_local_experts must be 0, got {experts!r}: Granite's experts are not supported"
        )
    return {
        **file,
        "layer_types": ["full_attention"] * len(kinds),
        "num_experts_per_tok": None,
        # The file's own `intermediate_size` is that of the experts.
        "intermediate_size": file.get("shared_intermediate_size", 1024),
    }


def written(config: Config) -> Mapping[str, object]:
    return {
        "layer_types": ["attention"] * config.num_hidden_layers,
        "num_local_experts": 0,
        "shared_intermediate_size": config.intermediate_size,
        "mamba_n_heads": 1,  # Unused, but transformers checks that it divides the width.
    }


FAMILY = Family(
    "GraniteMoeHybridForCausalLM",
    granite.FAMILY.defaults,
    layer,
    weights,
    entries=(*granite.FACTORS, "position_embedding_type"),
    read=read,
    written=written,
)
