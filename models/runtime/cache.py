"""Makes and grows a model's cache."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from anchor_jax.cache.kv_cache import KVCache, check_alive
from anchor_jax.core.geometry import ceil_div
from anchor_jax.models import parallel
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder import long_rope
from anchor_jax.models.weights.checkpoint import place
from anchor_jax.nn import shares
from anchor_jax.pallas_kernels.blocks import pad_to


def shape_for(config: LlamaConfig, batch_size: int, capacity: int) -> tuple[int, ...]:
    heads = (config.num_key_value_heads, config.head_dim)
    return (config.num_hidden_layers, batch_size, capacity, *heads)


def check_suits(cache: KVCache, config: LlamaConfig, batch_size: int, dtype: np.dtype) -> None:
    check_alive(cache)
    wanted = shape_for(config, batch_size, cache.capacity)
    if cache.keys.shape != wanted or cache.keys.dtype != dtype:
        raise ValueError(
            f"cache holds {cache.keys.dtype}{list(cache.keys.shape)}, but this model with "
            f"{batch_size} sequences needs {dtype}{list(wanted)}"
        )


@functools.partial(jax.jit, static_argnums=range(5))
def empty(
    config: LlamaConfig, batch_size: int, capacity: int, dtype: DTypeLike, mesh: Mesh | None
) -> KVCache:
    """On a mesh, the capacity is rounded up so that its devices' shares are equal."""
    share = ceil_div(capacity, parallel.shares(mesh))
    heads = config.num_key_value_heads // parallel.ways(mesh)
    switch = config.rope.switch

    def zeros() -> KVCache:
        """One device's part."""
        shape = (config.num_hidden_layers, batch_size, share, heads, config.head_dim)
        keys = jnp.zeros(shape, dtype)
        history = None if switch is None else long_rope.empty(batch_size, switch)
        return KVCache(keys, keys, jnp.zeros(batch_size, jnp.int32), history)

    return parallel.on_shards(zeros, mesh, (), parallel.cache_specs(mesh))()


def placed(cache: KVCache, mesh: Mesh | None) -> KVCache:
    """From NumPy arrays."""
    padding = [(0, 0), (0, 0), (0, -cache.capacity % parallel.shares(mesh)), (0, 0), (0, 0)]
    keys, values = (np.pad(x, padding) for x in (cache.keys, cache.values))
    cache = dataclasses.replace(cache, keys=keys, values=values)  # type: ignore[arg-type]

    def put[Tree](spec: jax.P, arrays: Tree) -> Tree:
        return jax.tree.map(lambda x: place(x, parallel.sharding(mesh, spec)), arrays)

    return jax.tree.map(put, parallel.cache_specs(mesh), cache)


def grown(cache: KVCache, capacity: int, mesh: Mesh | None) -> KVCache:
    """Consumes `cache`, an array at a time, so that the two never stand whole side by side."""

    def grow(x: jax.Array) -> jax.Array:
        bigger = _padded(x, capacity, mesh)
        if not isinstance(bigger, jax.core.Tracer):
            bigger.block_until_ready()
            x.delete()
        return bigger

    return dataclasses.replace(cache, keys=grow(cache.keys), values=grow(cache.values))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _padded(x: jax.Array, capacity: int, mesh: Mesh | None) -> jax.Array:
    if (axis := parallel.sequence_axis(mesh)) is None:
        return pad_to(x, 2, capacity)

    def one_layer(share: jax.Array) -> jax.Array:
        whole = shares.joined(share, axis, capacity)  # [B, the old capacity, K, D]
        return shares.own(pad_to(whole, 1, capacity), axis)

    spec = parallel.cache_specs(mesh).keys
    return parallel.on_shards(functools.partial(jax.lax.map, one_layer), mesh, spec, spec)(x)
