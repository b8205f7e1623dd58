"""The selection kernel: estimates, probes, union and draw in one sweep, and each key's code out.

Pooled queries stay put while keys stream past them: `columns.py` lays those out. Keys are the
matmul's rows, and come from registers, so `k` and `k**2` are made on the spot and never stored.
Each probe is one more matmul, on the same registers.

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
from anchor_jax.pallas_kernels.blocks import WORD, Group, Ref, div
from anchor_jax.pallas_kernels.mosaic.columns import Columns, Shape
from anchor_jax.pallas_kernels.mosaic.expand import CHUNK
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

_PASSES = 8
_ROUND = _PASSES * WGMMA_ROWS


class Share(NamedTuple):
    """A thread block's work: one tile of columns, and every `splits`-th pair of rounds."""

    batch: jax.Array
    head: jax.Array
    split: jax.Array
    tile: jax.Array
    warpgroup: jax.Array


class _Given(NamedTuple):
    key: Ref
    origin: Ref
    tests: Columns
    destinations: Ref
    groups: Ref
    launch: Ref  # int32 [1]


def select_keys(
    key: jax.Array,
    origin: jax.Array,
    sweeps: list[Columns],
    groups: jax.Array,
    launch: jax.Array,
    *,
    cap: float | None = None,
) -> jax.Array:
    """The codes of one launch, uint32 [B, N, its groups, planes, W]. Only candidates' are right.

    Args:
        key: [B, S, K, D].
        origin: float32 [B, K, D], which is taken from each key first.
        sweeps: From `lay_out`.
        groups: Every launch's `Group` table.
        launch: Its number.
    """
    each = (
        _Sweep(x.shape, cap).run(
            _Given(key, origin, x, jnp.asarray(x.shape.destinations()), groups, launch.reshape(1))
        )
        for x in sweeps
    )
    return functools.reduce(sampling.likelier, each)


