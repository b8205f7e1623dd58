"""LongRoPE's frequencies follow a sequence's whole length. A packed segment is a sequence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from anchor_jax.core.mask import Integers, run_stops
from anchor_jax.op import checks


class Extents(NamedTuple):
    """The positions at which each row's sequence starts and stops: [B, T], or [B, 1] for all."""

    firsts: Integers
    stops: Integers

    @property
    def lengths(self) -> Integers:
        return self.stops - self.firsts


def extents(
    segments: jax.Array | None, own_keys: jax.Array, first_key: Integers, totals: Integers
) -> Extents:
    """Of a call's rows.

    Args:
        segments: As in `Mask`, [B, S].
        own_keys: [B, T], the rows' indices into them.
        first_key: [B], the position of their index 0. The first segment reaches back to position 0.
        totals: [B], where the whole array's real rows stop.
    """
    if segments is None:
        return Extents(0 * totals[:, None], totals[:, None])
    firsts = jnp.take_along_axis(segments, own_keys, 1, mode="clip")
    stops = jnp.take_along_axis(run_stops(segments), own_keys, 1, mode="clip")
    stops = jnp.minimum(stops, (totals - first_key)[:, None])
    # From indices of keys to positions.
    firsts = jnp.where(firsts > 0, firsts + first_key[:, None], 0)
    return Extents(firsts, stops + first_key[:, None])


def keeps_rotation(extents: Extents, start: Integers, switch: int) -> Integers:
    """bool [B]: whether the cached keys still hold, of the sequence that goes on at `start` [B]."""
    cached = start - extents.firsts[:, 0]
    crosses = (cached > 0) & (cached <= switch) & (extents.lengths[:, 0] > switch)
    if (known := checks.known_value(crosses)) is not None and known.any():
        raise ValueError(
            f"LongRoPE changes its frequencies past {switch:,} tokens, so the cached keys no "
            "longer fit. Run the whole sequence again, or give every call total_lengths."
        )
    return ~crosses
