"""What a gradient keeps of each layer. The backward pass computes the rest again.

It keeps the layer's input and its stripes, so it never selects twice. If there is room it keeps
attention's output too, which is about as large as the input, and then never attends twice either.
"""

import math

import jax

from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder.layers import Body
from anchor_jax.op import gradient

# Of all the layers' outputs: 4 GiB in 16 bits. An 8B model reaches it at 16k tokens. At 128k they
# would take 34 GB, which an H100 cannot spare.
_MOST_NUMBERS = 2**31


def recomputed(body: Body, config: LlamaConfig, shape: tuple[int, ...]) -> Body:
    """A layer's `body`, for an input whose `shape` on a device is [B, T, hidden]."""
    per_row = config.num_hidden_layers * config.num_attention_heads * config.head_dim
    names = [gradient.STRIPES]
    if math.prod(shape[:-1]) * per_row <= _MOST_NUMBERS:
        names.append(gradient.OUTPUT)
    return jax.checkpoint(body, policy=jax.checkpoint_policies.save_only_these_names(*names))
