"""The frame of the two selection kernels: pooled queries stay put while keys stream past them.

Keys are the matmul's rows, and come from registers, so `k` and `k**2` are made on the spot and
never stored. A *list* is one group of one query head. The matmul's columns are up to four *slices*,
each with one block of every list, which makes the union over blocks an elementwise maximum. A list
of more than four blocks takes 2, 4 or 8 neighbouring columns of each slice.

A warpgroup takes a *round* of `64 * passes` keys. Pass i takes every `passes`-th key from i, so a
row sees a run of keys, and packing their results into one integer is elementwise too.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import Ref, div, pad_to
from anchor_jax.pallas_kernels.mosaic.compat import store_uncoalesced
from anchor_jax.pallas_kernels.mosaic.layouts import (
    MATRIX,
    PER_COLUMN,
    ROW_IDS,
    WGMMA_ROWS,
    along_columns,
    filled,
    iota,
    swizzled,
)
from anchor_jax.pallas_kernels.mosaic.options import THREAD_BLOCKS, Options

_SLICES = 4
MOST_KEYS = 1 << 19  # That one thread block sees.


class Share(NamedTuple):
    """A thread block's work: one tile of columns, and every `splits`-th pair of rounds."""

    batch: jax.Array
    head: jax.Array
    split: jax.Array
    tile: jax.Array
    warpgroup: jax.Array


class Pass(NamedTuple):
    number: jax.Array
    first: jax.Array  # Row r is key `first + passes * r`.
    margins: list[jax.Array]  # For each slice, `estimate - threshold` [64, columns].


class _Given(NamedTuple):
    """A sweep's arrays, by tile."""

    key: Ref
    origin: Ref
    weights: Ref
    thresholds: Ref
    offsets: Ref
    stops: Ref
    lows: Ref


