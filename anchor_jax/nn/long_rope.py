"""LongRoPE's frequencies follow a sequence's whole length. A packed segment is a sequence."""

from typing import Any

import jax
import jax.numpy as jnp

from anchor_jax.core.mask import run_stops
from anchor_jax.op import checks


def extents(
    segments: jax.Array | None, places: jax.Array, origin: Any, totals: Any
) -> tuple[Any, Any]:
    """The positions at which each row's sequence starts and stops. Each broadcasts to [B, T].

    Args:
        segments: As in `Mask`, [B, S].
        places: [B, T], the rows' indices into them.
        origin: [B], the position of their index 0. The first segment reaches back to position 0.
        totals: [B], where the whole array's real rows stop.
    """
    if segments is None:
        return 0 * totals[:, None], totals[:, None]
    firsts = jnp.take_along_axis(segments, places, 1, mode="clip")
    stops = jnp.take_along_axis(run_stops(segments), places, 1, mode="clip")
    firsts = jnp.where(firsts > 0, firsts + origin[:, None], 0)
    return firsts, jnp.minimum(stops, (totals - origin)[:, None]) + origin[:, None]


def on_one_side(cached: Any, whole: Any, switch: int) -> Any:
    """Whether the `cached` tokens [B] of sequences that grow to `whole` [B] keep their rotation."""
    crosses = (cached > 0) & (cached <= switch) & (whole > switch)
    if (known := checks.known_value(crosses)) is not None and known.any():
        raise ValueError(
            f"LongRoPE changes its frequencies past {switch:,} tokens, so the cached keys no "
            "longer fit. Run the whole sequence again, or give every call total_lengths."
        )
    return ~crosses
