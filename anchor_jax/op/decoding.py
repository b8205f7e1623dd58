"""Dense attention of a few rows over a cache, which is read where it lies."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from anchor_jax import backends
from anchor_jax.backends.tasks import FewRows
from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import Softmax
from anchor_jax.core.scoring import Scoring
from anchor_jax.op import deferred


def attend_to_cache(
    query: jax.Array,
    cache: KVCache,
    layer: jax.Array | int,
    mask: Mask,
    scoring: Scoring,
    axis: Any = None,
    implementation: backends.Implementation = None,
) -> jax.Array:
    """`query` [B, T, N, D] over the keys of one layer, its own among them.

    Along a mesh's `axis` each device has a share of the cache, and only their softmaxes are joined.
    """
    offset = 0 if axis is None else lax.axis_index(axis) * cache.capacity
    task = FewRows(query, cache.keys, cache.values, mask, jnp.int32(layer), jnp.int32(offset))
    state = Softmax(*deferred.call(_by_choice, implementation, *task, scoring))
    if axis is not None:
        top = lax.pmax(state.top, axis)
        share = jnp.exp(state.top - top)
        state = Softmax(
            top, *lax.psum((state.total * share, state.weighted * share[..., None]), axis)
        )
    return finished(state, scoring, query.dtype)


def finished(state: Softmax, scoring: Scoring, dtype: DTypeLike) -> jax.Array:
    """The output. A row that saw no key is zeros."""
    state = state._replace(total=jnp.where(state.total == 0, 1, state.total))
    return scoring.with_sink_logits(state.out, state.lse)[0].astype(dtype)


def _by_choice(choice: deferred.Choice, *arguments: Any) -> Softmax:
    *task, scoring = arguments
    return choice.direct.attend_few(FewRows(*task), scoring)
