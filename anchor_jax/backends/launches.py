"""How a call's groups are cut into launches, and where each of them lies.

Lists of keys grow with the square of the length, so the GPU kernels take a few groups at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.mask import Mask, run_stops
from anchor_jax.pallas_kernels.blocks import BLOCK, Group

# A launch's lists have room for every key. They may take 256 MiB, or up to 2 GiB where less would
# leave a launch with too few lists to fill the GPU.
_LIST_BYTES, _MOST_LIST_BYTES, _ENOUGH_LISTS = 1 << 28, 1 << 31, 512


class Launches(NamedTuple):
    launches: int
    per_launch: int  # Groups. The last launch is filled up with groups that have no real row.
    groups: Group  # Each field is [B, launches * per_launch].
    table: jax.Array  # The same, as the kernels read it.

    @classmethod
    def of(cls, mask: Mask, step: int, groups: int, most_per_launch: int) -> "Launches":
        launches = ceil_div(groups, most_per_launch)
        per_launch = ceil_div(groups, launches)
        starts = mask.group_starts(step, jnp.arange(launches * per_launch))
        stops = jnp.minimum(starts + step * BLOCK, mask.stop[:, None])
        offsets = jnp.broadcast_to(mask.start[:, None], starts.shape)
        say_stops = stops
        if mask.segments is not None:
            first_rows = jnp.maximum(starts, offsets)
            ends = jnp.take_along_axis(run_stops(mask.segments), first_rows, 1, mode="clip")
            say_stops = jnp.minimum(stops, ends)
        fields = Group(offsets, starts, stops, say_stops, *mask.candidates(step, starts))
        return cls(launches, per_launch, fields, jnp.stack(fields, -1))


def groups_that_fit(lists_per_group: int, keys: int, planes: int) -> int:
    list_bytes = 4 * keys * (1 if planes == 1 else 2)  # A key's id, and its bias if it has one.
    lists = max(_LIST_BYTES // list_bytes, min(_ENOUGH_LISTS, _MOST_LIST_BYTES // list_bytes))
    return max(1, lists // lists_per_group)
