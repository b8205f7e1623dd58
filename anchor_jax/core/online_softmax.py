"""Softmax attention accumulated a tile of keys at a time, in plain XLA."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from anchor_jax.pallas_kernels.blocks import LOWEST
from anchor_jax.system import hardware


def precision_for(dtype: DTypeLike) -> lax.Precision:
    """Float32 means float32 on a GPU too, where the default would be TF32."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def scores_of(rows: jax.Array, keys: jax.Array) -> jax.Array:
    """Scaled float32 queries [..., R, D] against keys [..., C, D]."""
    return jnp.einsum(
        "...rd,...cd->...rc", rows, keys.astype(jnp.float32), precision=precision_for(keys.dtype)
    )


def operand_dtype(dtype: DTypeLike) -> DTypeLike:
    """In which to multiply arrays of `dtype`. The sums are float32 either way."""
    is_native = dtype == jnp.bfloat16 and hardware.is_faster_in_bfloat16()
    return jnp.bfloat16 if is_native else jnp.float32


def query_scores(rows: jax.Array, keys: jax.Array, scale: float) -> jax.Array:
    """`scores_of`, for `rows` that are `scale` times queries of the keys' dtype."""
    if operand_dtype(keys.dtype) == jnp.float32:
        return scores_of(rows, keys)
    # Only the scale's power of two can stay in the rows without rounding them again.
    rest = 2 * math.frexp(scale)[0]
    narrow = (rows / rest).astype(keys.dtype)
    products = jnp.einsum("...rd,...cd->...rc", narrow, keys, preferred_element_type=jnp.float32)
    return products if rest == 1 else products * rest


class Softmax(NamedTuple):
    """The running maximum [..., R], sum [..., R] and unnormalised output [..., R, D]."""

    top: jax.Array
    total: jax.Array
    weighted: jax.Array

    @classmethod
    def empty(cls, rows: jax.Array) -> "Softmax":
        zeros = jnp.zeros_like(rows[..., 0])
        return cls(zeros + LOWEST, zeros, jnp.zeros_like(rows))

    def add(
        self, scores: jax.Array, values: jax.Array | None, log_weights: jax.Array | None = None
    ) -> "Softmax":
        """Takes in scores [..., R, C], and their values [..., C, D] if the output is wanted.

        `log_weights` [C] raise the scores, by a few nats at most, since the maximum ignores them.
        Minus infinity leaves a score out, which must then be no larger than an earlier one.
        """
        top = jnp.maximum(self.top, scores.max(-1))
        exponents = scores - top[..., None]
        decay = jnp.exp(self.top - top)  # Of the sums so far, if the maximum has moved.
        weights = jnp.exp(exponents if log_weights is None else exponents + log_weights)
        weighted = self.weighted
        if values is not None:
            if (dtype := operand_dtype(values.dtype)) != jnp.float32:
                # Behind the barrier, only the narrow weights are ever written to memory.
                weights = lax.optimization_barrier(weights.astype(dtype))
            weighted = weighted * decay[..., None] + jnp.matmul(
                weights,
                values.astype(dtype),
                precision=precision_for(values.dtype),
                preferred_element_type=jnp.float32,
            )
        return Softmax(top, self.total * decay + weights.sum(-1, jnp.float32), weighted)

    @property
    def out(self) -> jax.Array:
        return self.weighted / self.total[..., None]

    @property
    def lse(self) -> jax.Array:
        return self.top + jnp.log(self.total)
