"""Lays the tests of selection out as the columns of a sweep's matmuls. XLA does it, once a call.

A *list* is one group of one query head. A matmul's columns are up to four *slices*, each with one
block of every list, which makes the union over blocks an elementwise maximum. A list of more than
four blocks takes 2, 4 or 8 neighbouring columns of each slice. A thread block takes one *tile* of
columns.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels.blocks import pad_to
from anchor_jax.pallas_kernels.mosaic.layouts import WGMMA_ROWS
from anchor_jax.pallas_kernels.mosaic.options import Options

_SLICES = 4
_FEWEST_COLUMNS = 8  # Of a matmul.


@dataclasses.dataclass(frozen=True)
class Shape:
    """Of one sweep, for one KV head in one launch."""

    groups: int
    shared: int  # Query heads. The lists run over (group, query head), so neighbours stop together.
    step: int
    powers: int  # Of the key, in a block's pooled test.
    probes: int  # Each is one more term, with the first power alone.
    head_dim: int
    options: Options

    @property
    def terms(self) -> int:
        return self.powers + self.probes

    @property
    def warpgroups(self) -> int:
        """One does its elementwise work while the other has the tensor cores."""
        has_room = self.head_dim <= 128 or self.options.shared_bytes > 128 * 1024
        # The interpreter has no barrier for a whole thread block.
        return 2 if has_room and not self.options.interpret else 1

    @property
    def depth(self) -> int:
        """Of a head, that one matmul takes. The powers of all 256 would not fit in registers."""
        return self.head_dim if self.head_dim <= 128 else 64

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
        row_bytes = 2 * self.head_dim
        free = self.options.shared_bytes - 2048 - self.warpgroups * WGMMA_ROWS * row_bytes
        return free // (self.slices * row_bytes)

    @property
    def columns(self) -> int:
        """Of one slice of one tile: a power of two, so that the tiles of a launch come out even."""
        fit = 1 << (self.room // self.terms).bit_length() - 1
        needed = pl.next_power_of_2(self.groups * self.shared * self.spread)
        return max(_FEWEST_COLUMNS, min(fit, self.options.widest // _SLICES, needed))

    @property
    def tiles(self) -> int:
        return pl.cdiv(self.groups * self.shared * self.spread, self.columns)

    def destinations(self) -> np.ndarray:
        """[tiles, columns]: each column's list, over (query head, group); or -1 for none."""
        places = np.full(self.tiles * self.columns, -1, np.int32)
        lists = np.arange(self.shared * self.groups).reshape(self.shared, self.groups).T.ravel()
        places[: len(lists) * self.spread : self.spread] = lists
        return places.reshape(self.tiles, self.columns)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Columns:
    """One sweep's tests. The first axis of the first three runs over (B, K, launches, tiles)."""

    weights: jax.Array  # bfloat16 [..., parts of a head * terms * slices * columns, 1, depth]
    thresholds: jax.Array  # float32 [..., tests * slices * columns]
    offsets: jax.Array | None  # Likewise, under a soft cap.
    seeds: jax.Array | None  # int32 [B, launches * tiles, columns]. None draws nothing.
    shape: Shape = dataclasses.field(metadata={"static": True})


def lay_out(
    weights: jax.Array,
    thresholds: jax.Array,
    offsets: jax.Array | None,
    seeds: jax.Array | None,
    *,
    options: Options,
) -> list[Columns]:
    """One sweep; or several, if shared memory has no room for all the probes.

    A key's estimate in a block is `sum_p weights[p] . (key - origin)**(p + 1)`, over the powers.
    With a soft cap, an estimate's offset is added and then it is capped.

    Args:
        weights: float32 [B, K, launches, groups, shared, step, powers + probes, D].
        thresholds, offsets: float32 [B, K, launches, groups, shared, step, 1 + probes].
        seeds: int32 [B, launches, groups].
    """
    groups, shared, step, terms, head_dim = weights.shape[3:]
    probes = thresholds.shape[-1] - 1
    shape = Shape(groups, shared, step, terms - probes, probes, head_dim, options)
    most = shape.room // _FEWEST_COLUMNS
    if terms <= most:
        return [_one_sweep(weights, thresholds, offsets, seeds, shape)]

    def part(of_terms: slice, of_tests: slice) -> list[Columns]:
        some_offsets = None if offsets is None else offsets[..., of_tests]
        some = (weights[..., of_terms, :], thresholds[..., of_tests], some_offsets)
        return lay_out(*some, seeds, options=options)

    # In a later sweep, the first probe takes the place of a pooled test with one power.
    tests = most - shape.powers + 1
    return part(slice(most), slice(tests)) + part(slice(most, None), slice(tests, None))


def _one_sweep(
    weights: jax.Array,
    thresholds: jax.Array,
    offsets: jax.Array | None,
    seeds: jax.Array | None,
    shape: Shape,
) -> Columns:
    parts = jnp.split(weights.astype(jnp.bfloat16), shape.head_dim // shape.depth, -1)
    rows = _by_tile(jnp.concatenate(parts, -2), 0, shape)
    rows = pad_to(rows, 1, pl.cdiv(rows.shape[1], 16) * 16)  # What one gather takes.
    if seeds is not None:
        seeds = jnp.repeat(seeds, shape.shared * shape.spread, axis=2)
        seeds = pad_to(seeds, 2, shape.tiles * shape.columns).reshape(len(seeds), -1, shape.columns)
    return Columns(
        rows[:, :, None],
        _by_tile(thresholds[..., None], jnp.inf, shape)[..., 0],
        None if offsets is None else _by_tile(offsets[..., None], 0, shape)[..., 0],
        seeds,
        shape,
    )


def _by_tile(x: jax.Array, fill: float, shape: Shape) -> jax.Array:
    """[..., groups, shared, step, n, width] to [... * tiles, n * slices * columns, width]."""
    count, width = x.shape[-2:]
    lists, per_tile = shape.groups * shape.shared, shape.columns // shape.spread
    x = x.reshape(-1, lists, shape.step, count, width)
    missing = (0, shape.tiles * per_tile - lists, shape.slices * shape.spread - shape.step, 0, 0)
    x = jnp.pad(x, [(0, n) for n in missing], constant_values=fill)
    x = x.reshape(-1, per_tile, shape.slices, shape.spread, count, width)
    # By tile, list, slice, column of the list, term and dimension.
    return jnp.einsum("tlscnd->tnslcd", x).reshape(len(x), -1, width)
