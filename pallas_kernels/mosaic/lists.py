"""The frame of the attention kernels: one online softmax over a list of keys that they gather.

In: one launch's `Operands`.
Out: `out` [B, T, N, D], with the launch's rows written in place; and their log-sum-exp.
Grid: a thread block for every `Tiling.rows` rows of every list, in `Operands.order`.

A group's list holds all that the group can see, in order:

    entry      0 ... 127 | 128 ...          | ...
    position   the sink  | stripes, sorted  | the window, where position = entry + shift

So the kernels are plain causal attention over the list, in which the row at position p sees the
entries up to `p - shift`. With segments or a sliding window, each row also has a first entry, and a
thread block starts at the tile that holds its first row's.

A sampled stripe has a *bias*, the log of its weight. The biases travel with the keys, and are what
the sums of `Q @ K` start from, so they cost no instruction for each score. A soft cap must come
first, so under one they are added afterwards. So they are in Hopper's lazy softmax.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels.blocks import BLOCK, LOG2_E, Index, Operands, Rows, div, div_up, rem
from anchor_jax.pallas_kernels.mosaic import masks, softmax
from anchor_jax.pallas_kernels.mosaic.compat import load_uncoalesced, store_uncoalesced
from anchor_jax.pallas_kernels.mosaic.layouts import (
    PER_COLUMN,
    PER_ROW,
    ROW_IDS,
    Layout,
    along_columns,
    along_rows,
    iota,
    matrix_iota,
)
from anchor_jax.pallas_kernels.mosaic.options import Options, Tiling


class Work:
    """One thread block's rows and their list. Its methods are all that touches global memory.

    Below, a `row` counts from the thread block's first row. A `tile` and an entry count from the
    thread block's first tile, which is the list's first unless its rows have first entries.

    Attributes:
        batch, head: Whose list it is.
        rows: The positions of the thread block's rows.
        shift: The window's key at position p is entry `p - shift`.
    """

    def __init__(self, refs: Operands[Ref], lse: Ref, tiling: Tiling, options: Options) -> None:
        """`lse` is float32 [lists, step * 128]."""
        self.refs = refs
        self.key_tile = tiling.key_tile
        self.moves = options.moves
        self._interpret = options.interpret
        self._lse = lse
        batch_size, _, heads, _ = refs.query.shape
        groups = lse.shape[0] // (batch_size * heads)  # Of the launch.
        parts = lse.shape[1] // tiling.rows  # Of a group's rows: a thread block takes one.

        # From the place in the grid to a list and a part. A list's thread blocks start together, so
        # they find each other's keys in L2. Its last rows see the most, and go first.
        program = self.moves.afresh(lax.axis_index("program"))
        self._list = refs.order[div(program, parts)]
        part = parts - 1 - rem(program, parts)

        # From the list, which counts over (B, N, groups), to positions.
        self.batch = div(self._list, heads * groups)
        self.head = rem(div(self._list, groups), heads)
        group = rem(self._list, groups)
        self.rows = Rows.load(refs.spans, self.batch, group * parts + part, tiling.rows)
        self.shift = refs.shifts[self._list]
        self._row_in_group = part * tiling.rows  # Of the thread block's first row.

        self._skipped: Index = 0  # The list's entries before the thread block's first tile.
        if refs.first_entries is not None:
            first_entry = refs.first_entries[self._list, self._row_in_group]
            self._skipped = div(first_entry, self.key_tile) * self.key_tile
            self.shift += self._skipped

    @property
    def kv_head(self) -> jax.Array:
        heads_per_kv = self.refs.query.shape[2] // self.refs.key.shape[2]
        return div(self.head, heads_per_kv)

    @property
    def has_first_entries(self) -> bool:
        return self.refs.first_entries is not None

    @property
    def has_biases(self) -> bool:
        return self.refs.biases is not None

    # What the rows see.

    @property
    def entries(self) -> jax.Array:
        """How many the last real row sees. To this thread block, the list ends there."""
        return self.rows.stop - self.shift

    @property
    def tiles(self) -> jax.Array:
        return div_up(self.entries, self.key_tile)

    def own_entry(self, row: Index) -> jax.Array:
        """That of the row's own key, which is the last that it sees."""
        return self.rows.first + row - self.shift

    def first_entry(self, row: Index) -> jax.Array:
        assert self.refs.first_entries is not None
        return self.refs.first_entries[self._list, self._row_in_group + row] - self._skipped

    def last_column(self, row: Index, tile: jax.Array) -> jax.Array:
        """The last column of `tile` that `row` may see. It may lie outside the tile."""
        return self.own_entry(row) - tile * self.key_tile

    def first_columns(self, row: Index, count: int, tile: jax.Array, layout: Layout) -> jax.Array:
        """[count]: the first column of `tile` that each row from `row` on may see."""
        assert self.refs.first_entries is not None
        in_list = self.per_row(self.refs.first_entries, row, count, layout)
        return in_list - (self._skipped + tile * self.key_tile)

    def masked(self, scores: jax.Array, row: Index, tile: jax.Array) -> jax.Array:
        """`scores` [rows, key_tile] are those of the rows from `row` on."""
        scores = masks.causal(scores, self.last_column(row, tile), self._interpret)
        if not self.has_first_entries:
            return scores
        firsts = self.first_columns(row, len(scores), tile, PER_ROW)
        return masks.before(scores, firsts, self._interpret)

    def over_tiles[State](
        self,
        visit: Callable[[jax.Array, State, bool], State],
        state: State,
        *,
        first_row: Index = 0,
        last_row: int,
        first_tile: int = 0,
    ) -> State:
        """`state = visit(tile, state, masked)`, for each tile from `first_tile` on.

        A mask costs instructions for every score. So the tiles that the rows from `first_row` to
        `last_row` all see whole have a loop of their own, in which `masked` is False.
        """

        def loop(start: Index, stop: jax.Array, state: State, masked: bool) -> State:
            return lax.fori_loop(start, stop, lambda tile, x: visit(tile, x, masked), state)

        # The whole tiles are `[whole_start, whole_stop)`.
        whole_stop = div(self.own_entry(first_row) + 1, self.key_tile)
        whole_start: Index = first_tile
        if self.has_first_entries:
            past_first_entries = div_up(self.first_entry(last_row), self.key_tile)
            whole_start = jnp.clip(past_first_entries, first_tile, self.tiles)
            state = loop(first_tile, whole_start, state, masked=True)
        whole_stop = jnp.minimum(whole_stop, self.tiles)
        if first_tile or self.has_first_entries:
            whole_stop = jnp.maximum(whole_stop, whole_start)
        state = loop(whole_start, whole_stop, state, masked=False)
        return loop(whole_stop, self.tiles, state, masked=True)  # Those on the diagonal.

    # From global memory to registers.

    def per_row(self, ref: Ref, row: Index, count: int, layout: Layout) -> jax.Array:
        """[count], for the rows from `row` on, from a ref of [lists, step * 128]."""
        return load_uncoalesced(ref.at[self._list, pl.ds(self._row_in_group + row, count)], layout)

    def load_ids(self, tile: jax.Array, layout: Layout = ROW_IDS) -> jax.Array:
        """int32 [key_tile]: the positions of a tile's keys; or, past the last tile, of that one's.

        It only starts the load. A thread does not wait until it uses the result, in `gather`.
        """
        first = jnp.minimum(tile, self.tiles - 1) * self.key_tile + self._skipped
        return load_uncoalesced(self.refs.ids.at[self._list, pl.ds(first, self.key_tile)], layout)

    def load_biases(self, tile: jax.Array, layout: Layout) -> jax.Array:
        """float32 [key_tile], with zeros past the list's end."""
        assert self.refs.biases is not None
        first = tile * self.key_tile + self._skipped
        biases = self.refs.biases.at[self._list, pl.ds(first, self.key_tile)]
        return self.zero_past_end(load_uncoalesced(biases, layout), tile, layout)

    def zero_past_end(self, x: jax.Array, tile: jax.Array, layout: Layout) -> jax.Array:
        """`x` [key_tile] has an element for each entry of the tile."""
        left = self.entries - tile * self.key_tile
        return jnp.where(iota(self.key_tile, layout) < left, x, 0)

    # From global memory to shared memory. These only start their copies: see `ptx.wait_gathers`.

    def gather(self, source: Ref, ids: jax.Array, tile: jax.Array, slot: Ref) -> None:
        """A tile's rows of `source`, the keys or the values, into `slot` [key_tile, D]."""
        kv_head = self.kv_head
        # Past the list's end, key 0. Its weight is zero, but zero times padding could be NaN.
        ids = self.zero_past_end(ids, tile, ROW_IDS)
        self.moves.gather_rows(source, self.batch, kv_head, ids, slot)

    def gather_keys(self, ids: jax.Array, tile: jax.Array, slot: Ref, bias_slot: Ref) -> None:
        """With their biases. Outside the list those hold anything, but the scores are masked."""
        self.gather(self.refs.key, ids, tile, slot)
        if self.has_biases:
            first = tile * self.key_tile + self._skipped
            self.moves.copy_run(self.refs.biases, self._list, first, bias_slot)

    def gather_own_rows(self, source: Ref, row: Index, slot: Ref) -> None:
        """The rows from `row` on of `source` [B, T, N, D], as many as fill `slot`."""
        positions = self.rows.first + row + iota(slot.shape[0], ROW_IDS)
        ids = self.rows.nearest_real(positions)
        self.moves.gather_rows(source, self.batch, self.head, ids, slot)

    # Back to global memory. Each writes the rows from `row` on, by way of `slot` [rows, D].

    def finish(self, row: Index, slot: Ref, running: softmax.Running) -> None:
        """Divides the result by its sum, and stores it. Rows past the real ones get zeros."""
        result, top, total = running
        real_rows = self.rows.stop - self.rows.first - row
        is_real = matrix_iota(result.shape, 0) < real_rows
        result = jnp.where(is_real, result * along_rows(1 / total, result.shape[1]), 0)
        lse = (top + jnp.log2(total)) * (1 / LOG2_E)  # From bits to nats.
        lse = jnp.where(iota(len(lse), PER_ROW) < real_rows, lse, 0)
        self.store_rows(row, slot, result)
        self._store_lse(row, lse)

    def finish_empty(self, row: Index, slot: Ref) -> None:
        """For a thread block with no real row."""
        nothing = softmax.Running.empty(slot.shape)
        self.store_rows(row, slot, nothing.result)
        self._store_lse(row, nothing.total)

    def store_rows(self, row: Index, slot: Ref, result: jax.Array) -> None:
        """In registers a thread has 4 bytes here and there. From `slot`, it stores 16 at once."""
        slot[...] = result.astype(slot.dtype)
        row_in_array = self.rows.first + row - self.rows.offset
        self.moves.scatter_rows(slot, self.refs.out, self.batch, self.head, row_in_array)

    def _store_lse(self, row: Index, lse: jax.Array) -> None:
        store_uncoalesced(self._lse.at[self._list, pl.ds(self._row_in_group + row, len(lse))], lse)


