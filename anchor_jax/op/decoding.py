"""Dense attention over a cache, which is read where it lies."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends import Implementation
from anchor_jax.backends.tasks import FewRows
from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import Softmax
from anchor_jax.core.scoring import Scoring
from anchor_jax.op import deferred
from anchor_jax.op.dense import dense_attention, finished


def decode(
    query: jax.Array,
    cache: KVCache,
    layer: jax.Array | int,
    mask: Mask,
    scoring: Scoring,
    axis: str | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """A few rows, `query` [B, T, N, D], over the keys of one layer, their own among them."""
    # Rows of several segments share their tiles of keys, so one's NaN would reach another's rows.
    # `quarantine.py` prevents that, at the price of a copy of the layer. A lone row needs none.
    may_mix_segments = mask.segments is not None and query.shape[1] > 1
    if may_mix_segments:
        return dense_over_cache(query, cache, layer, mask, scoring, implementation)
    return attend_to_cache(query, cache, layer, mask, scoring, axis, implementation)


def dense_over_cache(
    query: jax.Array,
    cache: KVCache,
    layer: jax.Array | int,
    mask: Mask,
    scoring: Scoring,
    implementation: Implementation = None,
) -> jax.Array:
    """Any number of rows, over a cache that one device holds whole."""
    mask = within(mask, cache.capacity)
    return dense_attention(query, cache.keys, cache.values, mask, implementation, scoring, layer)


def attend_to_cache(
    query: jax.Array,
    cache: KVCache,
    layer: jax.Array | int,
    mask: Mask,
    scoring: Scoring,
    axis: str | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`decode` with no quarantine.

    Along a mesh's `axis` each device has a share of the cache, and only their softmaxes are joined.
    """
    offset = 0 if axis is None else lax.axis_index(axis) * cache.capacity
    task = FewRows(query, cache.keys, cache.values, mask, jnp.int32(layer), jnp.int32(offset))
    state = Softmax(*deferred.call(_by_choice, implementation, *task, scoring))
    if axis is not None:
        state = _joined(state, axis)
    return finished(state, scoring, query.dtype)


def within(mask: Mask, keys: int) -> Mask:
    """Cut to the first `keys`, so that a traced call that overflows reads nothing out of bounds."""
    return dataclasses.replace(
        mask,
        start=mask.start.clip(0),
        stop=mask.stop.clip(0, keys),
        segments=None if mask.segments is None else mask.segments[:, :keys],
    )


def _by_choice(choice: deferred.Choice, *arguments: Any) -> Softmax:
    *task, scoring = arguments
    return choice.direct.attend_few(FewRows(*task), scoring)


def _joined(state: Softmax, axis: str) -> Softmax:
    """The softmax over all the keys, from each device's over its share."""
    top = lax.pmax(state.top, axis)  # [B, T, N]
    factor = jnp.exp(state.top - top)
    total, weighted = lax.psum((state.total * factor, state.weighted * factor[..., None]), axis)
    return Softmax(top, total, weighted)
