"""The online softmax, a tile of keys at a time. It is in base 2, so a score is in *bits*."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import LOG2_E, LOWEST
from anchor_jax.pallas_kernels.mosaic.layouts import PER_ROW, along_rows, zeros


@dataclasses.dataclass(frozen=True)
class Scaling:
    """From a product `q . k` to a score in bits, which is `squashed(product) * factor`.

    The kernels' `scores` still lack the factor. It goes in with the subtraction of the maximum,
    which makes each element one FMA and one exp2.
    """

    scale: float
    cap: float | None

    @property
    def factor(self) -> float:
        return (self.cap or self.scale) * LOG2_E

    def squashed(self, products: jax.Array) -> jax.Array:
        return products if self.cap is None else jnp.tanh(products * (self.scale / self.cap))

    def through_cap(self, weights: jax.Array, squashed: jax.Array, is_mixed: bool) -> jax.Array:
        """`weights`, times the slope of the cap. See `weighed` for `is_mixed`."""
        return weights if self.cap is None else weighed(weights, 1 - squashed * squashed, is_mixed)


def weighed(weights: jax.Array, x: jax.Array, is_mixed: bool) -> jax.Array:
    """Their product. In a tile that `is_mixed` from several segments, 0 cancels a NaN too."""
    return jnp.where(weights == 0, 0.0, weights * x) if is_mixed else weights * x


class Running(NamedTuple):
    """The softmax of some rows over the keys so far, in float32 registers."""

    result: jax.Array  # [rows, D]: the sum of `exp2(score - top) * value`.
    top: jax.Array  # [rows]: the largest score, in bits.
    total: jax.Array  # [rows]: the sum of `exp2(score - top)`.

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Running":
        return cls(zeros(shape), *start(shape[0]))


class Update(NamedTuple):
    """What a tile does to a `Running`, whose result becomes `decay * result + weights @ V`."""

    weights: jax.Array  # [rows, key_tile]
    decay: jax.Array  # [rows]
    top: jax.Array  # [rows]
    total: jax.Array  # [rows]


def start(rows: int) -> tuple[jax.Array, jax.Array]:
    """The running maximum and sum before any key."""
    top = jnp.full((rows,), LOWEST, jnp.float32)
    total = jnp.full((rows,), 0, jnp.float32)
    return plgpu.layout_cast(top, PER_ROW), plgpu.layout_cast(total, PER_ROW)


def update(scores: jax.Array, top: jax.Array, total: jax.Array, factor: float) -> Update:
    """Takes in a tile's `scores` [rows, key_tile]."""
    weights, decay, new_top = weigh(scores, top, factor)
    return Update(weights, decay, new_top, total * decay + weights.sum(axis=1))


def weigh(
    scores: jax.Array, top: jax.Array, factor: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The weights, decay and top of `update`, for a caller that keeps the sum in its own way."""
    new_top = jnp.maximum(top, scores.max(axis=1) * factor)
    decay = jnp.exp2(top - new_top)
    weights = jnp.exp2(scores * factor - along_rows(new_top, scores.shape[1]))
    return weights, decay, new_top
