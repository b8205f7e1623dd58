"""The expansion kernel: from each key's code to a sorted list of all that a group can see.

In: one launch's planes, uint32 [B, N, groups, planes, W], and the table of groups.
Out: its `Lists`, over (B, N, groups).
Grid: a thread block for each list.

A thread block goes through the keys a *stretch* of 4,096 at a time, in which each thread has one
word of 32. A running sum over the threads' counts says at which entry each thread's keys begin.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, Group, Lists, div, div_up, pad_to, rem
from anchor_jax.pallas_kernels.mosaic import sums
from anchor_jax.pallas_kernels.mosaic.compat import load_uncoalesced
from anchor_jax.pallas_kernels.mosaic.layouts import PER_THREAD, THREADS, WARPS, iota
from anchor_jax.pallas_kernels.mosaic.options import Options
from anchor_jax.pallas_kernels.sampling import log_weights

STRETCH = THREADS * WORD


class _Inputs[A](NamedTuple):
    planes: A  # int32 [lists, planes, W], where W is whole stretches.
    table: A  # int32 [B, G, 6]: see `Group`.
    launch: A  # int32 [1]


def expand_lists(
    planes: jax.Array,
    table: jax.Array,
    launch: jax.Array,
    *,
    keys: int,
    kv_heads: int,
    nats: float,
    has_lead_in: bool,
    options: Options,
) -> Lists[jax.Array]:
    """The lists of one launch, over (B, N, its groups).

    Args:
        planes: The launch's codes, [B, N, groups, planes, W]. Only its candidates' are read.
        table: Of every launch's groups. See `Group`.
        launch: Its number.
        keys, kv_heads: S and K.
        nats: The unit of the biases.
        has_lead_in: Starts a list with `dropped % 128` entries that no row sees, so that its
            window's keys keep their places in the tiles. Or one segment's stripes would change how
            another's sums round.
    """
    batch_size, heads, groups, plane_count, words = planes.shape
    list_count = batch_size * heads * groups
    room = pl.cdiv(keys, BLOCK) * BLOCK
    planes = pad_to(lax.collapse(planes, 0, 3), 2, pl.cdiv(words, THREADS) * THREADS)

    def body(inputs: _Inputs[Ref], outs: Lists[Ref], warp_sums: Ref) -> None:
        number = lax.axis_index("list")
        group_in_call = inputs.launch[0] * groups + rem(number, groups)
        batch = div(number, heads * groups)
        group = Group.load(inputs.table, batch, group_in_call)
        work = _List(number, group, inputs.planes, outs, warp_sums, options)
        entries = work.write(nats, has_lead_in)
        kv_head = div(number, groups * heads // kv_heads)  # Counted over (B, K).
        work.store_scalar(outs.ranks, _rank(entries, kv_head))

    per_list = jax.ShapeDtypeStruct((list_count, 1), jnp.int32)
    biases = jax.ShapeDtypeStruct((list_count, room), jnp.float32)
    lists = options.run(
        body,
        "anchor_expand",
        inputs=_Inputs(lax.bitcast_convert_type(planes, jnp.int32), table, launch.reshape(1)),
        outputs=Lists(
            ids=jax.ShapeDtypeStruct((list_count, room), jnp.int32),
            dropped=per_list,
            ranks=per_list,
            biases=biases if plane_count > 1 else None,
        ),
        scratch=plgpu.SMEM((WARPS,), jnp.int32),
        grid={"list": list_count},
    )
    return lists._replace(dropped=lists.dropped[:, 0], ranks=lists.ranks[:, 0])


@dataclasses.dataclass(frozen=True)
class _List:
    """One thread block's work. Its arrays are int32 [128]: a word, or a count, for each thread."""

    number: jax.Array
    group: Group
    planes: Ref  # Every list's, in global memory.
    outs: Lists[Ref]  # Likewise.
    warp_sums: Ref  # int32 [4] in shared memory, for `sums.running`.
    options: Options

    def write(self, nats: float, has_lead_in: bool) -> jax.Array:
        """All but its rank. Returns the number of its entries."""
        thread = iota(THREADS, PER_THREAD)
        zeros = plgpu.layout_cast(jnp.zeros(THREADS, jnp.int32), PER_THREAD)
        first_stretch = div(self.group.sink, STRETCH)
        stop_stretch = div_up(self.group.stop, STRETCH)

        def count_stretch(stretch: jax.Array, counts: jax.Array) -> jax.Array:
            seen, _ = self._words(stretch)
            return counts + _count_bits(seen)

        def write_stretch(stretch: jax.Array, written: jax.Array) -> jax.Array:
            seen, planes = self._words(stretch)
            before_mine, in_stretch = self._running_sum(_count_bits(seen))
            first_keys = stretch * STRETCH + WORD * thread

            def write_bit(bit: jax.Array, entry: jax.Array) -> jax.Array:
                """Here a key's position becomes an entry of the list: each thread's next one."""
                is_seen = (seen >> bit) & 1
                self._store(self.outs.ids, entry, first_keys + bit, is_seen)
                if self.outs.biases is not None:
                    code_bits = (((word >> bit) & 1) << i for i, word in enumerate(planes))
                    codes = functools.reduce(jnp.bitwise_or, code_bits)
                    self._store(self.outs.biases, entry, log_weights(codes) * (1 / nats), is_seen)
                return entry + is_seen

            unroll = not self.options.interpret
            lax.fori_loop(0, WORD, write_bit, written + before_mine, unroll=unroll)
            return written + in_stretch

        lead_in = zeros
        if has_lead_in:  # Its length depends on the list's, so count the keys before writing any.
            counts = lax.fori_loop(first_stretch, stop_stretch, count_stretch, zeros)
            _, seen_keys = self._running_sum(counts)
            lead_in = (self.group.stop - seen_keys) & (BLOCK - 1)
            # Its entries are gathered like any others, so they hold key 0, which is in bounds.
            self._store(self.outs.ids, thread, zeros, jnp.where(thread < lead_in, 1, zeros))
        entries = lax.fori_loop(first_stretch, stop_stretch, write_stretch, lead_in)
        self.store_scalar(self.outs.dropped, self.group.stop - (entries - lead_in))
        return entries

    def store_scalar(self, ref: Ref, value: jax.Array) -> None:
        """Into its place in [lists, 1], from the first thread."""
        thread = iota(THREADS, PER_THREAD)
        is_first = 1 - jnp.minimum(thread, 1)
        self._store(ref, thread, value, is_first)

    def _store(self, ref: Ref, entry: jax.Array, value: jax.Array, is_wanted: jax.Array) -> None:
        self.options.moves.store_where(ref, self.number, entry, value, is_wanted)

    def _words(self, stretch: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """Which of each thread's 32 keys the group sees; and the planes of its stripes' codes."""
        group = self.group
        first_keys = stretch * STRETCH + WORD * iota(THREADS, PER_THREAD)

        def below(position: jax.Array) -> jax.Array:
            """The bits of the keys before it."""
            count = jnp.maximum(position - first_keys, 0)
            return jnp.where(count >= WORD, -1, (1 << (count & (WORD - 1))) - 1)

        def load(plane: int) -> jax.Array:
            words = self.planes.at[self.number, plane, pl.ds(stretch * THREADS, THREADS)]
            return load_uncoalesced(words, PER_THREAD)

        candidates = below(group.high) & ~below(group.low)
        planes = [load(plane) & candidates for plane in range(self.planes.shape[1])]
        sink_and_window = below(group.stop) & ~below(group.sink) & ~candidates
        return functools.reduce(jnp.bitwise_or, planes, sink_and_window), planes

    def _running_sum(self, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sums.running(counts, self.warp_sums, self.options.interpret)


def _rank(entries: jax.Array, kv_head: jax.Array) -> jax.Array:
    """Longest lists first, so that none is left running alone at the end.

    Among lists within a factor of two, those of one KV head go together and find its keys in L2.
    So 12 bits of the head go between the exponent and the fraction of the length, as a float.
    """
    bits = lax.bitcast_convert_type(entries.astype(jnp.float32), jnp.int32)
    exponent = bits >> 23
    fraction = (bits >> 12) & 0x7FF  # Its top 11 bits.
    return ((kv_head & 0xFFF) << 11) - (exponent << 23) - fraction


def _count_bits(words: jax.Array) -> jax.Array:
    """Counts the set ones in pairs, then in fours, then in bytes; the product adds up the bytes."""
    pairs = (words & 0x55555555) + ((words >> 1) & 0x55555555)
    fours = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    eights = (fours + (fours >> 4)) & 0x0F0F0F0F
    return (eights * 0x01010101) >> 24
