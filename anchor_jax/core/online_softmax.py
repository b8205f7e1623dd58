"""Softmax attention accumulated a tile of keys at a time, in plain XLA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from anchor_jax.pallas_kernels.blocks import LOWEST


def precision_for(dtype: DTypeLike) -> lax.Precision:
    """Float32 means float32 on a GPU too, where the default would be TF32."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def scores_of(rows: jax.Array, keys: jax.Array) -> jax.Array:
    """Scaled float32 queries [..., R, D] against keys [..., C, D]."""
    return jnp.einsum(
        "...rd,...cd->...rc", rows, keys.astype(jnp.float32), precision=precision_for(keys.dtype)
    )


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
        self, scores: jax.Array, values: jax.Array | None, counts: jax.Array | None = None
    ) -> "Softmax":
        """Takes in scores [..., R, C], and their values [..., C, D] if the output is wanted.

        Where `counts` is false, a score is left out, but must be no larger than an earlier one.
        """
        top = jnp.maximum(self.top, scores.max(-1))
        weights, decay = jnp.exp(scores - top[..., None]), jnp.exp(self.top - top)
        weights = weights if counts is None else jnp.where(counts, weights, 0)
        weighted = self.weighted
        if values is not None:
            weighted = weighted * decay[..., None] + jnp.matmul(
                weights, values.astype(jnp.float32), precision=precision_for(values.dtype)
            )
        return Softmax(top, self.total * decay + weights.sum(-1), weighted)

    @property
    def out(self) -> jax.Array:
        return self.weighted / self.total[..., None]

    @property
    def lse(self) -> jax.Array:
        return self.top + jnp.log(self.total)
