"""The op inside Flax modules."""

from anchor_jax.nn.attention_fn import make_attention_fn
from anchor_jax.nn.module import AnchorAttention

__all__ = ["AnchorAttention", "make_attention_fn"]
