"""Moves long segments to the start of a group, so that each gets the stripes it would get alone.

The op counts its groups from the start of the array. So the rows are spread out for it, with a
*gap* of zeros before each long segment, and gathered again afterwards. A gap is a segment of its
own. A segment that is too short to drop a key anywhere follows the one before it directly.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.mask import Mask, run_starts, run_stops
from anchor_jax.nn import shares
from anchor_jax.op import gradient
from anchor_jax.pallas_kernels.blocks import BLOCK


class Alignment(NamedTuple):
    """Between T rows and the `room` that they are spread over. An index past the end is no row."""

    places: jax.Array  # [B, T], where each row goes.
    sources: jax.Array  # [B, room], which row each place holds.
    mask: Mask  # Of the places.

    def spread_keys(self, x: jax.Array) -> jax.Array:
        """[B, T, ...] to [B, room, ...]."""
        return _moved(x, self.sources, self.places)

    def spread_rows(self, share: jax.Array) -> jax.Array:
        """Likewise, from and to this device's share."""
        axis = self.mask.axis
        return shares.own(self.spread_keys(shares.joined(share, axis)), axis)

    def gathered(self, share: jax.Array) -> jax.Array:
        """The way back."""
        axis = self.mask.axis
        return shares.own(_moved(shares.joined(share, axis), self.places, self.sources), axis)

    def named(self, out: jax.Array) -> jax.Array:
        """The op's output, which a gradient then keeps without the zeros of its gaps."""
        return self.spread_rows(checkpoint_name(self.gathered(out), gradient.OUTPUT))


def alignment(mask: Mask, step: int, lookahead: bool) -> Alignment | None:
    """For rows that start at 0 and see only their own keys. None if no segment can drop a key."""
    if mask.segments is None or mask.sliding_window is not None:
        return None
    batch_size, length = mask.segments.shape
    group = step * BLOCK
    # A group has candidates if it starts past its segment's sink and one more block. With no
    # lookahead, it is the group after that one which first drops any.
    longest_exact = 2 * BLOCK + (0 if lookahead else group)
    if length <= longest_exact:
        return None
    room = length + _most_gap_rows(length, longest_exact + 1, group)
    room = ceil_div(room, mask.shares) * mask.shares

    # Each long segment moves on by what the last one did, and by the gap that it then still needs.
    rows = jnp.arange(length, dtype=jnp.int32)[None]
    stop = mask.stop[:, None]
    lengths = jnp.minimum(run_stops(mask.segments), stop) - mask.segments  # [B, T]
    starts_long = (mask.segments == rows) & (lengths > longest_exact)
    latest_start = jax.lax.cummax(jnp.where(starts_long, rows, 0), 1)
    gaps = -jnp.diff(latest_start, axis=1, prepend=0) % group  # [B, T], before each row.
    places = jnp.where(rows < stop, rows + jnp.cumsum(gaps, 1), room)

    sequences = jnp.arange(batch_size)[:, None]
    sources = jnp.full((batch_size, room), length).at[sequences, places].set(rows, mode="drop")
    ids = mask.segments.at[sequences, sources].get(mode="fill", fill_value=-1)
    segments = run_starts(ids[:, 1:] == ids[:, :-1])
    spread = dataclasses.replace(mask, stop=mask.stop + gaps.sum(1), segments=segments)
    return Alignment(places, sources, spread)


def _most_gap_rows(length: int, shortest: int, group: int) -> int:
    """Among `length` rows, for any layout of long segments, each of `shortest` rows or more.

    Gaps round each span, from one long segment's start to the next one's, up to whole groups. Row
    for row, that costs most for the shortest span, or for the shortest that is one over.
    """
    one_over = shortest + (1 - shortest) % group
    in_spans = length - shortest
    between = max(in_spans * (-span % group) // span for span in (shortest, one_over))
    return group - 1 + between  # With the gap before the first.


@jax.custom_vjp
def _moved(x: jax.Array, sources: jax.Array, places: jax.Array) -> jax.Array:
    """Each sequence's rows at `sources`. No row is taken twice, so the gradient is a gather too."""
    del places
    return x.at[jnp.arange(len(x))[:, None], sources].get(mode="fill", fill_value=0)


def _forward(
    x: jax.Array, sources: jax.Array, places: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _moved(x, sources, places), (sources, places)


def _backward(saved: tuple[jax.Array, jax.Array], d_out: jax.Array) -> tuple[jax.Array, None, None]:
    sources, places = saved
    return _moved(d_out, places, sources), None, None


_moved.defvjp(_forward, _backward)
