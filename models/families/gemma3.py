"""Gemma 3's text model: five sliding layers to a global one, and norms around both branches."""

import math
import re

from anchor_jax.models.families import llama
from anchor_jax.models.families.family import Config, Family, LayerSpec, Norms, slides

_NORMS = Norms(
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)


def layer(config: Config, number: int) -> LayerSpec:
    assert config.sliding_window_pattern and config.query_pre_attn_scalar
    is_sliding = slides(config, number, (number + 1) % config.sliding_window_pattern != 0)
    return LayerSpec(
        llama.biased(config),
        qk_norm=True,
        query_gain=math.sqrt(config.head_dim / config.query_pre_attn_scalar),
        norms=_NORMS,
        sliding_window=config.sliding_window if is_sliding else None,
        rope="local" if is_sliding else "usual",
    )


def rename(stored: str) -> str | None:
    """The larger checkpoints hold the text model beside one for images."""
    if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", stored):
        return None
    return re.sub(r"^(model\.)?language_model\.", r"\1", stored)


_OWN = {"query_pre_attn_scalar": 256, "sliding_window_pattern": 6, "rope_local_base_freq": 1e4}
_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "sliding_window": 4096,
}
FAMILY = Family(
    "Gemma3ForCausalLM",
    _DEFAULTS | _OWN,
    layer,
    llama.weights,
    unread=("mlp_bias",),
    entries=tuple(_OWN),
    norm_offset=1.0,
    scales_embeddings=True,
    rename=rename,
)
