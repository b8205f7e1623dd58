"""Rotary position embeddings that stay accurate at any position."""

import jax
import jax.numpy as jnp
import numpy as np


def frequencies(head_dim: int, base: float) -> np.ndarray:
    """Radians a position for each pair of dimensions, float64 [D / 2]."""
    return base ** -(np.arange(0, head_dim, 2, dtype=np.float64) / head_dim)


def angles(positions: jax.Array, radians: np.ndarray) -> jax.Array:
    """`positions[..., None] * radians`, reduced to [-pi, pi).

    In float32 that product is off by up to 0.06 radians at position 1M. So count turns in fixed
    point instead, where integer overflow drops the whole turns exactly.
    """
    turns = radians / (2 * np.pi) % 1 * 2.0**32
    whole = np.floor(turns)
    wrapped = positions[..., None].astype(jnp.uint32) * whole.astype(np.uint32)
    signed = jax.lax.bitcast_convert_type(wrapped, jnp.int32).astype(jnp.float32)
    rest = positions[..., None].astype(jnp.float32) * (turns - whole).astype(np.float32)
    return (signed + rest) * (2 * np.pi / 2.0**32)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotates [..., T, N, D] by [..., T, n], pairing dimension i with i + n. The rest stay."""
    pairs = cos.shape[-1]
    low, high, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    parts = [low * cos - high * sin, high * cos + low * sin, rest]
    return jnp.concatenate(parts, -1).astype(x.dtype)
