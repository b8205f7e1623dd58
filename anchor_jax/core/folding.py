"""Stripes in half the memory, for sequences that start at 0.

Group g has no candidate past its own start, so the g-th from the end fits behind it, backwards.
"""

import jax
import jax.numpy as jnp


def folded(planes: jax.Array) -> jax.Array:
    """[B, N, groups, planes, W] in half as many groups."""
    return (planes | jnp.flip(planes, (2, 4)))[:, :, : (planes.shape[2] + 1) // 2]


def unfolded(half: jax.Array, groups: int) -> jax.Array:
    """Past its candidates, where no backend looks, a group keeps its partner's bits."""
    return jnp.concatenate([half, jnp.flip(half[:, :, : groups // 2], (2, 4))], 2)
