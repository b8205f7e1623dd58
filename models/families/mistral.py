"""Mistral: Llama with a sliding window in every layer, unless its config says otherwise."""

import dataclasses
from typing import Any

from anchor_jax.models.families import llama
from anchor_jax.models.families.family import Family, LayerSpec, slides


def layer(config: Any, number: int) -> LayerSpec:
    window = config.sliding_window if slides(config, number, True) else None
    return LayerSpec(llama.biased(config), sliding_window=window)


_DEFAULTS = {"max_position_embeddings": 131072, "sliding_window": 4096}
FAMILY = Family(
    "MistralForCausalLM", _DEFAULTS, layer, llama.weights, ("attention_bias", "mlp_bias")
)
# transformers' name for a Mistral that has `layer_types`.
MINISTRAL = dataclasses.replace(FAMILY, architecture="MinistralForCausalLM")
