"""The frame of the attention kernels: one online softmax over a list of keys that they gather.

A group's list holds all that the group can see, in order: sink, stripes, window. So the kernels are
plain causal attention over the list, in which the row at position p is entry `p - dropped`. A
thread block takes `Tiling.rows` rows of one head. With segments or a sliding window, each row also
has a first entry, and a thread block starts at the tile that holds its first row's.

A sampled stripe has a *bias*, the log of its weight. The biases travel with the keys, and are what
the sums of `Q @ K` start from, so they cost no instruction for each score. A soft cap must come
first, so under one they are added afterwards. So they are in Hopper's lazy softmax.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import BLOCK, LOG2_E, Block, Operands, Ref, div, rem
from anchor_jax.pallas_kernels.mosaic import softmax
from anchor_jax.pallas_kernels.mosaic.compat import store_uncoalesced
from anchor_jax.pallas_kernels.mosaic.layouts import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    ROW_IDS,
    along_columns,
    along_rows,
    filled,
    iota,
)
from anchor_jax.pallas_kernels.mosaic.options import Options, Tiling


class Work:
    """One thread block's share. A `row` below counts from the first of its rows."""

    def __init__(self, refs: Operands, lse: Ref, tiling: Tiling, moves: ModuleType) -> None:
        self.refs, self.key_tile, self.moves = refs, tiling.key_tile, moves
        batch_size, _, heads, _ = refs.query.shape
        groups, shares = lse.shape[0] // (batch_size * heads), lse.shape[1] // tiling.rows
        # A list's thread blocks start together, so they find each other's keys in L2.
        program = moves.afresh(lax.axis_index("program"))
        mine, share = refs.order[div(program, shares)], shares - 1 - rem(program, shares)
        self.batch, self.head = div(mine, heads * groups), rem(div(mine, groups), heads)
        index = rem(mine, groups) * shares + share
        self.block = Block.load(refs.spans, self.batch, index, tiling.rows)
        self.dropped, self._list, self._row = refs.dropped[mine], mine, share * tiling.rows
        self._lse = lse
        self._skipped: jax.Array | int = 0
        if refs.lows is not None:
            self._skipped = div(refs.lows[mine, self._row], self.key_tile) * self.key_tile
            self.dropped += self._skipped

    @property
    def kv_head(self) -> jax.Array:
        return div(self.head, self.refs.query.shape[2] // self.refs.key.shape[2])

    def per_row(self, ref: Ref, row: jax.Array | int, count: int, layout: Any) -> jax.Array:
        """From a ref of [lists, step * 128]."""
        mine = ref.at[self._list, pl.ds(self._row + row, count)]
        return plgpu.load(mine, layout=layout, optimized=False)

    def low(self, row: jax.Array | int) -> jax.Array:
        return self.refs.lows[self._list, self._row + row] - self._skipped

    def lows(self, row: jax.Array | int, count: int, tile: jax.Array, layout: Any) -> jax.Array:
        """The first column of `tile` that each row may see."""
        return self.per_row(self.refs.lows, row, count, layout) - (
            self._skipped + tile * self.key_tile
        )

    @property
    def tiles(self) -> jax.Array:
        return div(self.block.stop - self.dropped + (self.key_tile - 1), self.key_tile)

    def lead(self, row: jax.Array | int, tile: jax.Array) -> jax.Array:
        """The last column of `tile` that `row` may see."""
        return self.block.first + row - self.dropped - tile * self.key_tile

    def masked(self, scores: jax.Array, row: jax.Array | int, tile: jax.Array) -> jax.Array:
        scores = self.moves.mask_causal(scores, self.lead(row, tile))
        if self.refs.lows is None:
            return scores
        return self.moves.mask_before(scores, self.lows(row, len(scores), tile, PER_ROW))

    def over_tiles[T](
        self, first: int, rows: tuple[Any, Any], visit: Callable[..., T], state: T
    ) -> T:
        """`visit(tile, state, masked)`: unmasked if `rows`, a first and a last, see all of it."""
        edge = div(self.block.first + rows[0] - self.dropped + 1, self.key_tile)
        start: Any = first
        if self.refs.lows is not None:
            start = jnp.clip(
                div(self.low(rows[1]) + (self.key_tile - 1), self.key_tile), first, self.tiles
            )
            state = lax.fori_loop(first, start, functools.partial(visit, masked=True), state)
        edge = jnp.minimum(edge, self.tiles)
        edge = jnp.maximum(edge, start) if first or self.refs.lows is not None else edge
        state = lax.fori_loop(start, edge, functools.partial(visit, masked=False), state)
        return lax.fori_loop(edge, self.tiles, functools.partial(visit, masked=True), state)

    def load_ids(self, tile: jax.Array, layout: Any = ROW_IDS) -> jax.Array:
        """Only starts the load: nothing needs its result until `gather`."""
        first = jnp.minimum(tile, self.tiles - 1) * self.key_tile + self._skipped
        ids = self.refs.ids.at[self._list, pl.ds(first, self.key_tile)]
        return plgpu.load(ids, layout=layout, optimized=False)

    def in_bounds(self, ids: jax.Array, tile: jax.Array, layout: Any = ROW_IDS) -> jax.Array:
        """Past the list's end, key 0. Its weight is zero, but zero times padding could be NaN."""
        left = self.block.stop - self.dropped - tile * self.key_tile
        return jnp.where(iota(self.key_tile, layout) < left, ids, 0)

    def gather(self, source: Ref, ids: jax.Array, tile: jax.Array, slot: Ref) -> None:
        self.moves.gather_rows(source, self.batch, self.kv_head, self.in_bounds(ids, tile), slot)

    def gather_keys(self, ids: jax.Array, tile: jax.Array, slot: Ref, bias_slot: Ref) -> None:
        """With their biases. Outside the list those hold anything, but the scores are masked."""
        self.gather(self.refs.key, ids, tile, slot)
        if self.refs.biases is not None:
            first = tile * self.key_tile + self._skipped
            self.moves.copy_run(self.refs.biases, self._list, first, bias_slot)

    def load_biases(self, tile: jax.Array, layout: Any) -> jax.Array:
        """Straight to registers, with zeros past the list's end."""
        mine = self.refs.biases.at[
            self._list, pl.ds(tile * self.key_tile + self._skipped, self.key_tile)
        ]
        return self.in_bounds(plgpu.load(mine, layout=layout, optimized=False), tile, layout)

    def gather_queries(self, row: jax.Array | int, slot: Ref, source: Ref = None) -> None:
        """Or the same rows of another `source`."""
        source = self.refs.query if source is None else source
        rows = self.block.real_rows(self.block.first + row + iota(slot.shape[0], ROW_IDS))
        self.moves.gather_rows(source, self.batch, self.head, rows, slot)

    def finish(
        self, row: jax.Array | int, slot: Ref, result: jax.Array, top: jax.Array, total: jax.Array
    ) -> None:
        """Normalises and stores the rows from `row` on, by way of `slot`."""
        real_rows = self.block.stop - self.block.first - row
        is_real = plgpu.broadcasted_iota(jnp.int32, result.shape, 0, layout=MATRIX) < real_rows
        result = jnp.where(is_real, result * along_rows(1 / total, result.shape[1]), 0)
        lse = (top + jnp.log2(total)) * (1 / LOG2_E)
        self._store(row, slot, result, jnp.where(iota(len(lse), PER_ROW) < real_rows, lse, 0))

    def finish_empty(self, row: jax.Array | int, slot: Ref) -> None:
        self._store(row, slot, filled(slot.shape, 0, jnp.float32), softmax.start(slot.shape[0])[1])

    def store_rows(self, row: jax.Array | int, slot: Ref, result: jax.Array) -> None:
        slot[...] = result.astype(slot.dtype)
        first = self.block.first + row - self.block.offset
        self.moves.scatter_rows(slot, self.refs.out, self.batch, self.head, first)

    def _store(self, row: jax.Array | int, slot: Ref, result: jax.Array, lse: jax.Array) -> None:
        self.store_rows(row, slot, result)
        store_uncoalesced(self._lse.at[self._list, pl.ds(self._row + row, len(lse))], lse)


def biases_in(slot: Ref, rows: int) -> jax.Array:
    """[rows, keys]."""
    return along_columns(plgpu.load(slot, layout=PER_COLUMN, optimized=False), rows)


# Finding the work takes a few loads. Kernels do it again for each stage, since what they kept of it
# across their main loop would spill.
type Finder = Callable[[], Work]


def launch(
    body: Callable[..., None],
    operands: Operands,
    step: int,
    tiling: Tiling,
    options: Options,
    **kwargs: Any,
) -> tuple[jax.Array, jax.Array]:
    """Calls `body(finder, *scratch)` in every thread block.

    Returns:
        `out`, and the log-sum-exp: float32 [lists, step * 128], zero in rows past the real ones.
    """
    lists = len(operands.ids)

    def assign(given: Operands, lse_ref: Ref, *scratch: Ref) -> None:
        body(functools.partial(Work, given, lse_ref, tiling, options.moves), *scratch)

    out_ref = jax.new_ref(operands.out)
    lse = options.kernel_of_trees(
        assign,
        "anchor_attend",
        out_type=jax.ShapeDtypeStruct((lists, step * BLOCK), jnp.float32),
        grid=(lists * step * BLOCK // tiling.rows,),
        grid_names=("program",),
        **kwargs,
    )(operands._replace(out=out_ref))
    return jax.freeze(out_ref), lse
