"""When a float32 model's prefill may multiply in bfloat16."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from anchor_jax.models.decoder.parts import Linear

# By their ids, the arrays that were found to fit. An array never changes, so it is read once.
_FITTING: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def fit_bfloat16(layers: nnx.Module) -> bool:
    """Whether rounding would change no matrix. It would undo the small steps of a fine-tuning."""
    linears = (part for _, part in nnx.iter_modules(layers) if isinstance(part, Linear))
    return all(isinstance(x.weight, nnx.Param) and _fits(x.weight.get_value()) for x in linears)


def _fits(weight: object) -> bool:
    if isinstance(weight, jax.core.Tracer) or not isinstance(weight, jax.Array):
        return False
    if id(weight) not in _FITTING and weight.dtype == jnp.float32:
        # On a CPU these are views, and one layer's matrix at a time bounds the temporaries.
        matrices = (x for shard in weight.addressable_shards for x in np.asarray(shard.data))
        if not any((x.view(np.uint32) << 16).any() for x in matrices):
            _FITTING[id(weight)] = weight
    return id(weight) in _FITTING