@dataclasses.dataclass(frozen=True)
class _Sweep:
    shape: Shape
    cap: float | None

    @property
    def options(self) -> Options:
        return self.shape.options

    def run(self, given: _Given) -> jax.Array:
        shape, (batch_size, length, kv_heads, head_dim) = self.shape, given.key.shape
        splits = min(THREAD_BLOCKS // (batch_size * kv_heads * shape.tiles), length // 1024)
        splits = max(splits, 1)
        depth = 1 if given.tests.seeds is None else sampling.PLANES
        width = pl.cdiv(length, CHUNK) * CHUNK // WORD  # As the expansion reads it.
        planes = self.options.kernel_of_trees(
            functools.partial(self._body, splits),
            "anchor_select",
            out_type=jax.ShapeDtypeStruct(
                (batch_size * kv_heads, shape.shared * shape.groups, depth, width), jnp.uint32
            ),
            scratch_types=(
                swizzled((given.tests.weights.shape[1], shape.depth), jnp.bfloat16),
                swizzled((shape.warpgroups, WGMMA_ROWS, head_dim), given.key.dtype),
            ),
            grid=(batch_size, kv_heads, splits, shape.tiles),
            grid_names=Share._fields[:-1],
            num_threads=shape.warpgroups,
            thread_name=Share._fields[-1],
        )(given)
        return planes.reshape(batch_size, -1, shape.groups, depth, width)

    def _hull(self, given: _Given, batch: jax.Array, tile: jax.Array) -> tuple[jax.Array, ...]:
        """The least range of keys that holds the candidates of a tile's lists."""
        shape = self.shape
        per_tile = shape.columns // shape.spread
        first = div(tile * per_tile, shape.shared)
        last = jnp.minimum(div((tile + 1) * per_tile - 1, shape.shared), shape.groups - 1)

        def widen(number: jax.Array, hull: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            group = Group.load(given.groups, batch, given.launch[0] * shape.groups + number)
            has_any = group.high > group.low
            low = jnp.where(has_any, jnp.minimum(hull[0], group.low), hull[0])
            return low, jnp.where(has_any, jnp.maximum(hull[1], group.high), hull[1])

        return lax.fori_loop(first, last + 1, widen, (jnp.int32(given.key.shape[1]), jnp.int32(0)))

    def _body(self, splits: int, given: _Given, planes: Ref, pooled: Ref, slots: Ref) -> None:
        batch, head, split, tile, warpgroup = map(lax.axis_index, Share._fields)
        shape, tests, moves = self.shape, given.tests, self.options.moves
        columns, slot = shape.columns, slots.at[warpgroup]
        sequence_head = batch * given.key.shape[2] + head
        tile_of_head = given.launch[0] * shape.tiles + tile  # Counted over all the launches.
        number_of_tile = sequence_head * (tests.weights.shape[0] // planes.shape[0]) + tile_of_head
        low, stop = self._hull(given, batch, tile)
        first_round = div(low, _ROUND) + split * shape.warpgroups + warpgroup
        stride = splits * shape.warpgroups

        def fetch(first: jax.Array) -> None:
            @pl.when(first < stop)
            def _() -> None:
                ids = jnp.minimum(first + _PASSES * iota(WGMMA_ROWS, ROW_IDS), stop - 1)
                moves.gather_rows(given.key, batch, head, ids, slot)

        def one_round(i: jax.Array) -> None:
            index = first_round + i * stride

            def one_pass(number: jax.Array, octets: jax.Array) -> jax.Array:
                first = index * _ROUND + number
                moves.wait_gathers()
                keys = plgpu.load(slot, layout=MATRIX)
                moves.sync_warpgroup()  # The keys are in registers, so the next can follow them.
                fetch(jnp.where(number < _PASSES - 1, first + 1, (index + stride) * _ROUND))
                margins = self._margins(
                    keys, given.origin.at[batch, head], pooled, tests, number_of_tile
                )
                if tests.seeds is None:
                    # "Below", rather than "not above", so that a NaN keeps its key.
                    return jnp.where(margins < 0, octets, octets | (1 << number))
                ids = along_rows(first + _PASSES * iota(WGMMA_ROWS, PER_ROW), columns)
                codes = sampling.sampled_codes(
                    margins, ids, _per_column(tests.seeds.at[batch, tile_of_head])
                )
                return octets | (sampling.by_byte(codes) << number)

            octets = lax.fori_loop(
                0, _PASSES, one_pass, filled((WGMMA_ROWS, columns), 0, jnp.int32)
            )
            lists = plgpu.load(
                given.destinations.at[moves.afresh(tile)], layout=PER_COLUMN, optimized=False
            )
            moves.store_octets(planes, sequence_head, lists, index * WGMMA_ROWS, octets)

        @pl.when((warpgroup == 0) & (first_round * _ROUND < stop))
        def _() -> None:
            rows = iota(pooled.shape[0], ROW_IDS)
            moves.gather_rows(tests.weights, number_of_tile, jnp.int32(0), rows, pooled)

        fetch(first_round * _ROUND)
        moves.wait_gathers(fence=self.options.needs_fence)
        moves.sync_block()
        ahead = jnp.maximum(stop - first_round * _ROUND, 0)
        pl.loop(0, lax.div(ahead + (stride * _ROUND - 1), jnp.int32(stride * _ROUND)))(one_round)

    def _margins(
        self, keys: jax.Array, origin: Ref, pooled: Ref, tests: Columns, tile: jax.Array
    ) -> jax.Array:
        """[64, columns]: the margins of 64 keys in each column's list. A NaN survives."""
        total, terms = self.shape.slices * self.shape.columns, self.shape.terms

        # Thresholds are cheap to load again, and would take many registers if they were kept.
        tile = self.options.moves.afresh(tile)

        def weights_of(part: int, term: jax.Array | int) -> Ref:
            return pooled.at[pl.ds((part * terms + term) * total, total)]

        def margins_of(test: jax.Array | int, sums: list[jax.Array]) -> jax.Array:
            estimates, mine = functools.reduce(jnp.add, sums), pl.ds(test * total, total)
            if self.cap is not None:
                assert tests.offsets is not None
                estimates += _per_column(tests.offsets.at[tile, mine])
                estimates = self.cap * jnp.tanh(estimates * (1 / self.cap))
            margins = estimates - _per_column(tests.thresholds.at[tile, mine])
            starts = range(0, total, self.shape.columns)
            slices = (
                lax.slice(margins, (0, at), (WGMMA_ROWS, at + self.shape.columns)) for at in starts
            )
            return functools.reduce(jnp.maximum, slices)

        parts, sums = [], []  # Of the head: the centred keys, and the pooled test's sums.
        for part, at in enumerate(range(0, keys.shape[1], self.shape.depth)):
            some = lax.slice(keys, (0, at), (WGMMA_ROWS, at + self.shape.depth))
            centred = some.astype(jnp.float32) - _per_column(origin.at[pl.ds(at, self.shape.depth)])
            # bf16 even for fp16 keys, whose squares would overflow.
            powers = [
                x.astype(jnp.bfloat16) for x in (centred, centred * centred)[: self.shape.powers]
            ]
            sums.append(
                self.options.scores(*((x, weights_of(part, p)) for p, x in enumerate(powers)))
            )
            parts.append(powers[0])
        margins = margins_of(0, sums)

        def add_probe(probe: jax.Array, margins: jax.Array) -> jax.Array:
            pairs = (
                (x, weights_of(part, self.shape.powers + probe)) for part, x in enumerate(parts)
            )
            return jnp.maximum(margins, margins_of(1 + probe, [self.options.scores(*pairs)]))

        if terms > self.shape.powers:  # Unrolled, the probes' sums would all be live at once.
            margins = lax.fori_loop(0, terms - self.shape.powers, add_probe, margins)
        if self.shape.spread == 1:
            return margins
        return self.options.moves.max_of_neighbours(margins, self.shape.spread)


def _per_column(ref: Ref) -> jax.Array:
    return along_columns(plgpu.load(ref, layout=PER_COLUMN, optimized=False))
