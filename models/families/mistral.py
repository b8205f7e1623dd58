"""Mistral: Llama with a sliding window in every layer, unless its config says otherwise."""

import dataclasses

from anchor_jax.models.families import llama
from anchor_jax.models.families.family import Config, Family, LayerSpec, slides


def layer(config: Config, number: int) -> LayerSpec:
    sliding_window = config.sliding_window if slides(config, number, by_default=True) else None
    return LayerSpec(llama.biased(config), sliding_window=sliding_window)


_DEFAULTS = {"max_position_embeddings": 131072, "sliding_window": 4096}
FAMILY = Family(
    "MistralForCausalLM", _DEFAULTS, layer, llama.weights, unread=("attention_bias", "mlp_bias")
)
# transformers' name for a Mistral that has `layer_types`.
MINISTRAL = dataclasses.replace(FAMILY, architecture="MinistralForCausalLM")