def biases_in(slot: Ref, rows: int) -> jax.Array:
    """From [key_tile] in shared memory to [rows, key_tile] in registers."""
    return along_columns(load_uncoalesced(slot, PER_COLUMN), rows)


# Finding the work takes a few loads. Kernels do it again after their main loop, since what they
# kept of it across the loop would spill.
type Finder = Callable[[], Work]


def tiling_for(
    operands: Operands[jax.Array], step: int, cap: float | None, options: Options
) -> Tiling:
    is_plain = operands.first_entries is None and cap is None
    return options.tiling_for(operands.query.shape[3], step, is_plain)


def launch(
    body: Callable[..., None],
    operands: Operands[jax.Array],
    scratch: object,
    *,
    step: int,
    tiling: Tiling,
    options: Options,
    warpgroups: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs `anchor_attend`, in which every warpgroup calls `body(finder, scratch)`.

    Returns:
        `out`, and the log-sum-exp: float32 [lists, step * 128], zero in rows past the real ones.
    """
    lists = len(operands.ids)

    def with_finder(refs: Operands[Ref], lse: Ref, scratch: object) -> None:
        body(functools.partial(Work, refs, lse, tiling, options), scratch)

    out = jax.new_ref(operands.out)  # The other launches' rows stay as they are.
    lse = options.run(
        with_finder,
        "anchor_attend",
        inputs=operands._replace(out=out),  # type: ignore[arg-type]
        outputs=jax.ShapeDtypeStruct((lists, step * BLOCK), jnp.float32),
        scratch=scratch,
        grid={"program": lists * step * BLOCK // tiling.rows},
        warpgroups=warpgroups,
    )
    return jax.freeze(out), lse
