"""Qwen3: a norm on each head's query and key."""

from anchor_jax.models.families import llama, qwen2
from anchor_jax.models.families.family import Config, Family, LayerSpec


def layer(config: Config, number: int) -> LayerSpec:
    sliding_window = qwen2.sliding_window(config, number)
    return LayerSpec(llama.biased(config), qk_norm=True, sliding_window=sliding_window)


_DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}
FAMILY = Family("Qwen3ForCausalLM", _DEFAULTS, layer, llama.weights, unread=("mlp_bias",))
