"""When a float32 model's prefill may multiply in bfloat16."""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from anchor_jax.models.decoder.parts import Linear

# By their ids, the arrays that were found to fit. An array never changes, so it is read once.
_FITTING: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def fit_bfloat16(layers: nnx.Module) -> bool:
    """Whether rounding would change no matrix. It would undo the small steps of a fine-tuning."""
    linears = (part for _, part in nnx.iter_modules(layers) if isinstance(part, Linear))
    return all(isinstance(x.weight, nnx.Param) and _fits(x.weight.get_value()) for x in linears)


def _fits(weight: Any) -> bool:
    if isinstance(weight, jax.core.Tracer) or not isinstance(weight, jax.Array):
        return False
    if id(weight) not in _FITTING and weight.dtype == jnp.float32:
        with jax.ensure_compile_time_eval():
            if _has_16_bits(weight):
                _FITTING[id(weight)] = weight
    return id(weight) in _FITTING


@jax.jit
def _has_16_bits(weight: jax.Array) -> jax.Array:
    def of_layer(matrix: jax.Array) -> jax.Array:
        return (jax.lax.bitcast_convert_type(matrix, jnp.uint32) << 16 == 0).all()

    return jax.lax.map(of_layer, weight).all()
