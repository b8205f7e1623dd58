"""Granite: Llama with a factor on its embeddings, its scores, its branches and its logits."""

import math

from anchor_jax.models.families import llama
from anchor_jax.models.families.family import Config, Family, LayerSpec

FACTORS = {
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,  # In place of one over the root of the head size.
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,  # A divisor.
}


def layer(config: Config, _: int) -> LayerSpec:
    if config.sliding_window is not None or "sliding_attention" in (config.layer_types or ()):
        raise ValueError(f"a sliding_window is not supported for model_type {config.model_type!r}")
    assert config.attention_multiplier and config.residual_multiplier
    return LayerSpec(
        llama.biased(config),
        query_gain=config.attention_multiplier * math.sqrt(config.head_dim),
        branch_gain=config.residual_multiplier,
    )


FAMILY = Family(
    "GraniteForCausalLM",
    {"max_position_embeddings": 2048, **FACTORS},
    layer,
    llama.weights,
    entries=tuple(FACTORS),
)
