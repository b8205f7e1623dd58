"""Phi-3 and Phi-4: Llama with its projections stored fused, and often LongRoPE."""

import dataclasses

from anchor_jax.models.families import llama
from anchor_jax.models.families.family import Config, Family, LayerSpec, Table

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def layer(config: Config, _: int) -> LayerSpec:
    if llama.biased(config):
        raise ValueError("attention_bias and mlp_bias are not supported for model_type 'phi3'")
    return LayerSpec(sliding_window=config.sliding_window)


def weights(config: Config) -> Table:
    table = llama.weights(config)
    for fused, parts in _FUSED.items():
        rows = sum(table[f"{part}.weight"].shape[0] for part in parts)
        first = 0
        for part in parts:
            tensor = table[f"{part}.weight"]
            stored_as = tensor.stored_as.replace(part, fused)
            table[f"{part}.weight"] = dataclasses.replace(
                tensor, stored_as=stored_as, within=(first, rows)
            )
            first += tensor.shape[0]
    return table


_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
FAMILY = Family("Phi3ForCausalLM", _DEFAULTS, layer, weights)
