"""Sets of keys as bitmasks: bit b of uint32 word w is key `32 * w + b`."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.pallas_kernels.blocks import WORD


def pack(mask: jax.Array) -> jax.Array:
    """bool [..., S] to uint32 [..., ceil(S / 32)]."""
    mask = jnp.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, -mask.shape[-1] % WORD)])
    shifted = mask.reshape(*mask.shape[:-1], -1, WORD).astype(jnp.uint32) << _places()
    return shifted.sum(-1, dtype=jnp.uint32)


def unpack(words: jax.Array, length: int) -> jax.Array:
    bits = (words[..., None] >> _places()) & 1
    return bits.reshape(*words.shape[:-1], -1)[..., :length].astype(bool)


def between(low: jax.Array | int, high: jax.Array, width: int) -> jax.Array:
    """The keys in `[low, high)`, as [..., width] words."""

    def below(limit: jax.Array) -> jax.Array:
        ones = jnp.clip(limit[..., None] - WORD * jnp.arange(width), 0, WORD).astype(jnp.uint32)
        return lax.shift_left(jnp.uint32(1), ones) - 1  # XLA defines 1 << 32 as 0.

    return below(high) & ~below(jnp.asarray(low))


def count(words: jax.Array) -> jax.Array:
    return lax.population_count(words).sum(-1, dtype=jnp.int32)


def union(planes: jax.Array) -> jax.Array:
    """[..., planes, W] to [..., W]."""
    return functools.reduce(jnp.bitwise_or, jnp.unstack(planes, axis=-2))


def numbers_at(planes: jax.Array, ids: jax.Array) -> jax.Array:
    """uint32 [..., len(ids)], whose bit i is that of the key in plane i of [..., planes, W]."""
    words = planes.at[..., ids // WORD].get(mode="promise_in_bounds")
    places = jnp.broadcast_to((ids % WORD).astype(jnp.uint32), words.shape)
    each = jnp.unstack((words >> places) & 1, axis=-2)
    return functools.reduce(jnp.bitwise_or, (bit << i for i, bit in enumerate(each)))


def _places() -> jax.Array:
    return jnp.arange(WORD, dtype=jnp.uint32)
