"""Qwen2 and 2.5: biases on query, key and value, and perhaps a sliding window in late layers."""

from anchor_jax.models.families import llama
from anchor_jax.models.families.family import Config, Family, LayerSpec, slides

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}


def sliding_window(config: Config, number: int) -> int | None:
    is_sliding = slides(config, number, number >= (config.max_window_layers or 0))
    return config.sliding_window if config.use_sliding_window and is_sliding else None


def layer(config: Config, number: int) -> LayerSpec:
    biased = llama.biased(config) - {"o_proj"} | {"q_proj", "k_proj", "v_proj"}
    return LayerSpec(biased, sliding_window=sliding_window(config, number))


FAMILY = Family("Qwen2ForCausalLM", DEFAULTS, layer, llama.weights, unread=("mlp_bias",))
