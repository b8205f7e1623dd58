"""The backward kernel for keys and values: 64 entries of a list stay put while its rows pass.

In: one launch's `Operands` and `Residuals`.
Out: the launch's part, added in place to `d_key` and `d_value`, float32 [B, S, K, D].
Grid: (splits, lists). A thread block takes every `splits`-th tile of one list.

Over a group's rows, a value's gradient is the sum of `p * d_out`, and a key's is the sum of
`scale * d_score * q`. See `query_gradients.py` for `d_score`.

Here the scores are transposed, [entries, rows], so the sums stay in registers until the group's
rows are done. Many lists hold the same key, so the sums then go to global memory by atomic adds,
and their last bits differ from run to run.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels.blocks import (
    BLOCK,
    LOG2_E,
    STRIP,
    Operands,
    Residuals,
    div,
    div_up,
    rem,
)
from anchor_jax.pallas_kernels.hopper.options import Options
from anchor_jax.pallas_kernels.mosaic import layouts, lists, masks
from anchor_jax.pallas_kernels.mosaic.layouts import PER_COLUMN, PER_ROW, along_columns, along_rows
from anchor_jax.pallas_kernels.mosaic.options import THREAD_BLOCKS, Tiling
from anchor_jax.pallas_kernels.mosaic.softmax import Scaling, weighed

_KEY_TILE = STRIP  # Its entries are a matmul's rows.
_KEYS, _VALUES = 0, 1  # In `_Scratch.resident`.


class _Sums[A](NamedTuple):
    """float32: [B, S, K, D] in global memory, or a tile's [64, D]. None where it is not wanted."""

    d_keys: A | None
    d_values: A | None


class _Scratch[A](NamedTuple):
    """In shared memory. Strip s of the group's rows takes slot `s % 2`."""

    resident: A  # [2, 64, D]: the tile's keys, and its values.
    queries: A  # [2, 64, D]
    d_outs: A  # [2, 64, D]


def key_gradients(
    operands: Operands[jax.Array],
    residuals: Residuals[jax.Array],
    d_key: jax.Array,
    d_value: jax.Array,
    *,
    step: int,
    scale: float,
    cap: float | None,
    options: Options,
) -> tuple[jax.Array, jax.Array]:
    """Adds one launch's part to `d_key` and `d_value`, float32 [B, S, K, D]."""
    head_dim = operands.query.shape[3]
    list_count = len(operands.ids)
    # Enough to fill the GPU, but no more than a group has strips.
    splits = 1 if options.interpret else min(pl.cdiv(8 * THREAD_BLOCKS, list_count), 2 * step)
    tiling = Tiling(rows=step * BLOCK, key_tile=_KEY_TILE, stages=2)

    def body(
        inputs: tuple[Operands[Ref], Residuals[Ref], _Sums[Ref]],
        _no_outputs: None,
        scratch: _Scratch[Ref],
    ) -> None:
        operands, residuals, outs = inputs
        split = lax.axis_index("split")
        find_work = functools.partial(lists.Work, operands, residuals.lse, tiling, options)
        work = find_work()
        tiles = jnp.where(work.rows.is_live, work.tiles, 0)

        @pl.loop(0, div_up(tiles - split, splits))
        def _(number: jax.Array) -> None:
            tile = _Tile(split + number * splits, work, residuals, scratch, scaling, options)
            sums = tile.over_rows(outs)
            tile.add(sums, outs, find_work())

    scaling = Scaling(scale, cap)
    d_keys = jax.new_ref(d_key)
    d_values = jax.new_ref(d_value)
    if head_dim <= 128:
        passes = [_Sums(d_keys, d_values)]
    else:  # Both sums would not fit in registers.
        passes = [_Sums(d_keys, None), _Sums(None, d_values)]
    two_slots = layouts.swizzled((2, STRIP, head_dim), operands.query.dtype)
    for outs in passes:
        options.run(
            body,
            "anchor_dkeys",
            inputs=(operands._replace(out=None), residuals, outs),
            scratch=_Scratch(resident=two_slots, queries=two_slots, d_outs=two_slots),
            grid={"split": splits, "program": list_count},
        )
    return jax.freeze(d_keys), jax.freeze(d_values)


