"""One step of the online softmax, in base 2, on a tile of raw scores."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import LOG2_E, LOWEST
from anchor_jax.pallas_kernels.mosaic.layouts import PER_ROW, along_rows


@dataclasses.dataclass(frozen=True)
class Scale:
    """A score in base 2 is `squashed(product) * factor`."""

    scale: float
    cap: float | None

    @property
    def factor(self) -> float:
        return (self.cap or self.scale) * LOG2_E

    def squashed(self, products: jax.Array) -> jax.Array:
        return products if self.cap is None else jnp.tanh(products * (self.scale / self.cap))

    def slopes(self, weights: jax.Array, squashed: jax.Array, is_mixed: bool) -> jax.Array:
        """`weights`, times the slope of the cap. See `weighed` for `is_mixed`."""
        return weights if self.cap is None else weighed(weights, 1 - squashed * squashed, is_mixed)


def weighed(weights: jax.Array, x: jax.Array, is_mixed: bool) -> jax.Array:
    """Their product. In a tile that `is_mixed` from several segments, 0 cancels a NaN too."""
    return jnp.where(weights == 0, 0.0, weights * x) if is_mixed else weights * x


def start(rows: int) -> tuple[jax.Array, jax.Array]:
    """The running maximum and sum before any key."""
    top, total = (jnp.full((rows,), x, jnp.float32) for x in (LOWEST, 0))
    return plgpu.layout_cast(top, PER_ROW), plgpu.layout_cast(total, PER_ROW)


def update(
    scores: jax.Array, top: jax.Array, total: jax.Array, scale: float
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Returns the tile's weights, the decay of all earlier ones, and the new maximum and sum."""
    weights, decay, new_top = weigh(scores, top, scale)
    return weights, decay, new_top, total * decay + weights.sum(axis=1)


def weigh(scores: jax.Array, top: jax.Array, scale: float) -> tuple[jax.Array, ...]:
    """`update`, for a caller that keeps the sum in its own way."""
    new_top = jnp.maximum(top, scores.max(axis=1) * scale)
    decay = jnp.exp2(top - new_top)
    # Scaling here, not before the maximum, makes each element one FMA and one exp2.
    weights = jnp.exp2(scores * scale - along_rows(new_top, scores.shape[1]))
    return weights, decay, new_top
