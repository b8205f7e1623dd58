"""Runs the op on query rows that are split along the tokens, over whole keys and values.

Late groups cost far more than early ones, so the groups are cut into *chunks* and dealt out, a
*round* at a time, forwards or backwards. One `all_to_all` takes each row to the device that has its
chunk, and another brings its result home. A chunk is whole groups, so no result changes.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from anchor_jax.backends.tasks import Answer, Attended, Backward, Gradients, Plan, Select, Task
from anchor_jax.core.geometry import ceil_div
from anchor_jax.pallas_kernels.blocks import BLOCK

_ROUNDS = 8  # More would balance better, and each reads all the keys once more.
_PER_ROW = ("query", "lse", "d_out", "delta")

type Local = Callable[[Task, Plan], Answer]


@dataclasses.dataclass(frozen=True)
class Deal:
    """A *place* counts rows from the first group's start, and a *slot* those of one device."""

    devices: int
    groups: int
    step: int

    @property
    def chunk_groups(self) -> int:
        # With fewer rounds than devices, most of an `all_to_all` would be padding.
        return ceil_div(self.groups, self.devices * max(_ROUNDS, self.devices))

    @property
    def chunk_rows(self) -> int:
        return self.chunk_groups * self.step * BLOCK

    @property
    def rounds(self) -> int:
        return ceil_div(self.groups, self.devices * self.chunk_groups)

    @property
    def empty(self) -> int:
        """Chunks that fill up the rounds. They come before place 0, beside the cheapest ones."""
        return self.rounds * self.devices - ceil_div(self.groups, self.chunk_groups)

    def seat(self, round_: Any, device: Any) -> Any:
        """Which of a round's chunks a device gets; and so too which device gets that chunk.

        Counted from the last, rounds run backwards by the parity of their bits. That evens out a
        cost that grows in a line, and from four rounds on one that bends.
        """
        later = self.rounds - 1 - round_
        is_backwards = sum(later >> bit for bit in range(self.rounds.bit_length())) & 1
        return device + is_backwards * (self.devices - 1 - 2 * device)

    def owner(self, place: Any) -> Any:
        return self.seat(*divmod(place // self.chunk_rows + self.empty, self.devices))

    def place(self, device: Any, slot: Any) -> Any:
        round_, row = divmod(slot, self.chunk_rows)
        chunk = round_ * self.devices + self.seat(round_, device) - self.empty
        return chunk * self.chunk_rows + row

    def slots_before(self, device: Any, place: Any) -> Any:
        first = (place // self.chunk_rows + self.empty) // self.devices * self.chunk_rows
        return first + (place - self.place(device, first)).clip(0, self.chunk_rows)

    def most_sent(self, length: int) -> int:
        """From one device that holds `length` rows to one other, wherever in a group they start."""
        devices, homes = np.indices((self.devices, self.devices))
        ends = (homes * length, (homes + 1) * length + self.step * BLOCK - 1)
        low, high = (self.slots_before(devices, x) for x in ends)
        return min(int((high - low).max()), length)


class _Exchange:
    """Between each device's share of [B, T, ...] and its chunks, [rounds, B, rows, ...]."""

    def __init__(self, deal: Deal, task: Task) -> None:
        self.deal, self.mask, self.length = deal, task.mask, task.query.shape[1]
        self.me = lax.axis_index(task.mask.axis)
        self.lead = (task.mask.start % (deal.step * BLOCK))[:, None, None]
        self.others = jnp.arange(deal.devices)[None, :, None]
        self.entries = jnp.arange(deal.most_sent(self.length))[None, None]

    def dealt(self, x: jax.Array) -> jax.Array:
        deal = self.deal
        slots = self._first_slot(self.others, self.me) + self.entries
        rows = deal.place(self.others, slots) - self.lead - self.me * self.length
        received = self._swapped(_take(x, rows))
        slots = jnp.arange(deal.rounds * deal.chunk_rows).reshape(1, deal.rounds, -1)
        slots += self._shift(slots)
        homes = (deal.place(self.me, slots) - self.lead) // self.length
        return _take(received, homes, slots - self._first_slot(self.me, homes)).swapaxes(0, 1)

    def collected(self, x: jax.Array) -> jax.Array:
        deal = self.deal
        slots = self._first_slot(self.me, self.others) + self.entries
        sent = _take(lax.collapse(x.swapaxes(0, 1), 1, 3), slots - self._shift(slots))
        places = self.lead + self.me * self.length + jnp.arange(self.length)[None, None]
        owners = deal.owner(places)
        entries = deal.slots_before(owners, places) - self._first_slot(owners, self.me)
        mine = _take(self._swapped(sent), owners, entries)[:, 0]
        is_real = self.mask.is_real(self.mask.positions(self.length))
        return jnp.where(jnp.expand_dims(is_real, range(2, mine.ndim)), mine, 0)

    def in_order(self, x: jax.Array) -> jax.Array:
        """Every device's [rounds, B, N, a chunk's groups, ...] as [B, N, groups, ...]."""
        deal = self.deal
        rounds, seats = np.divmod(np.arange(deal.empty, deal.rounds * deal.devices), deal.devices)
        chunks = lax.all_gather(x, self.mask.axis)[deal.seat(rounds, seats), rounds]
        return lax.collapse(jnp.moveaxis(chunks, 0, 2), 2, 4)[:, :, : deal.groups]

    def _first_slot(self, owner: Any, home: Any) -> jax.Array:
        return self.deal.slots_before(owner, self.lead + home * self.length)

    def _shift(self, slots: jax.Array) -> jax.Array:
        """A query array starts at its first real row, so the very first chunk moves up."""
        is_first = (self.me == self.deal.owner(0)) & (slots < self.deal.chunk_rows)
        return jnp.where(is_first, self.lead, 0)

    def _swapped(self, x: jax.Array) -> jax.Array:
        return lax.all_to_all(x, self.mask.axis, 1, 1)


def _take(x: jax.Array, *indices: jax.Array) -> jax.Array:
    sequences = jnp.arange(len(x))[:, None, None]
    return x.at[sequences, *indices].get(mode="clip", wrap_negative_indices=False)


def spread(local: Local, task: Any, plan: Plan) -> Answer:
    """For a task whose mask has an axis. The gradients of key and value are this device's part."""
    mask, deal = task.mask, Deal(task.mask.shares, plan.groups, plan.step)
    exchange, size = _Exchange(deal, task), deal.chunk_groups
    given = {name: exchange.dealt(x) for name, x in task._asdict().items() if name in _PER_ROW}
    places = deal.place(exchange.me, jnp.arange(deal.rounds) * deal.chunk_rows)

    def one_chunk(sums: Any, chunk: Any) -> Any:
        place, mine = chunk
        first = mask.start - exchange.lead[:, 0, 0] + place
        start, stop = (
            jnp.maximum(first, mask.start),
            jnp.minimum(first + deal.chunk_rows, mask.stop),
        )
        start, stop = (jnp.where(start < stop, x, 0) for x in (start, stop))
        mine = mine | {"mask": dataclasses.replace(mask, start=start, stop=stop, axis=None)}
        if "planes" in task._fields:
            groups = place // (plan.step * BLOCK) + jnp.arange(size)
            mine["planes"] = jnp.take(task.planes, groups, 2, mode="clip")
        answer = local(task._replace(**mine), dataclasses.replace(plan, groups=size))
        if isinstance(answer, Gradients):
            return (sums[0] + answer.key, sums[1] + answer.value), answer.query
        return sums, answer

    empty = (jnp.zeros(task.key.shape, jnp.float32),) * 2 if isinstance(task, Backward) else None
    sums, found = lax.scan(one_chunk, empty, (places, given))
    if isinstance(task, Select):
        return exchange.in_order(found)
    if sums is not None:
        return Gradients(exchange.collected(found), *sums)
    return Attended(
        exchange.collected(found.out), exchange.collected(found.lse), exchange.in_order(found.kept)
    )
