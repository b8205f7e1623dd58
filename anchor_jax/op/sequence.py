"""Runs the op on query rows that are split along the tokens, over whole keys and values.

Late groups cost far more than early ones, so the groups are cut into *parcels* and dealt out, one
to each device in a *lap*, forwards or backwards. One `all_to_all` takes each row from its *home* to
the *owner* of its parcel, and another brings its result back. A parcel is whole groups, so no
result changes.

A row has two numbers here. Its *place* counts from the start of the first group, and its *slot*
counts the rows that its owner is dealt.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from anchor_jax.backends.tasks import (
    Answer,
    Attended,
    AttendOnStripes,
    Backward,
    Gradients,
    Plan,
    Task,
)
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.mask import Integers
from anchor_jax.pallas_kernels.blocks import BLOCK

_LAPS = 8  # More would balance better, and each reads all the keys once more.
_PER_ROW = ("query", "lse", "d_out", "delta")  # The fields of a task that are [B, T, ...].

type Local = Callable[[Task, Plan], Answer]  # Runs a task on this device alone.
type _KeySums = tuple[jax.Array, jax.Array] | None  # The gradients of key and value, if wanted.


@dataclasses.dataclass(frozen=True)
class Deal:
    """Who gets which rows. Its methods take NumPy or JAX integers, and broadcast."""

    devices: int
    groups: int
    step: int

    @property
    def parcel_groups(self) -> int:
        # With fewer laps than devices, most of an `all_to_all` would be padding.
        return ceil_div(self.groups, self.devices * max(_LAPS, self.devices))

    @property
    def parcel_rows(self) -> int:
        return self.parcel_groups * self.step * BLOCK

    @property
    def laps(self) -> int:
        return ceil_div(self.groups, self.devices * self.parcel_groups)

    @property
    def empty(self) -> int:
        """Parcels that fill up the laps. They come before place 0, beside the cheapest ones."""
        return self.laps * self.devices - ceil_div(self.groups, self.parcel_groups)

    def seat(self, lap: Integers, device: Integers) -> Integers:
        """Which of a lap's parcels a device gets; and so too which device gets that parcel.

        Counted from the last, laps run backwards by the parity of their bits. That evens out a
        cost that grows in a line, and from four laps on one that bends.
        """
        later = self.laps - 1 - lap
        is_backwards = sum(later >> bit for bit in range(self.laps.bit_length())) & 1
        return device + is_backwards * (self.devices - 1 - 2 * device)

    def owner(self, place: Integers) -> Integers:
        lap, seat = divmod(place // self.parcel_rows + self.empty, self.devices)
        return self.seat(lap, seat)

    def place(self, owner: Integers, slot: Integers) -> Integers:
        lap, row = divmod(slot, self.parcel_rows)
        parcel = lap * self.devices + self.seat(lap, owner) - self.empty
        return parcel * self.parcel_rows + row

    def slots_before(self, owner: Integers, place: Integers) -> Integers:
        """How many of a device's slots hold earlier places."""
        lap_start = (place // self.parcel_rows + self.empty) // self.devices * self.parcel_rows
        return lap_start + (place - self.place(owner, lap_start)).clip(0, self.parcel_rows)

    def most_sent(self, length: int) -> int:
        """From one home that holds `length` rows to one owner, wherever in a group they start."""
        owners, homes = np.indices((self.devices, self.devices))
        first = self.slots_before(owners, homes * length)
        stop = self.slots_before(owners, (homes + 1) * length + self.step * BLOCK - 1)
        return min(int((stop - first).max()), length)


class _Exchange:
    """Between each device's share of [B, T, ...] and its parcels, [laps, B, rows, ...].

    What travels is [B, devices, entries, ...]: an *entry* counts the rows that one home sends to
    one owner.
    """

    def __init__(self, deal: Deal, task: Task) -> None:
        self.deal = deal
        self.mask = task.mask
        self.length = task.query.shape[1]  # Of a share.
        self.me = lax.axis_index(task.mask.axis)
        # [B, 1, 1]: the place of the first query row.
        self.lead = (task.mask.start % (deal.step * BLOCK))[:, None, None]
        self.others = jnp.arange(deal.devices)[None, :, None]
        self.entries = jnp.arange(deal.most_sent(self.length))[None, None]

    def dealt(self, share: jax.Array) -> jax.Array:
        deal = self.deal
        # As a home: from each owner's slots to indices in this share.
        slots = self._first_slot(self.others, self.me) + self.entries
        indices = deal.place(self.others, slots) - self.lead - self.me * self.length
        received = self._swapped(_take(share, indices))

        # As an owner: from its own slots to the home and the entry of each.
        slots = jnp.arange(deal.laps * deal.parcel_rows).reshape(1, deal.laps, -1)
        slots += self._shift(slots)
        homes = (deal.place(self.me, slots) - self.lead) // self.length
        return _take(received, homes, slots - self._first_slot(self.me, homes)).swapaxes(0, 1)

    def collected(self, parcels: jax.Array) -> jax.Array:
        """The way back. Rows that are not real come out as zeros."""
        deal = self.deal
        # As an owner: the slots that go to each home.
        slots = self._first_slot(self.me, self.others) + self.entries
        by_slot = lax.collapse(parcels.swapaxes(0, 1), 1, 3)  # [B, slots, ...]
        sent = _take(by_slot, slots - self._shift(slots))

        # As a home: from its own places to the owner and the entry of each.
        places = self.lead + self.me * self.length + jnp.arange(self.length)[None, None]
        owners = deal.owner(places)
        entries = deal.slots_before(owners, places) - self._first_slot(owners, self.me)
        share = _take(self._swapped(sent), owners, entries)[:, 0]
        is_real = self.mask.is_real(self.mask.positions(self.length))
        return jnp.where(jnp.expand_dims(is_real, range(2, share.ndim)), share, 0)

    def in_order(self, x: jax.Array) -> jax.Array:
        """Every device's [laps, B, N, a parcel's groups, ...] as [B, N, groups, ...]."""
        deal = self.deal
        laps, seats = np.divmod(np.arange(deal.empty, deal.laps * deal.devices), deal.devices)
        parcels = lax.all_gather(x, self.mask.axis)[deal.seat(laps, seats), laps]
        return lax.collapse(jnp.moveaxis(parcels, 0, 2), 2, 4)[:, :, : deal.groups]

    def _first_slot(self, owner: Integers, home: Integers) -> Integers:
        """The first of an owner's slots that a home fills."""
        return self.deal.slots_before(owner, self.lead + home * self.length)

    def _shift(self, slots: Integers) -> jax.Array:
        """A query array starts at its first real row, so the very first parcel moves up."""
        first_owner = self.deal.owner(np.zeros((), np.int32))
        is_first = (self.me == first_owner) & (slots < self.deal.parcel_rows)
        return jnp.where(is_first, self.lead, 0)

    def _swapped(self, x: jax.Array) -> jax.Array:
        return lax.all_to_all(x, self.mask.axis, 1, 1)


def _take(x: jax.Array, *indices: Integers) -> jax.Array:
    """From each sequence, at its own indices."""
    sequences = jnp.arange(len(x))[:, None, None]
    return x.at[sequences, *indices].get(mode="clip", wrap_negative_indices=False)


def spread(local: Local, task: Task, plan: Plan) -> Answer:
    """For a task whose mask has an axis. The gradients of key and value are this device's part."""
    mask = task.mask
    deal = Deal(mask.shares, plan.groups, plan.step)
    exchange = _Exchange(deal, task)
    dealt = {name: exchange.dealt(x) for name, x in task._asdict().items() if name in _PER_ROW}
    places = deal.place(exchange.me, jnp.arange(deal.laps) * deal.parcel_rows)  # Of each parcel.

    def one_parcel(
        sums: _KeySums, parcel: tuple[Integers, dict[str, Any]]
    ) -> tuple[_KeySums, Attended | jax.Array]:
        """A call of its own, whose real rows are those of the parcel."""
        place, rows = parcel
        position = mask.start - exchange.lead[:, 0, 0] + place  # [B]
        start = jnp.maximum(position, mask.start)
        stop = jnp.minimum(position + deal.parcel_rows, mask.stop)
        start, stop = (jnp.where(start < stop, x, 0) for x in (start, stop))
        own_mask = dataclasses.replace(mask, start=start, stop=stop, axis=None)
        own = task._replace(mask=own_mask, **rows)
        if isinstance(own, AttendOnStripes | Backward):
            groups = place // (plan.step * BLOCK) + jnp.arange(deal.parcel_groups)
            own = own._replace(planes=jnp.take(own.planes, groups, 2, mode="clip"))

        own_plan = dataclasses.replace(plan, groups=deal.parcel_groups, starts_at_zero=False)
        answer = local(own, own_plan)
        if not isinstance(answer, Gradients):
            return None, answer
        assert sums is not None
        return (sums[0] + answer.key, sums[1] + answer.value), answer.query

    zeros: _KeySums = None
    if isinstance(task, Backward):
        zero = jnp.zeros(task.key.shape, jnp.float32)
        zeros = (zero, zero)
    sums, found = lax.scan(one_parcel, zeros, (places, dealt))

    if isinstance(found, Attended):
        out = exchange.collected(found.out)
        lse = exchange.collected(found.lse)
        return Attended(out, lse, exchange.in_order(found.kept))
    if sums is not None:
        return Gradients(exchange.collected(found), *sums)
    return exchange.in_order(found)  # The planes.
