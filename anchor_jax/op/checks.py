"""Turns a caller's arguments into checked ones, or says what is wrong with them."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from anchor_jax.core.geometry import spanned
from anchor_jax.core.mask import Mask
from anchor_jax.core.tasks import (
    Scoring,
)

DTYPES = ("float32", "bfloat16", "float16")


def check_arrays(query: jax.Array, key: jax.Array, value: jax.Array | None) -> None:
    named = {"query": query, "key": key} | ({} if value is None else {"value": value})
    for name, x in named.items():
        if not isinstance(x, jax.Array | np.ndarray):
            raise TypeError(f"{name} must be a JAX or NumPy array, got {type(x).__name__}")
        if x.ndim != 4 or 0 in x.shape:
            raise ValueError(
                f"{name} must be [batch, length, heads, head size], none of them 0, got {x.shape}"
            )
        if x.dtype.name not in DTYPES:
            raise TypeError(f"{name} must be float32, bfloat16 or float16, got {x.dtype}")
        if x.dtype != query.dtype:
            raise TypeError(f"{name} must have query's dtype, {query.dtype}, got {x.dtype}")
    if value is not None and value.shape != key.shape:
        raise ValueError(f"value must have key's shape, {key.shape}, got {value.shape}")
    for axis, what in ((0, "batch size"), (3, "head size")):
        if key.shape[axis] != query.shape[axis]:
            raise ValueError(
                f"key must have query's {what}, {query.shape[axis]}, got {key.shape[axis]}"
            )
    if query.shape[2] % key.shape[2]:
        raise ValueError(
            f"query's {query.shape[2]} heads must be a multiple of key's {key.shape[2]} heads; "
            "the layout is [batch, length, heads, head size]"
        )


def checked_scoring(scale: float | None, head_dim: int) -> Scoring:
    if scale is None:
        return Scoring(1 / math.sqrt(head_dim))
    if isinstance(scale, jax.core.Tracer):
        raise TypeError("scale must be known when tracing; multiply query by a traced scale")
    if isinstance(scale, jax.Array | np.ndarray) and scale.ndim == 0:
        scale = float(scale)
    if not (isinstance(scale, numbers.Real) and 0 < scale < math.inf):
        raise ValueError(f"scale must be a positive number, got {scale!r}")
    return Scoring(float(scale))


def checked_per_head(name: str, x: ArrayLike, heads: int) -> jax.Array:
    """float32 [N]."""
    known = known_value(x)
    array = jnp.asarray(x) if known is None else known
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"{name} must hold numbers, got {array.dtype}")
    if array.shape != (heads,):
        raise ValueError(
            f"{name} must have shape ({heads},), one for each query head, got {array.shape}"
        )
    if known is not None and np.isnan(known).any():
        raise ValueError(f"{name} must hold no NaN, got {known.tolist()}")
    return jnp.asarray(array, jnp.float32)


def checked_mask(
    query: jax.Array,
    key: jax.Array,
    q_offset: ArrayLike | None,
    query_seq_lengths: ArrayLike | None,
    key_value_seq_lengths: ArrayLike | None,
) -> Mask:
    """Values that are known now are refused if out of range. Traced ones are clipped."""
    (batch_size, queries), keys = query.shape[:2], key.shape[1]
    if q_offset is None and queries != keys:
        raise ValueError(
            f"query has {queries} rows and key has {keys}, so q_offset must give the first "
            "query's position"
            + (f": {keys - queries} if the queries are the last rows" if keys > queries else "")
        )

    per_sequence = functools.partial(checked_counts, batch_size=batch_size)
    # With a length given, rows may run past the keys as padding. With none, that is a mistake.
    has_lengths = query_seq_lengths is not None or key_value_seq_lengths is not None
    known_offset = known_value(q_offset)
    start = per_sequence("q_offset", q_offset, 0, keys)
    if known_offset is not None and not has_lengths and known_offset.max() + queries > keys:
        raise ValueError(
            f"{queries} queries from q_offset={known_offset.tolist()} run past the {keys} keys; "
            "key must include the queries' own keys"
        )
    stop = jnp.minimum(
        start + per_sequence("query_seq_lengths", query_seq_lengths, queries, queries),
        per_sequence("key_value_seq_lengths", key_value_seq_lengths, keys, keys),
    )
    stop = jnp.where(start < 0, 0, jnp.maximum(stop, start))
    return Mask(start.clip(0), stop)


def checked_counts(
    name: str, x: ArrayLike | None, default: int, most: int, *, batch_size: int
) -> Any:
    """int32 [B], in NumPy if it is known. Only an offset may be a scalar."""
    known = np.full(batch_size, default) if x is None else known_value(x)
    array = jnp.asarray(x) if known is None else known
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if array.shape != (batch_size,) and not (name == "q_offset" and array.ndim == 0):
        raise ValueError(f"{name} must have shape ({batch_size},), got {array.shape}")
    if known is None:
        return jnp.broadcast_to(jnp.minimum(array.astype(jnp.int32), most), (batch_size,))
    if not ((known >= 0) & (known <= most)).all():
        raise ValueError(f"{name} must be from 0 to {most}, got {known.tolist()}")
    return np.full(batch_size, known, np.int32)


def mask_differs(selected: Mask, attended: Mask) -> jax.Array | None:
    """Raises if the masks are known to differ. If they are traced, says where they do: bool [B]."""
    was, now = known_value(jnp.stack(selected, 1)), known_value(jnp.stack(attended, 1))
    if was is None or now is None:
        return (selected.start != attended.start) | (selected.stop != attended.stop)
    if (was != now).any():
        raise ValueError(
            f"stripes were selected for the positions {was.tolist()}, got {now.tolist()}; "
            "pass the same q_offset and lengths to both calls"
        )
    return None


def count_groups(queries: int, mask: Mask, size: int) -> int:
    known = mask.known_start
    return spanned(queries, size, None if known is None else int((known % size).max()))


def known_value(x: ArrayLike | None) -> np.ndarray | None:
    """The value, unless it is traced or lies on another host."""
    hidden = any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True)
        for leaf in jax.tree.leaves(x)
    )
    return None if x is None or hidden else np.asarray(x)
