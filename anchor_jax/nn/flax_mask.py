"""Reads one of Flax's mask arrays as what the op takes: padding, and segments.

A position that cannot see itself is padding: no row may see it, and it is a segment alone. A mask
is read in the shape that it has, so one with a single row or column costs memory for T entries.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from anchor_jax.core.mask import run_starts
from anchor_jax.op.sharding import whole_along_tokens


class Reading(NamedTuple):
    segments: jax.Array  # int32 [B, T]: where each position's segment starts.
    is_real: jax.Array  # bool [B, T]
    is_expressed: jax.Array  # bool [B]: whether those two say all that the mask says.


def with_all_axes(mask: ArrayLike, query_shape: tuple[int, ...], keys: int) -> jax.Array:
    """[*batch, N, T, S], in which any axis may still be 1."""
    *batch, length, heads, _ = query_shape
    wanted = (*batch, heads, length, keys)
    given = (1,) * (len(wanted) - jnp.ndim(mask)) + jnp.shape(mask)
    if len(given) > len(wanted) or any(x not in (1, y) for x, y in zip(given, wanted, strict=True)):
        raise ValueError(f"mask must broadcast to {wanted}, got {jnp.shape(mask)}")
    return jnp.reshape(mask, given)


def per_sequence(x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """[B, ...], from an array whose first axes broadcast to `batch`."""
    rest = x.shape[len(batch) :]
    return jnp.broadcast_to(x, (*batch, *rest)).reshape(math.prod(batch), *rest)


@jax.jit(static_argnames=("batch", "length", "is_causal"))
def read(
    mask: jax.Array,
    batch: tuple[int, ...],
    length: int,
    is_causal: bool,
    window: jax.Array | None = None,
) -> Reading:
    """Of a mask from `with_all_axes`. Unless `is_causal`, it must have all its rows and columns.

    It need not let a row see the keys that a sliding `window`, a scalar, hides anyway.
    """
    own_batch = mask.shape[:-3]
    mask = per_sequence(mask, own_batch)  # [b, N or 1, T or 1, T or 1]
    is_seen = mask != 0
    if mask.shape[2:] == (length, length):
        reading = _read_square(is_seen, is_causal, window)
    else:
        reading = _read_line(is_seen, length)
    # A mask that is meant to be added to the scores has 0 where a key is seen.
    is_additive = ~(mask >= 0).all((1, 2, 3))
    reading = reading._replace(is_expressed=reading.is_expressed & ~is_additive)
    return Reading(*(per_sequence(x.reshape(own_batch + x.shape[1:]), batch) for x in reading))


def _read_square(is_seen: jax.Array, is_causal: bool, window: jax.Array | None) -> Reading:
    """Of bool [b, N or 1, T, T]."""
    positions = jnp.arange(is_seen.shape[-1])
    rows, keys = positions[None, :, None], positions[None, None, :]
    if is_causal:
        is_seen &= (keys <= rows)[:, None]
    is_real = whole_along_tokens((is_seen[:, 0] & (keys == rows)).any(-1))
    sees_previous = whole_along_tokens((is_seen[:, 0] & (keys == rows - 1)).any(-1))
    segments = run_starts((is_real & sees_previous)[:, 1:])

    wanted = ((keys >= segments[..., None]) & (keys <= rows))[:, None]
    is_right = (is_seen == wanted) | ~is_real[:, None, :, None]
    if window is not None:
        is_right |= (keys < rows - window)[:, None]
    sees_padding = is_seen & ~is_real[:, None, None, :]
    return Reading(segments, is_real, (is_right & ~sees_padding).all((1, 2, 3)))


def _read_line(is_seen: jax.Array, length: int) -> Reading:
    """Of bool [b, N or 1, 1, T], [b, N or 1, T, 1] or [b, N or 1, 1, 1], under causality."""
    hides_rows = is_seen.shape[2] > 1
    by_head = is_seen[..., 0] if hides_rows else is_seen[:, :, 0]  # [b, N or 1, T or 1]
    is_alike = (by_head == by_head[:, :1]).all((1, 2))
    is_real = jnp.broadcast_to(whole_along_tokens(by_head[:, 0]), (len(is_seen), length))
    segments = run_starts(is_real[:, 1:] & is_real[:, :-1])

    # A real row sees back to the first real key, or to position 0 if only rows are hidden.
    first_key = 0 if hides_rows else is_real.argmax(1, keepdims=True)
    is_right = (segments == first_key) | ~is_real
    return Reading(segments, is_real, is_alike & is_right.all(1))
