"""Where the rows of a call to `AnchorAttention` lie: in their sequences, and in the cache."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from anchor_jax.cache import kv_cache
from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.core.mask import Integers, Mask
from anchor_jax.nn import long_rope, shares
from anchor_jax.op import checks

_MOST_POSITIONS = 2**30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rows:
    """A call's rows. A *position* counts from the start of a sequence, and RoPE turns by it."""

    start: Integers  # [B], the first row's position.
    counts: Integers  # [B], how many rows are real. The rest are padding.
    totals: Integers  # [B], each sequence's whole length, with the rows of later calls.
    ends: jax.Array | None  # [B], where each prompt ends, among the keys.
    positions: jax.Array  # [B, T], of the rows that this device holds.
    is_real: jax.Array  # [B, T]
    segments: jax.Array | None  # [B, S], as in `Mask`.
    axis: str | None  # The mesh's axis that splits the rows.
    # With a cache the keys start at position 0. With none they are the rows' own.
    has_cache: bool

    def mask(self, sliding_window: int | None = None) -> Mask:
        """It counts from the first key."""
        if self.has_cache:
            start, stop = self.start, self.start + self.counts
        else:
            start, stop = np.zeros(len(self.counts), np.int32), self.counts
        return Mask(start, stop, self.segments, sliding_window, self.axis)

    def extents(self) -> long_rope.Extents:
        first_key = 0 * self.start if self.has_cache else self.start
        own_keys = self.positions - first_key[:, None]  # From positions to indices of keys.
        return long_rope.extents(self.segments, own_keys, first_key, self.totals)


def checked_rows(
    shape: tuple[int, ...],
    cache: KVCache | None,
    axis: str | None,
    *,
    seq_lengths: ArrayLike | None,
    q_offset: ArrayLike | None,
    total_lengths: ArrayLike | None,
    prompt_lengths: ArrayLike | None,
    segment_ids: ArrayLike | None,
) -> Rows:
    """From the module's arguments, for inputs whose `shape`, less the features, is [..., T]."""
    *batch_shape, held = shape
    batch_size = int(np.prod(batch_shape))
    length = held * shares.count(axis)

    def per_sequence(name: str, given: ArrayLike | None, default: int, most: int) -> Integers:
        return checks.checked_counts(name, _flat(name, given), default, most, batch_size=batch_size)

    counts = per_sequence("seq_lengths", seq_lengths, length, length).clip(0)
    if cache is not None:
        kv_cache.check_alive(cache)
    start: Integers
    if cache is not None and q_offset is None:
        start = cache.lengths
    else:
        start = per_sequence("q_offset", q_offset, 0, _MOST_POSITIONS)

    totals = start + counts
    if total_lengths is not None:
        totals = per_sequence("total_lengths", total_lengths, 0, _MOST_POSITIONS)
    ends = None
    if prompt_lengths is not None:
        ends = jnp.asarray(per_sequence("prompt_lengths", prompt_lengths, 0, _MOST_POSITIONS))
        ends = ends - start if cache is None else ends

    keys = length if cache is None else cache.capacity
    rows = (shares.first_row(held, axis) + jnp.arange(held))[None]  # [1, T], among the call's.
    return Rows(
        start=start,
        counts=counts,
        totals=totals,
        ends=ends,
        positions=rows + start[:, None],
        is_real=rows < counts[:, None],
        segments=checks.checked_segments(segment_ids, (*batch_shape, keys)),
        axis=axis,
        has_cache=cache is not None,
    )


def _flat(name: str, given: ArrayLike | None) -> Integers | None:
    """[...] as [B]. It stays in NumPy if it is known, and an offset may stay a scalar."""
    if given is None:
        return None
    known = checks.known_value(given)
    array = jnp.asarray(given) if known is None else known
    return array if name == "q_offset" and array.ndim == 0 else array.ravel()


class Stored(NamedTuple):
    """A cache that holds a call's keys and values."""

    cache: KVCache
    layer: jax.Array | int
    axis: str | None  # The mesh's axis that splits the cache.
    fits: jax.Array  # bool [B]. False for a sequence that a call with known values would refuse.


def store(
    cache: KVCache,
    layer: jax.Array | int | None,
    rows: Rows,
    key: jax.Array,
    value: jax.Array,
    axis: str | None,
) -> Stored:
    """Writes `key` and `value` [B, T, K, D]. It raises for what is known to be wrong."""
    _check_shape(cache, key)
    layer = _checked_layer(cache, layer)
    room = cache.capacity * shares.count(axis)
    _check_room(cache, rows, room)

    stop = rows.start + rows.counts
    fits = (cache.lengths >= rows.start) & (rows.start >= 0) & (stop <= room)
    fits &= (layer >= 0) & (layer < len(cache.keys))
    return Stored(kv_cache.written(cache, layer, rows.mask(), key, value, axis), layer, axis, fits)


def _check_shape(cache: KVCache, key: jax.Array) -> None:
    wanted = (len(cache.keys), len(key), cache.capacity, *key.shape[2:])
    if cache.keys.shape != wanted or cache.keys.dtype != key.dtype:
        raise ValueError(
            f"cache holds {cache.keys.dtype}{list(cache.keys.shape)}, but these inputs need "
            f"{key.dtype}{list(wanted)}; use init_cache({len(key)}, capacity, '{key.dtype}')"
        )


def _checked_layer(cache: KVCache, layer: jax.Array | int | None) -> jax.Array | int:
    layers = len(cache.keys)
    if layer is None:
        if layers > 1:
            raise ValueError(f"this cache has {layers} layers, so say which with layer=")
        return 0
    known = checks.known_value(layer)
    if known is not None and not 0 <= known < layers:
        raise ValueError(f"layer must be from 0 to {layers - 1}, got {layer}")
    return layer


def _check_room(cache: KVCache, rows: Rows, room: int) -> None:
    stop = checks.known_value(rows.start + rows.counts)
    if stop is not None and stop.max() > room:
        raise ValueError(f"{stop.max():,} tokens are more than the cache's {room:,}")
    gap = checks.known_value(rows.start - cache.lengths)
    if gap is not None and gap.max() > 0:
        raise ValueError(
            f"q_offset must be at most the cache's lengths, {cache.lengths.tolist()}, "
            f"got {rows.start.tolist()}: the rows would attend to keys that were never written"
        )
