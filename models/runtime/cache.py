"""Makes and grows a model's cache."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from anchor_jax.core.cache import KVCache
from anchor_jax.models import parallel
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder import long_rope
from anchor_jax.models.weights.checkpoint import place


def shape_for(config: LlamaConfig, batch_size: int, capacity: int) -> tuple[int, ...]:
    heads = (config.num_key_value_heads, config.head_dim)
    return (config.num_hidden_layers, batch_size, capacity, *heads)


@functools.partial(jax.jit, static_argnums=range(5))
def empty(
    config: LlamaConfig, batch_size: int, capacity: int, dtype: DTypeLike, mesh: Mesh | None
) -> KVCache:
    layers, *sizes, heads, head_dim = shape_for(config, batch_size, capacity)

    def zeros() -> KVCache:
        keys = jnp.zeros((layers, *sizes, heads // parallel.ways(mesh), head_dim), dtype)
        history = config.rope.switch and long_rope.empty(batch_size, config.rope.switch)
        return KVCache(keys, keys, jnp.zeros(batch_size, jnp.int32), history)

    return parallel.on_shards(zeros, mesh, (), parallel.cache_specs(parallel.axis_of(mesh)))()


def placed(cache: KVCache, mesh: Mesh | None) -> KVCache:
    """From NumPy arrays."""

    def put(spec: Any, arrays: Any) -> Any:
        return jax.tree.map(lambda x: place(x, parallel.sharding(mesh, spec)), arrays)

    return jax.tree.map(put, parallel.cache_specs(parallel.axis_of(mesh)), cache)


@functools.partial(jax.jit, static_argnums=1)
def repeated(cache: KVCache, count: int) -> KVCache:
    """Copies of one sequence, as a batch."""
    keys, values = (jnp.concatenate([x] * count, 1) for x in (cache.keys, cache.values))
    rest = jax.tree.map(lambda x: jnp.concatenate([x] * count), (cache.lengths, cache._history))
    return KVCache(keys, values, *rest)


def grown(cache: KVCache, capacity: int) -> KVCache:
    """Consumes `cache`, an array at a time, so that the two never stand whole side by side."""

    def grow(x: jax.Array) -> jax.Array:
        bigger = jnp.pad(x, ((0, 0), (0, 0), (0, capacity - x.shape[2]), (0, 0), (0, 0)))
        if not isinstance(bigger, jax.core.Tracer):
            bigger.block_until_ready()
            x.delete()
        return bigger

    return dataclasses.replace(cache, keys=grow(cache.keys), values=grow(cache.values))
