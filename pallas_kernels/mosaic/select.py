"""The selection kernel: estimates, probes, union and draw in one sweep, and each key's code out.

In: `key` [B, S, K, D], and one launch's tests as `columns.py` lays them out.
Out: each key's code in each list (see `sampling.py`), as planes: uint32 [B, N, groups, planes, W].
Grid: (B, K, splits, tiles). A thread block takes one tile of columns, and one split of the keys.

The tests' weights stay put in shared memory while keys stream past them. Keys are the matmul's
rows, and come from registers, so `k` and `k**2` are made on the spot and never stored. Each probe
is one more matmul, on the same registers.

A warpgroup takes a *stretch* of 512 keys, in eight strips of 64. Row r of strip i is key
`8 * r + i` of the stretch. So a row sees a run of eight keys, and packing their codes into an
*octet*, which has a byte for each plane, is elementwise too. The splits' warpgroups take the
stretches in turn.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels import sampling
from anchor_jax.pallas_kernels.blocks import STRIP, WORD, Group, Index, div, div_up
from anchor_jax.pallas_kernels.mosaic import layouts, sums
from anchor_jax.pallas_kernels.mosaic.columns import Columns
from anchor_jax.pallas_kernels.mosaic.compat import load_uncoalesced
from anchor_jax.pallas_kernels.mosaic.expand import STRETCH
from anchor_jax.pallas_kernels.mosaic.layouts import MATRIX, PER_COLUMN, PER_ROW, ROW_IDS, iota
from anchor_jax.pallas_kernels.mosaic.options import THREAD_BLOCKS

_STRIPS = 8
_STRETCH = _STRIPS * STRIP
_LEAST_KEYS = 2 * _STRETCH  # For each split: a stretch for both of its warpgroups.

type _Range = tuple[jax.Array, jax.Array]  # The keys at the positions `[low, high)`.


class _Inputs[A](NamedTuple):
    key: A  # [B, S, K, D]
    origin: A  # float32 [B, K, D]
    tests: Columns[A]
    destinations: A  # int32 [tiles, columns]: see `columns.Shape.destinations`.
    table: A  # int32 [B, G, 6]: see `Group`.
    launch: A  # int32 [1]


class _Scratch[A](NamedTuple):
    """In shared memory."""

    weights: A  # bfloat16 [parts * terms * slices * columns, depth], of the thread block's tile.
    keys: A  # [warpgroups, 64, D]: each warpgroup's next strip.


def select_keys(
    key: jax.Array,
    origin: jax.Array,
    sweeps: list[Columns[jax.Array]],
    table: jax.Array,
    launch: jax.Array,
    *,
    cap: float | None = None,
) -> jax.Array:
    """The codes of one launch, uint32 [B, N, its groups, planes, W]. Only candidates' are right.

    Args:
        key: [B, S, K, D].
        origin: float32 [B, K, D], which is taken from each key first.
        sweeps: From `lay_out`.
        table: Of every launch's groups. See `Group`.
        launch: Its number.
        cap: The soft cap of the estimates.
    """

    def sweep(tests: Columns[jax.Array]) -> jax.Array:
        destinations = jnp.asarray(tests.shape.destinations())
        return _sweep(_Inputs(key, origin, tests, destinations, table, launch.reshape(1)), cap)

    return functools.reduce(sampling.likelier, map(sweep, sweeps))


def _sweep(inputs: _Inputs[jax.Array], cap: float | None) -> jax.Array:
    batch_size, length, kv_heads, head_dim = inputs.key.shape
    shape = inputs.tests.shape
    to_fill_the_gpu = THREAD_BLOCKS // (batch_size * kv_heads * shape.tiles)
    splits = max(min(to_fill_the_gpu, length // _LEAST_KEYS), 1)
    plane_count = 1 if inputs.tests.seeds is None else sampling.PLANES
    words = pl.cdiv(length, STRETCH) * STRETCH // WORD  # As the expansion reads them.

    planes = shape.options.run(
        functools.partial(_body, splits, cap),
        "anchor_select",
        inputs=inputs,
        outputs=jax.ShapeDtypeStruct(
            (batch_size * kv_heads, shape.lists, plane_count, words), jnp.uint32
        ),
        scratch=_Scratch(
            weights=layouts.swizzled((inputs.tests.weights.shape[1], shape.depth), jnp.bfloat16),
            keys=layouts.swizzled((shape.warpgroups, STRIP, head_dim), inputs.key.dtype),
        ),
        grid={"batch": batch_size, "head": kv_heads, "split": splits, "tile": shape.tiles},
        warpgroups=shape.warpgroups,
    )
    return planes.reshape(batch_size, -1, shape.groups, plane_count, words)


def _body(
    splits: int, cap: float | None, inputs: _Inputs[Ref], planes: Ref, scratch: _Scratch[Ref]
) -> None:
    """`planes` is uint32 [B * K, lists, planes, W]."""
    tests, shape = inputs.tests, inputs.tests.shape
    moves = shape.options.moves
    batch = lax.axis_index("batch")
    kv_head = lax.axis_index("head")
    split = lax.axis_index("split")
    tile = lax.axis_index("tile")  # Among those of this KV head in this launch.
    warpgroup = lax.axis_index("warpgroup")
    slot = scratch.keys.at[warpgroup]  # [64, D]

    # The same tile, counted over (launches, tiles), and over (B, K, launches, tiles).
    batch_and_head = batch * inputs.key.shape[2] + kv_head
    tile_in_head = inputs.launch[0] * shape.tiles + tile
    tiles_per_head = tests.weights.shape[0] // planes.shape[0]
    tile_in_call = batch_and_head * tiles_per_head + tile_in_head

    low, high = _candidates(inputs, batch, tile)
    first_stretch = div(low, _STRETCH) + split * shape.warpgroups + warpgroup
    stride = splits * shape.warpgroups  # From one of this warpgroup's stretches to its next.

    def gather_strip(first_key: jax.Array) -> None:
        @pl.when(first_key < high)
        def _() -> None:
            ids = jnp.minimum(first_key + _STRIPS * iota(STRIP, ROW_IDS), high - 1)
            moves.gather_rows(inputs.key, batch, kv_head, ids, slot)

    def one_strip(stretch: jax.Array, strip: jax.Array, octets: jax.Array) -> jax.Array:
        """Sets bit `strip` of each byte of `octets`, int32 [64, columns]."""
        first_key = stretch * _STRETCH + strip
        moves.wait_gathers()
        keys = plgpu.load(slot, layout=MATRIX)  # [64, D]
        moves.sync_warpgroup()  # The keys are in registers, so the next can follow them.
        gather_strip(jnp.where(strip < _STRIPS - 1, first_key + 1, (stretch + stride) * _STRETCH))

        # Thresholds are cheap to load again, and would take many registers if they were kept.
        tile_tests = _TileTests(tests, moves.afresh(tile_in_call), scratch.weights, cap)
        margins = tile_tests.margins(keys, inputs.origin.at[batch, kv_head])  # [64, columns]
        if tests.seeds is None:
            # "Below", rather than "not above", so that a NaN keeps its key.
            return jnp.where(margins < 0, octets, octets | (1 << strip))
        positions = layouts.along_rows(first_key + _STRIPS * iota(STRIP, PER_ROW), shape.columns)
        seeds = _in_every_row(tests.seeds.at[batch, tile_in_head])
        codes = sampling.sampled_codes(margins, positions, seeds)
        return octets | (sampling.by_byte(codes) << strip)

    def one_stretch(number: jax.Array) -> None:
        stretch = first_stretch + number * stride  # Counted from key 0.
        octets = layouts.zeros((STRIP, shape.columns), jnp.int32)
        octets = lax.fori_loop(0, _STRIPS, functools.partial(one_strip, stretch), octets)
        lists = load_uncoalesced(inputs.destinations.at[moves.afresh(tile)], PER_COLUMN)
        first_byte = stretch * STRIP  # In each plane. A row's eight keys are one byte.
        moves.store_octets(planes, batch_and_head, lists, first_byte, octets)

    # The first warpgroup brings the weights for both, so the whole thread block waits for them.
    @pl.when((warpgroup == 0) & (first_stretch * _STRETCH < high))
    def _() -> None:
        every_row = iota(scratch.weights.shape[0], ROW_IDS)
        moves.gather_rows(tests.weights, tile_in_call, jnp.int32(0), every_row, scratch.weights)

    gather_strip(first_stretch * _STRETCH)
    moves.wait_gathers(fence=shape.options.needs_fence)
    moves.sync_block()
    keys_ahead = jnp.maximum(high - first_stretch * _STRETCH, 0)
    pl.loop(0, div_up(keys_ahead, stride * _STRETCH))(one_stretch)


def _candidates(inputs: _Inputs[Ref], batch: jax.Array, tile: jax.Array) -> _Range:
    """The least range of keys that holds the candidates of a tile's lists."""
    shape = inputs.tests.shape
    # From the tile's first and last list to their groups, counted in the launch.
    first_group = div(tile * shape.lists_per_tile, shape.heads_per_kv)
    last_group = div((tile + 1) * shape.lists_per_tile - 1, shape.heads_per_kv)
    last_group = jnp.minimum(last_group, shape.groups - 1)

    def widen(in_launch: jax.Array, so_far: _Range) -> _Range:
        group = Group.load(inputs.table, batch, inputs.launch[0] * shape.groups + in_launch)
        has_any = group.high > group.low
        low, high = so_far
        low = jnp.where(has_any, jnp.minimum(low, group.low), low)
        high = jnp.where(has_any, jnp.maximum(high, group.high), high)
        return low, high

    empty = (jnp.int32(inputs.key.shape[1]), jnp.int32(0))
    return lax.fori_loop(first_group, last_group + 1, widen, empty)


