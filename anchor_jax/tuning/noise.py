"""Stochastic rounding, and the perturbations that are made with it."""

import jax
import jax.numpy as jnp

from anchor_jax.models.weights.quantized import top_level

# The grid's ends, in standard deviations. Clipping there shortens the estimate by 0.012%, and a
# grid that does not depend on the draw needs no pass to find its largest value.
_REACH = 4.0

# The copies of a perturbation u, which are streams of its key. Stream 0 draws u.
TRIAL = 1  # u1, along which the slope is measured.
UPDATE = 2  # u2, along which the weights move.


def round_stochastically(key: jax.Array, x: jax.Array) -> jax.Array:
    """A whole number next to `x`, whose mean is `x`."""
    # By magnitude: in float32, `1 - tiny` is 1, which would lose small negative values alone.
    size = jnp.abs(x)
    low = jnp.floor(size)
    # A float32 uniform has 23 bits, too few for the chances in an update. These are 32.
    chance = ((size - low) * 2.0**32).astype(jnp.uint32)
    return jnp.sign(x) * (low + (jax.random.bits(key, x.shape, jnp.uint32) < chance))


def perturbation(key: jax.Array, shape: tuple[int, ...], bits: int | None, copy: int) -> jax.Array:
    """u ~ N(0, I), rounded to `bits`. The copies share u, and are rounded independently."""
    normal = jax.random.normal(jax.random.fold_in(key, 0), shape, jnp.float32)
    if bits is None:
        return normal
    grid = _REACH / top_level(bits)
    levels = (normal / grid).clip(-top_level(bits), top_level(bits))
    return grid * round_stochastically(jax.random.fold_in(key, copy), levels)
