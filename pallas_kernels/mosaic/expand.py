"""The expansion kernel: from each key's code to a sorted list of all that a group can see.

A thread block takes one list. Each thread takes a word of 32 keys at a time, and a running sum over
the threads says where its keys go.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, Group, Lists, Ref, div, pad_to, rem
from anchor_jax.pallas_kernels.mosaic import sums
from anchor_jax.pallas_kernels.mosaic.layouts import PER_THREAD, THREADS, iota
from anchor_jax.pallas_kernels.mosaic.options import Options
from anchor_jax.pallas_kernels.sampling import log_weights

CHUNK = THREADS * WORD  # Keys in one step.


class _Given(NamedTuple):
    planes: Ref  # int32 [lists, planes, W], where W is whole chunks.
    groups: Ref
    launch: Ref  # int32 [1]


def expand_lists(
    planes: jax.Array,
    groups: jax.Array,
    launch: jax.Array,
    *,
    keys: int,
    kv_heads: int,
    nats: float,
    has_lead_in: bool,
    options: Options,
) -> Lists:
    """The lists of one launch, over (B, N, its groups).

    Args:
        planes: The launch's codes, [B, N, groups, planes, W]. Only its candidates' are read.
        groups: Every launch's `Group` table.
        launch: Its number.
        keys, kv_heads: The sizes of the key array.
        nats: The unit of the biases.
        has_lead_in: Starts a list with `dropped % 128` entries that no row sees, so that its
            window's keys keep their places in the tiles. Or one segment's stripes would change how
            another's sums round.
    """
    batch_size, heads, per_launch, depth, width = planes.shape
    lists, capacity = batch_size * heads * per_launch, pl.cdiv(keys, BLOCK) * BLOCK
    words = pad_to(lax.collapse(planes, 0, 3), 2, width + -width % THREADS)
    given = _Given(lax.bitcast_convert_type(words, jnp.int32), groups, launch.reshape(1))

    def body(given: _Given, ids: Ref, dropped: Ref, ranks: Ref, *rest: Ref) -> None:
        row = lax.axis_index("list")
        number = given.launch[0] * per_launch + rem(row, per_launch)
        group = Group.load(given.groups, div(row, heads * per_launch), number)
        outs = Lists(ids, dropped, ranks, rest[0] if depth > 1 else None)
        mine = _List(given.planes, row, group, rest[-1], options)
        entries = mine.write(outs, nats, has_lead_in)
        kv_head = div(row, per_launch * heads // kv_heads)  # Counted over the batch.
        mine.store_one(outs.ranks, _rank(entries, kv_head))

    shapes = [((lists, capacity), jnp.int32), *[((lists, 1), jnp.int32)] * 2]
    shapes += [((lists, capacity), jnp.float32)] * (depth > 1)
    ids, dropped, ranks, *biases = options.kernel_of_trees(
        body,
        "anchor_expand",
        out_type=tuple(jax.ShapeDtypeStruct(*x) for x in shapes),
        scratch_types=(plgpu.SMEM((sums.WARPS,), jnp.int32),),
        grid=(lists,),
        grid_names=("list",),
    )(given)
    return Lists(ids, dropped[:, 0], ranks[:, 0], biases[0] if biases else None)


class _List(NamedTuple):
    """One thread block's work. Its arrays are [128]: a word, or a count, for each thread."""

    planes: Ref
    row: jax.Array
    group: Group
    scratch: Ref
    options: Options

    def write(self, outs: Lists, nats: float, has_lead_in: bool) -> jax.Array:
        """Returns the number of its entries."""
        store = self.options.moves.store_where
        thread = iota(THREADS, PER_THREAD)
        zeros = plgpu.layout_cast(jnp.zeros(THREADS, jnp.int32), PER_THREAD)
        chunks = div(self.group.sink, CHUNK), div(self.group.stop + (CHUNK - 1), CHUNK)

        def count_chunk(chunk: jax.Array, counts: jax.Array) -> jax.Array:
            return counts + _set_bits(self._words(chunk)[0])

        def write_chunk(chunk: jax.Array, entries: jax.Array) -> jax.Array:
            visible, planes = self._words(chunk)
            before, total = self._running(_set_bits(visible))
            first_keys = chunk * CHUNK + WORD * thread

            def one_bit(bit: jax.Array, places: jax.Array) -> jax.Array:
                is_set = (visible >> bit) & 1
                store(outs.ids, self.row, places, first_keys + bit, is_set)
                if outs.biases is not None:
                    each = (((x >> bit) & 1) << plane for plane, x in enumerate(planes))
                    biases = log_weights(functools.reduce(jnp.bitwise_or, each)) * (1 / nats)
                    store(outs.biases, self.row, places, biases, is_set)
                return places + is_set

            lax.fori_loop(0, WORD, one_bit, entries + before, unroll=not self.options.interpret)
            return entries + total

        lead = zeros
        if has_lead_in:
            _, total = self._running(lax.fori_loop(*chunks, count_chunk, zeros))
            lead = (self.group.stop - total) & (BLOCK - 1)
            store(outs.ids, self.row, thread, zeros, jnp.where(thread < lead, 1, zeros))
        entries = lax.fori_loop(*chunks, write_chunk, lead)
        self.store_one(outs.dropped, self.group.stop - (entries - lead))
        return entries

    def store_one(self, ref: Ref, value: jax.Array) -> None:
        """Into its place in [lists, 1], from the first thread."""
        thread = iota(THREADS, PER_THREAD)
        is_first = 1 - jnp.minimum(thread, 1)
        self.options.moves.store_where(ref, self.row, thread, value, is_first)

    def _words(self, chunk: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """Which of each thread's 32 keys the group sees; and the planes of its stripes' codes."""
        first_keys = chunk * CHUNK + WORD * iota(THREADS, PER_THREAD)

        def below(limit: jax.Array) -> jax.Array:
            count = jnp.maximum(limit - first_keys, 0)
            return jnp.where(count >= WORD, -1, (1 << (count & (WORD - 1))) - 1)

        def load(plane: int) -> jax.Array:
            some = self.planes.at[self.row, plane, pl.ds(chunk * THREADS, THREADS)]
            return plgpu.load(some, layout=PER_THREAD, optimized=False)

        group = self.group
        candidates = below(group.high) & ~below(group.low)
        planes = [load(plane) & candidates for plane in range(self.planes.shape[1])]
        exact = below(group.stop) & ~below(group.sink) & ~candidates
        return functools.reduce(jnp.bitwise_or, planes, exact), planes

    def _running(self, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sums.running(counts, self.scratch, self.options.interpret)


def _rank(entries: jax.Array, kv_head: jax.Array) -> jax.Array:
    """Longest lists first, so that none is left running alone at the end.

    Among lists within a factor of two, those of one KV head go together and share its keys in L2.
    So 12 bits of the head go between the exponent and the fraction of the length, as a float.
    """
    bits = lax.bitcast_convert_type(entries.astype(jnp.float32), jnp.int32)
    exponent, fraction = bits >> 23, (bits >> 12) & 0x7FF
    return ((kv_head & 0xFFF) << 11) - (exponent << 23) - fraction


def _set_bits(words: jax.Array) -> jax.Array:
    """Counts them in pairs, then in fours, then in bytes; the product adds up the bytes."""
    pairs = (words & 0x55555555) + ((words >> 1) & 0x55555555)
    fours = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    return (((fours + (fours >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24
