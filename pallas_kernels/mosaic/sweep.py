"""One sweep of the selection kernel: pooled queries stay put while keys stream past them.

Keys are the matmul's rows, and come from registers, so `k` and `k**2` are made on the spot and
never stored. A *list* is one group of one query head. The matmul's columns are up to four *slices*,
each with one block of every list, which makes the union over blocks an elementwise maximum. A list
of more than four blocks takes 2, 4 or 8 neighbouring columns of each slice. Each
probe is one more such matmul, on the same registers.

A warpgroup takes a *round* of 512 keys. Pass i takes every eighth key from i, so a row sees a run
of eight keys, and packing their codes into an octet is elementwise too.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels import sampling
from anchor_jax.pallas_kernels.blocks import Ref, div, pad_to
from anchor_jax.pallas_kernels.mosaic.compat import store_uncoalesced
from anchor_jax.pallas_kernels.mosaic.layouts import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    ROW_IDS,
    WGMMA_ROWS,
    along_columns,
    along_rows,
    filled,
    iota,
    swizzled,
)
from anchor_jax.pallas_kernels.mosaic.options import THREAD_BLOCKS, Options

_SLICES = 4
_PASSES = 8
_FEWEST_COLUMNS = 8  # Of a matmul.


class Share(NamedTuple):
    """A thread block's work: one tile of columns, and every `splits`-th pair of rounds."""

    batch: jax.Array
    head: jax.Array
    split: jax.Array
    tile: jax.Array
    warpgroup: jax.Array


