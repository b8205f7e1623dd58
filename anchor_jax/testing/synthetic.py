"""Synthetic queries and keys whose stripes are scattered, and differ by head and by group."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from anchor_jax.pallas_kernels.blocks import BLOCK


@functools.partial(jax.jit, static_argnames=("shape", "kv_heads", "dtype", "step"))
def striped_inputs(
    seed: int,
    shape: tuple[int, int, int, int],
    kv_heads: int,
    dtype: DTypeLike = jnp.float32,
    step: int = 4,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Synthetic query of `shape` [B, T, N, D], and key and value [B, T, kv_heads, D].

        query, key, value = striped_inputs(0, (1, 2048, 4, 64), kv_heads=2)

    Keys are independent normals. Each group of each query head looks in a direction of its own,
    which its blocks and rows stray from. Scores have a deviation of about 3 nats, so the keys
    that lie along a group's direction stand out, and a threshold sets how many.

    Args:
        seed: Of the random draws.
        shape: The query's, [B, T, N, D].
        kv_heads: K, which should divide N.
        dtype: Of all three arrays.
        step: Blocks in a group, as in the `AnchorConfig` that the arrays are for.

    Returns:
        Query [B, T, N, D], key [B, T, K, D] and value [B, T, K, D].
    """
    batch_size, length, heads, head_dim = shape
    seeds = jax.random.split(jax.random.key(seed), 5)

    def shared_by(seed: jax.Array, rows: int) -> jax.Array:
        draws = jax.random.normal(seed, (batch_size, -(-length // rows), heads, head_dim))
        return draws[:, jnp.arange(length) // rows]

    query = 2.8 * shared_by(seeds[0], step * BLOCK) + 0.7 * shared_by(seeds[1], BLOCK)
    query += jax.random.normal(seeds[2], shape)
    key, value = (jax.random.normal(s, (batch_size, length, kv_heads, head_dim)) for s in seeds[3:])
    return query.astype(dtype), key.astype(dtype), value.astype(dtype)


@jax.jit
def with_sink(
    query: jax.Array, key: jax.Array, value: jax.Array, nats: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Every row scores the first key `nats`, so a given budget drops more the higher it is.

    Below zero, the other scores shrink by `2**nats`, until no key is faint enough to drop. As in
    real models, the first value is negligible: the output is what the other keys add.
    """
    whole = jnp.floor(nats)  # In two parts, since 16 bits would move the score in large steps.
    sink = jnp.stack([whole, nats - whole]) * (math.sqrt(query.shape[3]) / 4)
    query = (query * jnp.exp2(jnp.minimum(nats, 0)).astype(query.dtype)).at[..., :2].set(4)
    key = key.at[..., :2].set(0).at[:, 0].set(0).at[:, 0, :, :2].set(sink.astype(key.dtype))
    return query, key, value.at[:, 0].set(0)
