"""Makes, fills and grows a model's cache."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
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
        sequences = batch_size // shares.count(parallel.batch_axis(mesh, batch_size))
        shape = (config.num_hidden_layers, sequences, share, heads, config.head_dim)
        keys = jnp.zeros(shape, dtype)
        history = None if switch is None else long_rope.empty(batch_size, switch)
        return KVCache(keys, keys, jnp.zeros(batch_size, jnp.int32), history)

    return parallel.on_shards(zeros, mesh, (), parallel.cache_specs(mesh, batch_size))()


def placed(cache: KVCache, mesh: Mesh | None) -> KVCache:
    """From NumPy arrays."""
    padding = [(0, 0), (0, 0), (0, -cache.capacity % parallel.shares(mesh)), (0, 0), (0, 0)]
    keys, values = (np.pad(x, padding) for x in (cache.keys, cache.values))
    cache = dataclasses.replace(cache, keys=keys, values=values)  # type: ignore[arg-type]

    def put[Tree](spec: jax.P, arrays: Tree) -> Tree:
        return jax.tree.map(lambda x: place(x, parallel.sharding(mesh, spec)), arrays)

    return jax.tree.map(put, parallel.cache_specs(mesh, len(cache.lengths)), cache)


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="batch")
def with_sequence(
    batch: KVCache, slot: int, source: KVCache, source_slot: int, mesh: Mesh | None
) -> KVCache:
    """Copies one sequence into `batch`, in place. It must fit.

    Capacities may differ, unless the mesh splits the tokens: a device's share follows from them.
    """
    sizes = (len(batch.lengths), len(source.lengths))
    batch_axis, source_axis = (parallel.batch_axis(mesh, size) for size in sizes)

    def on_one_device(batch: KVCache, slot: int, source: KVCache, source_slot: int) -> KVCache:
        def copied(into: jax.Array, array: jax.Array) -> jax.Array:
            """Of [B, ...], which every device has whole."""
            return lax.dynamic_update_index_in_dim(into, array[source_slot], slot, 0)

        def moved(into: jax.Array, array: jax.Array) -> jax.Array:
            """Of [L, B, capacity, K, D], whose sequences may lie on several devices."""
            owner, place = divmod(source_slot, array.shape[1])
            sequence = array[:, place, : batch.capacity]
            if source_axis is not None:
                is_owner = lax.axis_index(source_axis) == owner
                sequence = lax.psum(jnp.where(is_owner, sequence, 0), source_axis)
            owner, place = divmod(slot, into.shape[1])
            if batch_axis is not None:
                is_owner = lax.axis_index(batch_axis) == owner
                sequence = jnp.where(is_owner, sequence, into[:, place, : sequence.shape[1]])
            return lax.dynamic_update_index_in_dim(into, sequence[:, None], place, 1)

        return KVCache(
            moved(batch.keys, source.keys),
            moved(batch.values, source.values),
            copied(batch.lengths, source.lengths),
            jax.tree.map(copied, batch._history, source._history),
        )

    batch_specs, source_specs = (parallel.cache_specs(mesh, size) for size in sizes)
    in_specs = (batch_specs, jax.P(), source_specs, jax.P())
    on_mesh = parallel.on_shards(on_one_device, mesh, in_specs, batch_specs)
    return on_mesh(batch, slot, source, source_slot)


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

    spec = parallel.cache_specs(mesh, x.shape[1]).keys
    return parallel.on_shards(functools.partial(lax.map, one_layer), mesh, spec, spec)(x)