@dataclasses.dataclass(frozen=True)
class _TileTests:
    """The tests of one tile of columns."""

    tests: Columns[Ref]  # Every tile's, in global memory.
    tile: jax.Array  # Among those.
    weights: Ref  # This tile's, in shared memory.
    cap: float | None

    @property
    def _width(self) -> int:
        """Of a matmul."""
        return self.tests.shape.slices * self.tests.shape.columns

    def margins(self, keys: jax.Array, origin: Ref) -> jax.Array:
        """[64, columns]: the margins of `keys` [64, D] in each column's list. A NaN survives."""
        shape = self.tests.shape
        options = shape.options

        # The pooled tests, a part of the head at a time.
        centred_parts = []  # bfloat16 [64, depth] each. The probes need them again.
        estimates = []  # float32 [64, slices * columns] each.
        for part, start in enumerate(range(0, shape.head_dim, shape.depth)):
            centred = _columns(keys, start, shape.depth).astype(jnp.float32)
            centred -= _in_every_row(origin.at[pl.ds(start, shape.depth)])
            # In bfloat16 even for float16 keys, whose squares would overflow.
            powers = [x.astype(jnp.bfloat16) for x in (centred, centred * centred)[: shape.powers]]
            pairs = [(power, self._weights_of(part, term)) for term, power in enumerate(powers)]
            estimates.append(options.products(*pairs))
            centred_parts.append(powers[0])
        margins = self._margins_of(0, functools.reduce(jnp.add, estimates))

        def add_probe(probe: jax.Array, margins: jax.Array) -> jax.Array:
            test = 1 + probe
            pairs = [
                (centred, self._weights_of(part, shape.powers + probe))
                for part, centred in enumerate(centred_parts)
            ]
            return jnp.maximum(margins, self._margins_of(test, options.products(*pairs)))

        if shape.probes:  # Unrolled, the probes' sums would all be live at once.
            margins = lax.fori_loop(0, shape.probes, add_probe, margins)
        if shape.columns_per_list == 1:
            return margins
        return sums.max_of_neighbours(margins, shape.columns_per_list, options.interpret)

    def _weights_of(self, part: int, term: Index) -> Ref:
        """[slices * columns, depth]."""
        first = (part * self.tests.shape.terms + term) * self._width
        return self.weights.at[pl.ds(first, self._width)]

    def _margins_of(self, test: Index, estimates: jax.Array) -> jax.Array:
        """From one test's estimates [64, slices * columns] to the slices' largest margins."""
        of_test = pl.ds(test * self._width, self._width)
        if self.cap is not None:
            assert self.tests.offsets is not None
            estimates += _in_every_row(self.tests.offsets.at[self.tile, of_test])
            estimates = self.cap * jnp.tanh(estimates * (1 / self.cap))
        margins = estimates - _in_every_row(self.tests.thresholds.at[self.tile, of_test])
        columns = self.tests.shape.columns
        slices = (_columns(margins, start, columns) for start in range(0, self._width, columns))
        return functools.reduce(jnp.maximum, slices)


def _columns(x: jax.Array, start: int, count: int) -> jax.Array:
    return lax.slice(x, (0, start), (len(x), start + count))


def _in_every_row(ref: Ref) -> jax.Array:
    """From [n] in global memory to [64, n] in registers."""
    return layouts.along_columns(load_uncoalesced(ref, PER_COLUMN))
