"""The keys and values of the tokens seen so far."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from anchor_jax.models import parallel
from anchor_jax.models.config import LlamaConfig


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class KVCache:
    """What `Llama.prefill` returns, and continues from.

        _, cache = model.prefill(document)
        logits, _ = model.prefill(question, cache=cache.copy())

    Attributes:
        keys: [layers, B, capacity, K, D], rotated. Each sequence starts at 0, with no padding.
        values: Likewise.
        lengths: int32 [B]. Nothing from a sequence's length on is ever read.
    """

    keys: jax.Array
    values: jax.Array
    lengths: jax.Array

    @property
    def capacity(self) -> int:
        return self.keys.shape[2]

    def copy(self) -> "KVCache":
        """A cache to continue from, since the call that is given a cache consumes it."""
        check_alive(self)
        return jax.tree.map(jnp.copy, self)


def specs(axis: str | None) -> KVCache:
    by_head = jax.P(None, None, None, axis)
    return KVCache(by_head, by_head, jax.P())  # type: ignore[arg-type]


def shape_for(config: LlamaConfig, batch_size: int, capacity: int) -> tuple[int, ...]:
    heads = (config.num_key_value_heads, config.head_dim)
    return (config.num_hidden_layers, batch_size, capacity, *heads)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty(shape: tuple[int, ...], dtype: DTypeLike, mesh: Mesh | None) -> KVCache:
    axis = parallel.axis_of(mesh)

    def zeros() -> KVCache:
        heads = shape[3] // (1 if axis is None else jax.lax.axis_size(axis))
        keys = jnp.zeros((*shape[:3], heads, shape[4]), dtype)
        return KVCache(keys, keys, jnp.zeros(shape[1], jnp.int32))

    return parallel.on_shards(zeros, mesh, (), specs(axis))()


def grown(cache: KVCache, capacity: int) -> KVCache:
    """Consumes `cache`, an array at a time, so that the two never stand whole side by side."""

    def grow(x: jax.Array) -> jax.Array:
        bigger = jnp.pad(x, ((0, 0), (0, 0), (0, capacity - x.shape[2]), (0, 0), (0, 0)))
        if not isinstance(bigger, jax.core.Tracer):
            bigger.block_until_ready()
            x.delete()
        return bigger

    return KVCache(grow(cache.keys), grow(cache.values), cache.lengths)


def check_alive(cache: KVCache) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must come from prefill, got {type(cache).__name__}")
    if not isinstance(cache.keys, jax.core.Tracer) and cache.keys.is_deleted():
        raise ValueError(
            "this cache was consumed by an earlier call. Use the cache which that call returned, "
            "or pass cache.copy() to use one twice."
        )