# Runs a warpgroup's rounds. `fold(pass, packed)` adds a pass to the round's int32 [64, columns].
type Rounds = Callable[[Callable[[Pass, jax.Array], jax.Array]], None]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A key's estimate in a block is `sum_p weights[p] . (key - origin)**(p + 1)`.

    With a soft cap, its offset is added and then it is capped.
    """

    key: jax.Array  # [B, S, K, D]
    origin: jax.Array  # float32 [B, K, D]
    weights: jax.Array  # float32 [B, K, powers, step, lists, D]
    thresholds: jax.Array  # float32 [B, K, step, lists]
    stops: jax.Array  # int32 [B, lists]: one past each list's last candidate.
    lows: jax.Array | None  # Each list's first, if not all are 128.
    offsets: jax.Array | None  # Like the thresholds.
    cap: float | None
    options: Options
    passes: int
    extra_bytes: int = 0  # Of shared memory that the kernel needs for each pooled query.

    @property
    def warpgroups(self) -> int:
        """One does its elementwise work while the other has the tensor cores."""
        has_room = self.key.shape[3] <= 128 or self.options.shared_bytes > 128 * 1024
        return (
            2 if has_room and not self.options.interpret else 1
        )  # The interpreter has no atomics.

    @property
    def depth(self) -> int:
        """Of a head, that one matmul takes. The powers of all 256 would not fit in registers."""
        return self.key.shape[3] if self.key.shape[3] <= 128 else 64

    @property
    def spread(self) -> int:
        """The columns of a slice that one list takes."""
        return pl.next_power_of_2(pl.cdiv(self.thresholds.shape[2], _SLICES))

    @property
    def slices(self) -> int:
        return pl.cdiv(self.thresholds.shape[2], self.spread)

    @property
    def columns(self) -> int:
        """Of one slice of one tile: a power of two, so that the tiles of a launch come out even."""
        row_bytes = 2 * self.key.shape[3]
        free = self.options.shared_bytes - 2048 - self.warpgroups * WGMMA_ROWS * row_bytes
        fit = free // (self.slices * (self.weights.shape[2] * row_bytes + self.extra_bytes))
        needed = pl.next_power_of_2(self.stops.shape[1] * self.spread)
        return max(8, min(1 << fit.bit_length() - 1, self.options.widest // _SLICES, needed))

    @property
    def tiles(self) -> int:
        return pl.cdiv(self.stops.shape[1] * self.spread, self.columns)

    @property
    def grid(self) -> tuple[int, int, int, int]:
        batch_size, length, kv_heads, _ = self.key.shape
        splits = min(THREAD_BLOCKS // (batch_size * kv_heads * self.tiles), length // 1024)
        return batch_size, kv_heads, max(splits, pl.cdiv(length, MOST_KEYS)), self.tiles

    def union(self, margins: list[jax.Array]) -> jax.Array:
        """In the kernel, the largest margin of each column's list. A NaN survives."""
        largest = functools.reduce(jnp.maximum, margins)
        if self.spread == 1:
            return largest
        return self.options.moves.max_of_neighbours(largest, self.spread)

    def by_column(self, per_list: jax.Array) -> jax.Array:
        """[B, lists] to [B, tiles, columns]."""
        repeated = jnp.repeat(per_list, self.spread, axis=1)
        return pad_to(repeated, 1, self.tiles * self.columns).reshape(len(per_list), self.tiles, -1)

    def by_block(self, x: jax.Array) -> jax.Array:
        """[B, K, tiles, slices, columns, ...] to [B, K, lists, step, ...]."""
        step, lists = self.thresholds.shape[2:]
        x = x.reshape(*x.shape[:4], -1, self.spread, *x.shape[5:]).swapaxes(3, 4)
        return lax.collapse(lax.collapse(x, 4, 6), 2, 4)[:, :, :lists, :step]

    def _by_tile(self, x: jax.Array, fill: float) -> jax.Array:
        """[B, K, powers, step, lists, D] to [B * K * tiles, powers * slices * columns, D]."""
        batch_size, kv_heads, powers, step, lists, width = x.shape
        per_tile = self.columns // self.spread
        missing = (self.slices * self.spread - step, self.tiles * per_tile - lists)
        x = jnp.pad(x, [(0, n) for n in (0, 0, 0, *missing, 0)], constant_values=fill)
        x = x.reshape(-1, powers, self.slices, self.spread, self.tiles, per_tile, width)
        return x.transpose(0, 4, 1, 2, 5, 3, 6).reshape(
            batch_size * kv_heads * self.tiles, -1, width
        )

    def run(
        self,
        name: str,
        visit: Callable[..., None],
        packed_dtype: Any,
        inputs: tuple[jax.Array | None, ...] = (),
        outputs: tuple[jax.ShapeDtypeStruct, ...] = (),
        scratch: tuple[Any, ...] = (),
    ) -> tuple[jax.Array, ...]:
        """Calls `visit(share, rounds, *inputs, *outputs, *scratch)` in every warpgroup.

        What it writes to shared memory before it calls `rounds`, all warpgroups see there.

        Returns:
            The packed results [B, K, S / passes rounded up, lists], and `outputs`. Those of keys
            outside a list's candidates hold anything.
        """
        batch_size, length, kv_heads, head_dim = self.key.shape
        parts = jnp.split(self.weights.astype(jnp.bfloat16), head_dim // self.depth, -1)
        weights = self._by_tile(jnp.concatenate(parts, 2), 0)
        weights = pad_to(weights, 1, pl.cdiv(weights.shape[1], 16) * 16)  # What one gather takes.
        thresholds, offsets = (
            None if x is None else self._by_tile(x[:, :, None, ..., None], fill)[..., 0]
            for x, fill in ((self.thresholds, jnp.inf), (self.offsets, 0))
        )
        stops, lows = self.by_column(self.stops), None
        if self.lows is not None:
            lows = jnp.where(stops > 0, self.by_column(self.lows), length).min(axis=2)
        given = _Given(
            self.key, self.origin, weights[:, :, None], thresholds, offsets, stops.max(axis=2), lows
        )

        def body(given: _Given, inputs: tuple[Ref, ...], packed: Ref, *refs: Ref) -> None:
            share, (*extras, pooled, slots) = Share(*map(lax.axis_index, Share._fields)), refs
            rounds = functools.partial(self._rounds, share, given, packed, pooled, slots)
            visit(share, rounds, *inputs, *extras)

        rows = pl.cdiv(length, self.passes * WGMMA_ROWS) * WGMMA_ROWS
        shape = (batch_size, kv_heads, rows, self.tiles * self.columns)
        packed, *results = self.options.kernel_of_trees(
            body,
            name,
            out_type=(jax.ShapeDtypeStruct(shape, packed_dtype), *outputs),
            scratch_types=(
                *scratch,
                swizzled(weights.shape[1:], jnp.bfloat16),
                swizzled((self.warpgroups, WGMMA_ROWS, head_dim), self.key.dtype),
            ),
            grid=self.grid,
            grid_names=Share._fields[:-1],
            num_threads=self.warpgroups,
            thread_name=Share._fields[-1],
        )(given, inputs)
        return packed[..., : self.stops.shape[1] * self.spread : self.spread], *results

    def _rounds(
        self,
        share: Share,
        given: _Given,
        packed_ref: Ref,
        pooled: Ref,
        slots: Ref,
        fold: Callable[[Pass, jax.Array], jax.Array],
    ) -> None:
        batch, head, split, tile, warpgroup = share
        moves, passes, columns = self.options.moves, self.passes, self.columns
        number_of_tile = (batch * self.key.shape[2] + head) * self.tiles + tile
        stop, slot = given.stops[batch, tile], slots.at[warpgroup]
        size = passes * WGMMA_ROWS
        first_round, stride = split * self.warpgroups + warpgroup, self.grid[2] * self.warpgroups
        if given.lows is not None:
            first_round += div(given.lows[batch, tile], size)

        def fetch(first: jax.Array) -> None:
            @pl.when(first < stop)
            def _() -> None:
                ids = jnp.minimum(first + passes * iota(WGMMA_ROWS, ROW_IDS), stop - 1)
                moves.gather_rows(given.key, batch, head, ids, slot)

        def one_round(i: jax.Array) -> None:
            index = first_round + i * stride

            def one_pass(number: jax.Array, packed: jax.Array) -> jax.Array:
                first = index * size + number
                moves.wait_gathers()
                keys = plgpu.load(slot, layout=MATRIX)
                moves.sync_warpgroup()  # The keys are in registers, so the next can follow them.
                fetch(jnp.where(number < passes - 1, first + 1, (index + stride) * size))
                margins = self._margins(
                    keys, given.origin.at[batch, head], pooled, given, number_of_tile
                )
                return fold(Pass(number, first, margins), packed)

            packed = lax.fori_loop(0, passes, one_pass, filled((WGMMA_ROWS, columns), 0, jnp.int32))
            where = (pl.ds(index * WGMMA_ROWS, WGMMA_ROWS), pl.ds(tile * columns, columns))
            store_uncoalesced(packed_ref.at[batch, head, *where], packed.astype(packed_ref.dtype))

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
    ) -> list[jax.Array]:
        def per_column(ref: Ref) -> jax.Array:
            return along_columns(plgpu.load(ref, layout=PER_COLUMN, optimized=False))

        total, (_, head_dim), sums = self.slices * self.columns, keys.shape, []
        for part, at in enumerate(range(0, head_dim, self.depth)):
            some = lax.slice(keys, (0, at), (WGMMA_ROWS, at + self.depth))
            centred = some.astype(jnp.float32) - per_column(origin.at[pl.ds(at, self.depth)])
            # bf16 even for fp16 keys, whose squares would overflow.
            powers = (centred, centred * centred)[: self.weights.shape[2]]
            features = enumerate([x.astype(jnp.bfloat16) for x in powers], part * len(powers))
            sums.append(
                self.options.scores(*((x, pooled.at[pl.ds(p * total, total)]) for p, x in features))
            )
        estimates = functools.reduce(jnp.add, sums)
        if self.cap is not None:
            estimates += per_column(given.offsets.at[tile])
            estimates = self.cap * jnp.tanh(estimates * (1 / self.cap))
        margins = estimates - per_column(given.thresholds.at[tile])
        starts = range(0, total, self.columns)
        return [lax.slice(margins, (0, at), (WGMMA_ROWS, at + self.columns)) for at in starts]
