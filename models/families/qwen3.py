"""Qwen3: a norm on each head's query and key."""

from typing import Any

from anchor_jax.models.families import llama, qwen2
from anchor_jax.models.families.family import Family, LayerSpec


def layer(config: Any, number: int) -> LayerSpec:
    window = qwen2.sliding_window(config, number)
    return LayerSpec(llama.biased(config), qk_norm=True, sliding_window=window)


_DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}
FAMILY = Family("Qwen3ForCausalLM", _DEFAULTS, layer, llama.weights, ("mlp_bias",))
