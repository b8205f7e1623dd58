"""What a gradient keeps of each layer. The backward pass computes the rest again."""

import jax

from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder.layers import Body


def recomputed(body: Body, config: LlamaConfig, shape: tuple[int, ...]) -> Body:
    """A layer's `body` that keeps only its input, whose `shape` on a device is [B, T, hidden]."""
    del config, shape
    return jax.checkpoint(body)
