"""LongRoPE rotates a whole sequence differently once it is longer than a *switch*.

Every layer's keys then change. So such a model's cache also holds the tokens before the switch, and
which side it was computed for, and a prefill that ends on the other side runs them again.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.cache.kv_cache import History, KVCache


def empty(batch_size: int, switch: int) -> History:
    return History(jnp.zeros((batch_size, switch), jnp.int32), jnp.zeros(batch_size, bool))


def noted(
    cache: KVCache,
    switch: int,
    tokens: jax.Array,
    start: jax.Array,
    counts: jax.Array,
    totals: jax.Array,
) -> tuple[KVCache, jax.Array]:
    """The cache with a pass's tokens in its history, and which sequences' keys still hold [B]."""
    first_tokens, was_long = _history(cache)
    is_long = totals > switch
    is_valid = (start == 0) | (counts == 0) | (is_long == was_long)

    sequences = jnp.arange(len(tokens))[:, None]
    positions = start[:, None] + jnp.arange(tokens.shape[1])  # [B, T]
    history = History(
        first_tokens.at[sequences, positions].set(tokens, mode="drop"),
        jnp.where(counts > 0, is_long, was_long),
    )
    return dataclasses.replace(cache, _history=history), is_valid


def restarted(
    cache: KVCache, switch: int, ids: np.ndarray, counts: np.ndarray
) -> tuple[KVCache, np.ndarray, np.ndarray]:
    """Moves the tokens of stale sequences out of the cache, and in front of `ids`."""
    before, history = jax.device_get((cache.lengths, _history(cache)))
    is_stale = (counts > 0) & ((before + counts > switch) != history.is_long)
    again = np.where(is_stale, before, 0)  # [B], how many tokens are run again.
    if not again.any():
        return cache, ids, counts

    longer = np.zeros((len(ids), (again + counts).max()), np.int32)
    for sequence, (old, new) in enumerate(zip(again, counts, strict=True)):
        longer[sequence, :old] = history.first_tokens[sequence, :old]
        longer[sequence, old : old + new] = ids[sequence, :new]
    return cache.truncate(before - again), longer, (again + counts).astype(np.int32)


def _history(cache: KVCache) -> History:
    if cache._history is None:
        raise ValueError("a LongRoPE model needs a cache that its own prefill made")
    return cache._history
