"""AnchorAttention for JAX: sparse causal attention for prefilling long prompts."""

from anchor_jax.attention import anchor_attention, select_stripes
from anchor_jax.config import AnchorConfig
from anchor_jax.layers import AnchorAttention, make_attention_fn
from anchor_jax.stripes import Stripes

__all__ = [
    "AnchorAttention",
    "AnchorConfig",
    "Stripes",
    "anchor_attention",
    "make_attention_fn",
    "select_stripes",
]
