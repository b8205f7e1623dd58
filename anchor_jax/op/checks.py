"""Turns a caller's arguments into checked ones, or says what is wrong with them."""

import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from anchor_jax.core.geometry import spanned
from anchor_jax.core.mask import ENDLESS, Integers, Mask, run_starts
from anchor_jax.core.scoring import Scoring
from anchor_jax.core.stripes import Stripes
from anchor_jax.op.sharding import whole_along_tokens

DTYPES = ("float32", "bfloat16", "float16")

type WindowSize = int | jax.Array | tuple[int | jax.Array, int | jax.Array] | None


def batched(*arrays: jax.Array) -> list[jax.Array]:
    """With a batch axis, if the first is [T, N, D]."""
    if getattr(arrays[0], "ndim", None) != 3:
        return list(arrays)
    if any(getattr(x, "ndim", 3) != 3 for x in arrays):
        shapes = [np.shape(x) for x in arrays if x is not None]
        raise ValueError(f"query has no batch axis, so key and value must have none, got {shapes}")
    return [x[None] if hasattr(x, "ndim") else x for x in arrays]


def check_is_causal(bias: object, mask: object, is_causal: object) -> None:
    if bias is not None:
        raise ValueError(
            "anchor attention takes no bias, and its other arguments go by keyword. Use "
            "logits_soft_cap or sink_logits, rotate query and key for positions, or attend densely."
        )
    if mask is not None:
        raise ValueError(
            "anchor_attention takes no mask array. It is causal; give padding as "
            "key_value_seq_lengths, documents as segment_ids and a band as local_window_size. "
            "make_attention_fn takes Flax's masks."
        )
    if not (isinstance(is_causal, bool | np.bool_) and is_causal):
        raise ValueError(
            f"anchor attention is causal, got is_causal={is_causal!r}; "
            "use jax.nn.dot_product_attention to see later keys"
        )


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
    check_heads(query, key, value)


def check_heads(query: jax.Array, key: jax.Array, value: jax.Array | None) -> None:
    """That the shapes fit each other."""
    if value is not None and value.shape[:3] != key.shape[:3]:
        raise ValueError(
            f"value must have key's shape, {key.shape}, but for its head size; got {value.shape}"
        )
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


def check_stripes(stripes: object, query: jax.Array, key: jax.Array) -> None:
    if not isinstance(stripes, Stripes):
        raise TypeError(f"stripes must come from select_stripes, got {type(stripes).__name__}")
    batch_size, heads = stripes._planes.shape[:2]
    made_for = (batch_size, stripes._queries, heads, stripes._keys)
    wanted = (*query.shape[:3], key.shape[1])
    if made_for != wanted:
        raise ValueError(f"stripes were selected for (B, T, N, S) = {made_for}, got {wanted}")


def checked_scoring(
    query: jax.Array, scale: object = None, cap: object = None, sink_logits: ArrayLike | None = None
) -> Scoring:
    heads, head_dim = query.shape[-2:]
    if sink_logits is not None:
        sink_logits = checked_per_head("sink_logits", sink_logits, heads)
    return Scoring(
        scale=checked_scale(scale) or Scoring.usual(head_dim).scale,
        cap=checked_positive("logits_soft_cap", cap),
        sink_logits=sink_logits,
    )


def checked_scale(scale: object) -> float | None:
    if isinstance(scale, jax.core.Tracer):
        raise TypeError("scale must be known when tracing; multiply query by a traced scale")
    return checked_positive("scale", scale)


def checked_positive(name: str, x: object) -> float | None:
    if x is None:
        return None
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{name} must be known when tracing; make it a static argument")
    if isinstance(x, jax.Array | np.ndarray) and x.ndim == 0:
        x = float(x)
    if isinstance(x, bool) or not (isinstance(x, numbers.Real) and 0 < float(x) < math.inf):
        raise ValueError(f"{name} must be a positive number, or None, got {x!r}")
    return float(x)


def checked_window(size: object) -> int | None:
    """`Mask.sliding_window`, where the size cannot be an array."""
    sides = window_sides(size)
    if _has_an_array(sides):
        raise ValueError(
            f"local_window_size must be a Python integer here, got {size!r}; "
            "anchor_attention and make_attention_fn take a traced one"
        )
    return min(int(sides[0]), ENDLESS) if sides else None


def window_sides(size: object) -> tuple[int | jax.Array, ...]:
    """`(left, right)`, or nothing for None. No row sees later keys, whatever the right side."""
    if size is None:
        return ()
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(map(_may_be_a_side, sides)):
        raise ValueError(
            "local_window_size must be an integer from 0, or (left, right), where an integer may "
            f"be a scalar array; got {size!r}. (n - 1, 0) sees the last n keys, and None sees all"
        )
    return sides


def _may_be_a_side(x: object) -> bool:
    if not isinstance(x, jax.Array | np.ndarray):
        return isinstance(x, numbers.Integral) and not isinstance(x, bool) and int(x) >= 0
    if x.ndim != 0 or not jnp.issubdtype(x.dtype, jnp.integer):
        return False
    known = known_value(x)
    return known is None or int(known) >= 0


def _has_an_array(sides: tuple[int | jax.Array, ...]) -> bool:
    return any(isinstance(x, jax.Array | np.ndarray) for x in sides)


