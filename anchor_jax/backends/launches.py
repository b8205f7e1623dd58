"""How a call's groups are cut into launches, and where each of them lies.

Lists of keys grow with the square of the length, so the GPU kernels take a few groups at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.mask import Mask, run_stops
from anchor_jax.pallas_kernels.blocks import BLOCK, Group

# A launch's lists have room for every key. They may take 256 MiB, or up to 2 GiB where less would
# leave a launch with too few lists to fill the GPU.
_LIST_BYTES = 1 << 28
_MOST_LIST_BYTES = 1 << 31
_ENOUGH_LISTS = 512


class Launches(NamedTuple):
    """A `launch` is the number of one: a traced int32 scalar, in `scan`."""

    total: int
    groups_per_launch: int  # The last launch is filled up with groups that have no real row.
    groups: Group  # Each field is int32 [B, total * groups_per_launch].
    table: jax.Array  # The same, as the kernels read it: int32 [B, total * groups_per_launch, 6].

    @classmethod
    def of(cls, mask: Mask, step: int, groups: int, most_per_launch: int) -> "Launches":
        """The fewest that hold `groups`, all of one size."""
        total = ceil_div(groups, most_per_launch)
        groups_per_launch = ceil_div(groups, total)

        starts = mask.group_starts(step, jnp.arange(total * groups_per_launch))
        stops = jnp.minimum(starts + step * BLOCK, mask.stop[:, None])
        offsets = jnp.broadcast_to(mask.start[:, None], starts.shape)
        say_stops = stops
        if mask.segments is not None:  # Only the segment of a group's first real row has a say.
            first_rows = jnp.maximum(starts, offsets)
            segment_stops = jnp.take_along_axis(
                run_stops(mask.segments), first_rows, 1, mode="clip"
            )
            say_stops = jnp.minimum(stops, segment_stops)
        low, high = mask.candidates(step, starts)
        fields = Group(offsets, starts, stops, say_stops, low, high)
        return cls(total, groups_per_launch, fields, jnp.stack(fields, -1))

    def scan[State, Found](
        self, one_launch: Callable[[State, jax.Array], tuple[State, Found]], state: State
    ) -> tuple[State, Found]:
        """`lax.scan` over the launches' numbers. What each has found is stacked on a new axis 0."""

        # It counts in its carry: slicing an array of numbers would take a GPU a kernel of its own.
        def counted(
            carry: tuple[jax.Array, State], _: None
        ) -> tuple[tuple[jax.Array, State], Found]:
            launch, state = carry
            state, found = one_launch(state, launch)
            return (launch + 1, state), found

        (_, state), found = lax.scan(counted, (jnp.int32(0), state), length=self.total)
        return state, found

    def start_of(self, launch: jax.Array, mask: Mask, step: int) -> jax.Array:
        """int32 [B, 1]: the position of its first row."""
        return mask.group_starts(step, launch[None] * self.groups_per_launch)

    def positions_of(self, launch: jax.Array, mask: Mask, step: int) -> jax.Array:
        """int32 [B, groups_per_launch * step * 128]: those of its rows, real or not."""
        return self.start_of(launch, mask, step) + jnp.arange(self.groups_per_launch * step * BLOCK)


def joined(by_launch: jax.Array) -> jax.Array:
    """[launches, B, N, n, ...] to [B, N, launches * n, ...]."""
    return lax.collapse(jnp.moveaxis(by_launch, 0, 2), 2, 4)


def groups_that_fit(lists_per_group: int, keys: int, plane_count: int) -> int:
    """In the memory of one launch."""
    entry_bytes = 4 if plane_count == 1 else 8  # A key's id, and its bias if it has one.
    list_bytes = keys * entry_bytes
    to_fill_the_gpu = min(_ENOUGH_LISTS, _MOST_LIST_BYTES // list_bytes)
    lists = max(_LIST_BYTES // list_bytes, to_fill_the_gpu)
    return max(1, lists // lists_per_group)