class _Given(NamedTuple):
    """A sweep's arrays, by tile."""

    key: Ref
    origin: Ref
    weights: Ref
    thresholds: Ref
    offsets: Ref
    stops: Ref
    lows: Ref
    seeds: Ref


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A key's estimate in a block is `sum_p weights[p] . (key - origin)**(p + 1)`, over the powers.

    Each further term is a probe's, which has the first power alone. With a soft cap, an estimate's
    offset is added and then it is capped.
    """

    key: jax.Array  # [B, S, K, D]
    origin: jax.Array  # float32 [B, K, D]
    weights: jax.Array  # float32 [B, K, powers + probes, step, lists, D]
    thresholds: jax.Array  # float32 [B, K, 1 + probes, step, lists]
    stops: jax.Array  # int32 [B, lists]: one past each list's last candidate.
    lows: jax.Array | None  # Each list's first, if not all are 128.
    offsets: jax.Array | None  # Like the thresholds.
    seeds: jax.Array | None  # Like the stops. With none, a key below the threshold is dropped.
    cap: float | None
    options: Options

    @property
    def step(self) -> int:
        return self.thresholds.shape[3]

    @property
    def powers(self) -> int:
        return self.weights.shape[2] - (self.thresholds.shape[2] - 1)

    @property
    def warpgroups(self) -> int:
        """One does its elementwise work while the other has the tensor cores."""
        has_room = self.key.shape[3] <= 128 or self.options.shared_bytes > 128 * 1024
        # The interpreter has no barrier for a whole thread block.
        return 2 if has_room and not self.options.interpret else 1

    @property
    def depth(self) -> int:
        """Of a head, that one matmul takes. The powers of all 256 would not fit in registers."""
        return self.key.shape[3] if self.key.shape[3] <= 128 else 64

    @property
    def spread(self) -> int:
        """The columns of a slice that one list takes."""
        return pl.next_power_of_2(pl.cdiv(self.step, _SLICES))

    @property
    def slices(self) -> int:
        return pl.cdiv(self.step, self.spread)

    @property
    def room(self) -> int:
        """How many columns of one term, with all their slices, shared memory has room for."""
        row_bytes = 2 * self.key.shape[3]
        free = self.options.shared_bytes - 2048 - self.warpgroups * WGMMA_ROWS * row_bytes
        return free // (self.slices * row_bytes)

    @property
    def most_terms(self) -> int:
        return self.room // _FEWEST_COLUMNS

    @property
    def columns(self) -> int:
        """Of one slice of one tile: a power of two, so that the tiles of a launch come out even."""
        fit = 1 << (self.room // self.weights.shape[2]).bit_length() - 1
        needed = pl.next_power_of_2(self.stops.shape[1] * self.spread)
        return max(_FEWEST_COLUMNS, min(fit, self.options.widest // _SLICES, needed))

    @property
    def tiles(self) -> int:
        return pl.cdiv(self.stops.shape[1] * self.spread, self.columns)

    @property
    def grid(self) -> tuple[int, int, int, int]:
        batch_size, length, kv_heads, _ = self.key.shape
        splits = min(THREAD_BLOCKS // (batch_size * kv_heads * self.tiles), length // 1024)
        return batch_size, kv_heads, max(splits, 1), self.tiles

    def _by_column(self, per_list: jax.Array) -> jax.Array:
        """[B, lists] to [B, tiles, columns]."""
        repeated = jnp.repeat(per_list, self.spread, axis=1)
        return pad_to(repeated, 1, self.tiles * self.columns).reshape(len(per_list), self.tiles, -1)

    def _by_tile(self, x: jax.Array, fill: float) -> jax.Array:
        """[B, K, terms, step, lists, D] to [B * K * tiles, terms * slices * columns, D]."""
        batch_size, kv_heads, terms, step, lists, width = x.shape
        per_tile = self.columns // self.spread
        missing = (self.slices * self.spread - step, self.tiles * per_tile - lists)
        x = jnp.pad(x, [(0, n) for n in (0, 0, 0, *missing, 0)], constant_values=fill)
        x = x.reshape(-1, terms, self.slices, self.spread, self.tiles, per_tile, width)
        return x.transpose(0, 4, 1, 2, 5, 3, 6).reshape(
            batch_size * kv_heads * self.tiles, -1, width
        )

    def run(self) -> jax.Array:
        """The octets [B, K, S / 8 rounded up, lists]: see `sampling.py`."""
        batch_size, length, kv_heads, head_dim = self.key.shape
        parts = jnp.split(self.weights.astype(jnp.bfloat16), head_dim // self.depth, -1)
        weights = self._by_tile(jnp.concatenate(parts, 2), 0)
        weights = pad_to(weights, 1, pl.cdiv(weights.shape[1], 16) * 16)  # What one gather takes.
        thresholds, offsets = (
            None if x is None else self._by_tile(x[..., None], fill)[..., 0]
            for x, fill in ((self.thresholds, jnp.inf), (self.offsets, 0))
        )
        stops, lows = self._by_column(self.stops), None
        if self.lows is not None:
            lows = jnp.where(stops > 0, self._by_column(self.lows), length).min(axis=2)
        seeds = None if self.seeds is None else self._by_column(self.seeds)
        given = _Given(
            self.key,
            self.origin,
            weights[:, :, None],
            thresholds,
            offsets,
            stops.max(axis=2),
            lows,
            seeds,
        )

        rows = pl.cdiv(length, _PASSES * WGMMA_ROWS) * WGMMA_ROWS
        shape = (batch_size, kv_heads, rows, self.tiles * self.columns)
        octets = self.options.kernel_of_trees(
            self._body,
            "anchor_select",
            out_type=jax.ShapeDtypeStruct(shape, jnp.int8 if seeds is None else jnp.int32),
            scratch_types=(
                swizzled(weights.shape[1:], jnp.bfloat16),
                swizzled((self.warpgroups, WGMMA_ROWS, head_dim), self.key.dtype),
            ),
            grid=self.grid,
            grid_names=Share._fields[:-1],
            num_threads=self.warpgroups,
            thread_name=Share._fields[-1],
        )(given)
        return octets[..., : self.stops.shape[1] * self.spread : self.spread]

    def _body(self, given: _Given, octets_ref: Ref, pooled: Ref, slots: Ref) -> None:
        batch, head, split, tile, warpgroup = map(lax.axis_index, Share._fields)
        moves, columns = self.options.moves, self.columns
        number_of_tile = (batch * self.key.shape[2] + head) * self.tiles + tile
        stop, slot = given.stops[batch, tile], slots.at[warpgroup]
        size = _PASSES * WGMMA_ROWS
        first_round, stride = split * self.warpgroups + warpgroup, self.grid[2] * self.warpgroups
        if given.lows is not None:
            first_round += div(given.lows[batch, tile], size)

        def fetch(first: jax.Array) -> None:
            @pl.when(first < stop)
            def _() -> None:
                ids = jnp.minimum(first + _PASSES * iota(WGMMA_ROWS, ROW_IDS), stop - 1)
                moves.gather_rows(given.key, batch, head, ids, slot)

        def one_round(i: jax.Array) -> None:
            index = first_round + i * stride

            def one_pass(number: jax.Array, octets: jax.Array) -> jax.Array:
                first = index * size + number
                moves.wait_gathers()
                keys = plgpu.load(slot, layout=MATRIX)
                moves.sync_warpgroup()  # The keys are in registers, so the next can follow them.
                fetch(jnp.where(number < _PASSES - 1, first + 1, (index + stride) * size))
                margins = self._margins(
                    keys, given.origin.at[batch, head], pooled, given, number_of_tile
                )
                if given.seeds is None:
                    # "Below", rather than "not above", so that a NaN keeps its key.
                    return jnp.where(margins < 0, octets, octets | (1 << number))
                ids = along_rows(first + _PASSES * iota(WGMMA_ROWS, PER_ROW), columns)
                codes = sampling.sampled_codes(
                    margins, ids, _per_column(given.seeds.at[batch, tile])
                )
                return octets | (sampling.by_byte(codes) << number)

            octets = lax.fori_loop(
                0, _PASSES, one_pass, filled((WGMMA_ROWS, columns), 0, jnp.int32)
            )
            where = (pl.ds(index * WGMMA_ROWS, WGMMA_ROWS), pl.ds(tile * columns, columns))
            store_uncoalesced(octets_ref.at[batch, head, *where], octets.astype(octets_ref.dtype))

        @pl.when((warpgroup == 0) & (first_round * size < stop))
        def _() -> None:
            rows = iota(pooled.shape[0], ROW_IDS)
            moves.gather_rows(given.weights, number_of_tile, jnp.int32(0), rows, pooled)

        fetch(first_round * size)
        moves.wait_gathers(fence=self.options.needs_fence)
        moves.sync_block()
        ahead = jnp.maximum(stop - first_round * size, 0)
        pl.loop(0, lax.div(ahead + (stride * size - 1), jnp.int32(stride * size)))(one_round)

    def _margins(
        self, keys: jax.Array, origin: Ref, pooled: Ref, given: _Given, tile: jax.Array
    ) -> jax.Array:
        """[64, columns]: the margins of 64 keys in each column's list. A NaN survives."""
        total, terms = self.slices * self.columns, self.weights.shape[2]

        # Thresholds are cheap to load again, and would take many registers if they were kept.
        tile = self.options.moves.afresh(tile)

        def weights_of(part: int, term: jax.Array | int) -> Ref:
            return pooled.at[pl.ds((part * terms + term) * total, total)]

        def margins_of(test: jax.Array | int, sums: list[jax.Array]) -> jax.Array:
            estimates, mine = functools.reduce(jnp.add, sums), pl.ds(test * total, total)
            if self.cap is not None:
                estimates += _per_column(given.offsets.at[tile, mine])
                estimates = self.cap * jnp.tanh(estimates * (1 / self.cap))
            margins = estimates - _per_column(given.thresholds.at[tile, mine])
            starts = range(0, total, self.columns)
            slices = (lax.slice(margins, (0, at), (WGMMA_ROWS, at + self.columns)) for at in starts)
            return functools.reduce(jnp.maximum, slices)

        parts, sums = [], []  # Of the head: the centred keys, and the pooled test's sums.
        for part, at in enumerate(range(0, keys.shape[1], self.depth)):
            some = lax.slice(keys, (0, at), (WGMMA_ROWS, at + self.depth))
            centred = some.astype(jnp.float32) - _per_column(origin.at[pl.ds(at, self.depth)])
            # bf16 even for fp16 keys, whose squares would overflow.
            powers = [x.astype(jnp.bfloat16) for x in (centred, centred * centred)[: self.powers]]
            sums.append(
                self.options.scores(*((x, weights_of(part, p)) for p, x in enumerate(powers)))
            )
            parts.append(powers[0])
        margins = margins_of(0, sums)

        def add_probe(probe: jax.Array, margins: jax.Array) -> jax.Array:
            pairs = ((x, weights_of(part, self.powers + probe)) for part, x in enumerate(parts))
            return jnp.maximum(margins, margins_of(1 + probe, [self.options.scores(*pairs)]))

        if terms > self.powers:  # Unrolled, the probes' sums would all be live at once.
            margins = lax.fori_loop(0, terms - self.powers, add_probe, margins)
        if self.spread == 1:
            return margins
        return self.options.moves.max_of_neighbours(margins, self.spread)


def _per_column(ref: Ref) -> jax.Array:
    return along_columns(plgpu.load(ref, layout=PER_COLUMN, optimized=False))