def window_as_array(size: object, keys: int) -> jax.Array:
    """An int32 scalar: `ENDLESS` if the window covers all the keys, and -1 if it is negative."""

    def narrowed(side: int | jax.Array) -> jax.Array:
        """To int32, with no wrapping round."""
        if (known := known_value(side)) is not None:
            return jnp.int32(min(int(known), ENDLESS))
        dtype = jnp.iinfo(jnp.result_type(side))
        return jnp.clip(side, max(dtype.min, -1), min(dtype.max, ENDLESS)).astype(jnp.int32)

    left, right = map(narrowed, window_sides(size))
    return jnp.where(right < 0, -1, jnp.where(left >= keys - 1, ENDLESS, left))


def checked_segments(ids: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    """`Mask.segments`, for ids of `shape`: any batch axes, and the keys."""
    if ids is None:
        return None
    known = known_value(ids)
    array = jnp.asarray(ids) if known is None else known
    if not (jnp.issubdtype(array.dtype, jnp.integer) or array.dtype == bool):
        raise TypeError(f"segment_ids must hold integers, got {array.dtype}")
    if array.shape != shape:
        raise ValueError(
            f"segment_ids must have shape {shape}, an id for each key, got {array.shape}"
        )
    array = array.reshape(-1, shape[-1])
    array = whole_along_tokens(jnp.asarray(array)) if known is None else array
    return run_starts(jnp.asarray(array[:, 1:] == array[:, :-1]))


def checked_budgets(x: ArrayLike, heads: int) -> jax.Array:
    """float32 [N]. A traced one that is not above 0 keeps every key."""
    budgets = checked_per_head("head_budgets", x, heads)
    if (known := known_value(x)) is not None and not ((known > 0) & (known < np.inf)).all():
        raise ValueError(f"head_budgets must be finite and above 0, got {known.tolist()}")
    return budgets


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
    segment_ids: ArrayLike | None = None,
    local_window_size: object = None,
) -> Mask:
    """Values that are known now are refused if out of range. Traced ones are clipped."""
    batch_size = math.prod(query.shape[:-3])
    queries = query.shape[-3]
    keys = key.shape[-3]
    if q_offset is None and queries != keys:
        raise ValueError(
            f"query has {queries} rows and key has {keys}, so q_offset must give the first "
            "query's position"
            + (f": {keys - queries} if the queries are the last rows" if keys > queries else "")
        )

    start = checked_counts("q_offset", q_offset, 0, keys, batch_size=batch_size)
    # With a length given, rows may run past the keys as padding. With none, that is a mistake.
    has_lengths = query_seq_lengths is not None or key_value_seq_lengths is not None
    known_offset = known_value(q_offset)
    if known_offset is not None and not has_lengths and known_offset.max() + queries > keys:
        raise ValueError(
            f"{queries} queries from q_offset={known_offset.tolist()} run past the {keys} keys; "
            "key must include the queries' own keys"
        )

    def lengths(name: str, x: ArrayLike | None, most: int) -> Integers:
        if query.ndim == 3 and x is not None and np.shape(x) == ():  # Of the one sequence.
            known = known_value(x)
            x = jnp.reshape(x, 1) if known is None else known.reshape(1)
        return checked_counts(name, x, most, most, batch_size=batch_size)

    stop = jnp.minimum(
        start + lengths("query_seq_lengths", query_seq_lengths, queries),
        lengths("key_value_seq_lengths", key_value_seq_lengths, keys),
    )
    stop = jnp.where(start < 0, 0, jnp.maximum(stop, start))
    segments = checked_segments(segment_ids, key.shape[:-2])
    if _has_an_array(window_sides(local_window_size)):
        window = jnp.broadcast_to(window_as_array(local_window_size, keys), batch_size)
        return Mask(start.clip(0), stop, segments, traced_window=window)
    return Mask(start.clip(0), stop, segments, checked_window(local_window_size))


def checked_counts(
    name: str, x: ArrayLike | None, default: int, most: int, *, batch_size: int
) -> Integers:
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
    advice = "pass the same q_offset, lengths, segment_ids and local_window_size to both calls"
    kinds = [
        (x.segments is None, x.sliding_window, x.traced_window is None)
        for x in (selected, attended)
    ]
    if kinds[0] != kinds[1]:
        raise ValueError(f"stripes were selected for other segments or another window; {advice}")
    # [B, fields], of which the first two are the start and the stop.
    was, now = (jnp.column_stack(jax.tree.leaves(x)) for x in (selected, attended))
    differs = (was != now).any(1)
    if (known := known_value(differs)) is None:
        return differs
    if known.any():
        old = was[:, :2].tolist()
        new = now[:, :2].tolist()
        what = f"the positions {old}, got {new}"
        if old == new:
            what = "other segments or another window"
        raise ValueError(f"stripes were selected for {what}; {advice}")
    return None


def count_groups(queries: int, mask: Mask, group_rows: int) -> int:
    """How many groups the rows of all devices touch, wherever a traced offset may put them."""
    known = mask.known_start
    lead = None if known is None else int((known % group_rows).max())
    return spanned(queries * mask.shares, group_rows, lead)


def known_value(x: ArrayLike | None) -> np.ndarray | None:
    """The value, unless it is traced or lies on another host."""
    hidden = any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True)
        for leaf in jax.tree.leaves(x)
    )
    return None if x is None or hidden else np.asarray(x)
