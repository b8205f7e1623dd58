"""LongRoPE rotates a whole sequence differently once it is longer than a *switch*.

Every layer's keys then change. So such a model's cache also holds the tokens before the switch, and
which side it was computed for, and a prefill that ends on the other side runs them again.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.cache.kv_cache import KVCache

type History = tuple[Any, Any]  # The tokens, int32 [B, switch], and the side, bool [B].


def empty(batch_size: int, switch: int) -> History:
    return jnp.zeros((batch_size, switch), jnp.int32), jnp.zeros(batch_size, bool)


def noted(
    cache: KVCache, switch: int, tokens: jax.Array, start: Any, counts: Any, totals: Any
) -> tuple[KVCache, jax.Array]:
    """The cache with a pass's tokens, and which sequences' keys still hold."""
    (earlier, was_long), is_long = _history(cache), totals > switch
    at = (jnp.arange(len(tokens))[:, None], start[:, None] + jnp.arange(tokens.shape[1]))
    is_valid = (start == 0) | (counts == 0) | (is_long == was_long)
    new = earlier.at[at].set(tokens, mode="drop"), jnp.where(counts > 0, is_long, was_long)
    return dataclasses.replace(cache, _history=new), is_valid


def restarted(
    cache: KVCache, switch: int, ids: np.ndarray, counts: np.ndarray
) -> tuple[KVCache, np.ndarray, np.ndarray]:
    """Moves the tokens of stale sequences out of the cache, and in front of `ids`."""
    before, (tokens, was_long) = jax.device_get((cache.lengths, _history(cache)))
    again = np.where((counts > 0) & ((before + counts > switch) != was_long), before, 0)
    if not again.any():
        return cache, ids, counts
    longer = np.zeros((len(ids), (again + counts).max()), np.int32)
    for row, earlier, new, first, count in zip(longer, tokens, ids, again, counts, strict=True):
        row[: first + count] = [*earlier[:first], *new[:count]]
    return cache.truncate(before - again), longer, (again + counts).astype(np.int32)


def _history(cache: KVCache) -> History:
    if cache._history is None:
        raise ValueError("a LongRoPE model needs a cache that its own prefill made")
    return cache._history