@dataclasses.dataclass(frozen=True)
class _Tile:
    """One tile of a list. The rows of its `work` are the whole group's, and a strip is 64."""

    number: jax.Array
    work: lists.Work
    residuals: Residuals[Ref]
    scratch: _Scratch[Ref]
    scaling: Scaling
    options: Options

    def over_rows(self, wanted: _Sums[Ref]) -> _Sums[jax.Array]:
        """The tile's gradients, still without the scale and the stripes' weights."""
        work, resident = self.work, self.scratch.resident
        first, stop = self._strips_that_see_it()
        ids = work.load_ids(self.number)
        work.moves.sync_warpgroup()  # Every warp has left the tile before.
        work.gather(work.refs.key, ids, self.number, resident.at[_KEYS])
        work.gather(work.refs.value, ids, self.number, resident.at[_VALUES])
        self._gather_strip(first)
        empty = _Sums(*(None if x is None else layouts.zeros(resident.shape[1:]) for x in wanted))
        return lax.fori_loop(first, stop, functools.partial(self._one_strip, stop), empty)

    def add(self, sums: _Sums[jax.Array], outs: _Sums[Ref], work: lists.Work) -> None:
        """To global memory. `work` is found afresh: see `lists.Finder`."""
        # From entries to positions, [64]. Those past the list's end add zeros to key 0.
        ids = work.zero_past_end(work.load_ids(self.number, PER_ROW), self.number, PER_ROW)
        if work.has_biases:
            # A stripe's weight is a factor of its whole row, so the loop needs no register for it.
            log2_weights = work.load_biases(self.number, PER_ROW) * self.scaling.factor
            # A list's lead-in has sums of 0, and biases that may be NaN or huge.
            weights = jnp.where(log2_weights < 32, jnp.exp2(log2_weights), 0)
            weights = along_rows(weights, self.scratch.resident.shape[2])
            sums = _Sums(*(None if x is None else x * weights for x in sums))
        for out, total, factor in zip(outs, sums, (self.scaling.scale, 1.0), strict=True):
            if total is not None:
                work.moves.add_rows(out, work.batch, work.kv_head, ids, total * factor)

    def _strips_that_see_it(self) -> tuple[jax.Array, jax.Array]:
        """`[first, stop)`."""
        work, rows = self.work, self.work.rows
        # From the tile's first entry to the position of the first row that sees it. Every row sees
        # the sink and the stripes, for which that comes out before the group.
        position = self.number * _KEY_TILE + work.shift
        first = div(jnp.maximum(position, rows.offset) - rows.first, STRIP)
        first = jnp.maximum(first, 0)
        stop = div_up(rows.stop - rows.first, STRIP)
        if not work.has_first_entries:
            return first, stop

        def extend(strip: jax.Array, seen_until: jax.Array) -> jax.Array:
            sees_it = work.first_entry(strip * STRIP) < (self.number + 1) * _KEY_TILE
            return jnp.where(sees_it, strip + 1, seen_until)

        return first, lax.fori_loop(first + 1, stop, extend, first + 1)

    def _gather_strip(self, strip: jax.Array) -> None:
        work, scratch = self.work, self.scratch
        work.gather_own_rows(work.refs.query, strip * STRIP, scratch.queries.at[rem(strip, 2)])
        work.gather_own_rows(self.residuals.d_out, strip * STRIP, scratch.d_outs.at[rem(strip, 2)])

    def _one_strip(
        self, stop: jax.Array, strip: jax.Array, sums: _Sums[jax.Array]
    ) -> _Sums[jax.Array]:
        work, scratch, options = self.work, self.scratch, self.options
        row = strip * STRIP
        # A wgmma's descriptors are cheap to make, and would take registers if they were kept.
        keys = scratch.resident.at[work.moves.afresh(jnp.int32(_KEYS))]
        values = scratch.resident.at[work.moves.afresh(jnp.int32(_VALUES))]
        queries = scratch.queries.at[rem(strip, 2)]
        d_outs = scratch.d_outs.at[rem(strip, 2)]
        # The wait ends in a warpgroup barrier, so every warp has also left the other slot.
        work.moves.wait_gathers(fence=True)
        pl.when(strip + 1 < stop)(lambda: self._gather_strip(strip + 1))

        squashed = self.scaling.squashed(options.products((keys, queries)))  # [entries, rows]
        weights = self._weights(squashed, row)

        d_keys, d_values = sums
        if d_values is not None:
            d_values = options.multiply_add(d_values, weights.astype(keys.dtype), d_outs)
        if d_keys is not None:
            is_mixed = work.has_first_entries
            weights = self.scaling.through_cap(weights, squashed, is_mixed)
            d_weights = options.products((values, d_outs))
            d_weights -= along_columns(work.per_row(self.residuals.delta, row, STRIP, PER_COLUMN))
            d_scores = weighed(weights, d_weights, is_mixed).astype(keys.dtype)
            d_keys = options.multiply_add(d_keys, d_scores, queries)
        return _Sums(d_keys, d_values)

    def _weights(self, squashed: jax.Array, row: jax.Array) -> jax.Array:
        """[entries, rows]: those of the forward pass, but for the stripes' own."""
        work = self.work
        entries = layouts.iota(_KEY_TILE, PER_ROW)  # Counted in the tile.
        # Transposed, the causal mask keeps each entry's rows from the first that sees it on.
        first_rows = entries - work.last_column(row, self.number)
        scores = masks.before(squashed, first_rows, self.options.interpret)
        if work.has_first_entries:
            firsts = along_columns(work.first_columns(row, STRIP, self.number, PER_COLUMN))
            scores = jnp.where(along_rows(entries, STRIP) >= firsts, scores, -jnp.inf)
        exponents = scores * self.scaling.factor
        lse = work.per_row(self.residuals.lse, row, STRIP, PER_COLUMN) * LOG2_E  # In bits.
        weights = jnp.exp2(exponents - along_columns(lse))
        if work.has_first_entries:  # Another segment's row may have a NaN for its log-sum-exp.
            weights = jnp.where(scores == -jnp.inf, 0.0, weights)
        return weights
