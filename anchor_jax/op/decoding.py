"""Dense attention of a few rows over a cache, which is read where it lies."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.core.cache import KVCache
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import Softmax, scores_of
from anchor_jax.core.scoring import Scoring

# Keys in a step. A CPU's tile should stay in its cache; a GPU pays for every turn of a loop.
_CPU_TILE, _TILE = 512, 32768


def attend_to_cache(
    query: jax.Array,
    cache: KVCache,
    layer: jax.Array | int,
    mask: Mask,
    scoring: Scoring,
    axis: Any = None,
) -> jax.Array:
    """`query` [B, T, N, D] over the keys of one layer, its own among them.

    Along a mesh's `axis` each device has a share of the cache, and only their softmaxes are joined.
    """
    by_tiles = functools.partial(_by_tiles, query, cache, layer, mask, scoring, axis)
    return lax.platform_dependent(cpu=lambda: by_tiles(_CPU_TILE), default=lambda: by_tiles(_TILE))


def _by_tiles(
    query: jax.Array,
    cache: KVCache,
    layer: jax.Array | int,
    mask: Mask,
    scoring: Scoring,
    axis: Any,
    most: int,
) -> jax.Array:
    batch_size, length, heads, head_dim = query.shape
    kv_heads, width = cache.keys.shape[3], min(most, cache.capacity)
    if mask.sliding_window is not None:
        width = min(width, max(mask.sliding_window + length, _CPU_TILE))
    offset = 0 if axis is None else lax.axis_index(axis) * cache.capacity
    rows = query.swapaxes(1, 2).reshape(batch_size, kv_heads, -1, head_dim)
    rows = rows.astype(jnp.float32) * scoring.scale
    positions = mask.start[:, None] + jnp.tile(jnp.arange(length), heads // kv_heads)
    stop = mask.stop[:, None, None, None]
    firsts = mask.firsts(positions)[:, None, :, None]
    last = jnp.minimum(positions[:, None, :, None], stop - 1)

    def add(tile: jax.Array | int, state: Softmax) -> Softmax:
        at = jnp.minimum(tile * width, cache.capacity - width)  # The last overlaps the one before.
        keys, values = (
            lax.dynamic_slice(x, (layer, 0, at, 0, 0), (1, batch_size, width, kv_heads, head_dim))[
                0
            ]
            for x in (cache.keys, cache.values)
        )
        ids, scores = offset + at + jnp.arange(width), scores_of(rows, keys.swapaxes(1, 2))
        is_visible = (ids >= offset + tile * width) & (ids >= firsts) & (ids <= last)
        scores = jnp.where(is_visible, scoring.capped(scores), -jnp.inf)
        is_read = (ids[:, None] >= firsts[:, :, :1]) & (ids[:, None] < stop)
        return state.add(scores, jnp.where(is_read, values.swapaxes(1, 2), 0))

    if width == cache.capacity:
        state = add(0, Softmax.empty(rows))
    else:
        tiles = -(-jnp.minimum(mask.stop.max() - offset, cache.capacity) // width)
        state = lax.fori_loop(
            jnp.maximum(firsts.min() - offset, 0) // width, tiles, add, Softmax.empty(rows)
        )
    if axis is not None:
        top = lax.pmax(state.top, axis)
        share = jnp.exp(state.top - top)
        state = Softmax(
            top, *lax.psum((state.total * share, state.weighted * share[..., None]), axis)
        )
    out = state.out.reshape(batch_size, heads, length, head_dim).swapaxes(1, 2)
    lse = state.lse.reshape(batch_size, heads, length).swapaxes(1, 2)
    return scoring.with_sink_logits(out, lse)[0].astype(query.dtype)
