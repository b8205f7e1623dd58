"""One pass over the layers, scanned so that compile time does not grow with depth."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax import attention
from anchor_jax.dense import dense_attention
from anchor_jax.models import cache as caches
from anchor_jax.models import parallel
from anchor_jax.models.cache import KVCache

if TYPE_CHECKING:
    from anchor_jax.models.llama import Llama

# Replaces a layer's attention. From the rotated query and key, the value and the limit, it returns
# the output and any records, which have the heads as their axis 1.
type Hook = Callable[[jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]


class Pass(NamedTuple):
    hidden: jax.Array  # [B, T, hidden], before the final norm.
    cache: KVCache | None
    records: Any  # The density [layers, B, N], or the hook's records, stacked likewise.


def forward(
    model: "Llama",
    tokens: jax.Array,
    counts: jax.Array,
    cache: KVCache | None = None,
    *,
    continues: bool = False,
    hook: Hook | None = None,
    limit: jax.Array | None = None,
    earlier: Any = None,
) -> Pass:
    """Runs the first `counts` [B] of `tokens` [B, T], and appends them to `cache` if there is one.

    Only if `continues` do they attend to what the cache held before. A `limit` stands in for the
    model's theta or budget. With the records of an `earlier` pass, the hook gets its layer's in
    place of the limit.
    """
    axis = parallel.axis_of(model.mesh)
    cache_specs = None if cache is None else caches.specs(axis)
    by_head: Any = jax.P(None, None, axis)
    whole: Any = jax.P()
    return parallel.on_shards(
        functools.partial(_on_one_device, continues=continues, hook=hook, axis=axis),
        model.mesh,
        (parallel.model_specs(model, axis), whole, whole, cache_specs, whole, by_head),
        Pass(whole, cache_specs, by_head),
    )(model, tokens, counts, cache, limit, earlier)


def _on_one_device(
    model: "Llama",
    tokens: jax.Array,
    counts: jax.Array,
    cache: KVCache | None,
    limit: jax.Array | None,
    earlier: Any,
    *,
    continues: bool,
    hook: Hook | None,
    axis: str | None,
) -> Pass:
    batch_size, length = tokens.shape
    offset = cache.lengths if continues and cache is not None else None
    start = jnp.zeros_like(counts) if offset is None else offset
    positions, stop = start[:, None] + jnp.arange(length), start + counts
    is_real = positions < stop[:, None]
    rotation = model.config.rope.tables(positions)

    def one_layer(carry: tuple[jax.Array, Any], scanned: Any) -> tuple[Any, Any]:
        (x, stores), (index, layer, recorded) = carry, scanned

        def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[jax.Array, Any]:
            updated = None
            if stores is not None:
                slots = jnp.where(is_real, positions, stores[0].shape[2])  # Padding is dropped.
                where = (index, jnp.arange(batch_size)[:, None], slots)
                updated = tuple(
                    store.at[where].set(new, mode="drop")
                    for store, new in zip(stores, (key, value), strict=True)
                )
                if continues:
                    key, value = (store[index] for store in updated)
            if hook is not None:
                out, records = hook(query, key, value, limit if earlier is None else recorded)
            elif model.attention is None:
                out = dense_attention(query, key, value, offset, stop, model.implementation)
                records = jnp.ones((batch_size, query.shape[2]), jnp.float32)
            else:
                (out, *_), records = attention.attend(
                    *(query, key, value, model.attention),
                    scale=None,
                    where=(offset, None, stop),
                    stripes=None,
                    implementation=model.implementation,
                    limit=limit,
                )
            return out, (updated, records)

        x, (stores, records) = layer(x, rotation, attend, axis)
        return (x, stores), records

    # An id outside the vocabulary, which a traced call cannot refuse, becomes NaN.
    x = model.embed_tokens[...].at[jnp.where(is_real, tokens, 0)]
    x = x.get(mode="fill", wrap_negative_indices=False)
    # The whole cache is carried, not scanned over, so that XLA updates it in place.
    stores: Any = None if cache is None else (cache.keys, cache.values)
    (x, stores), records = lax.scan(
        one_layer,
        (x, stores),
        (jnp.arange(model.config.num_hidden_layers), model.layers, earlier),
    )
    return Pass(x, None if cache is None else KVCache(stores[0], stores[1], stop), records)
