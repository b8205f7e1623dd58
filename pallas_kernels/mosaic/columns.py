"""Lays the tests of selection out as the columns of a sweep's matmuls. XLA does it, once a call.

A *test* (`selection/estimate.py`) gives a key an estimate, and holds that to a threshold. The
estimate is a sum of *terms*, each the product of some weights [D] and a power of the key. Every
block of every list has one pooled test, with a term for each power, and a test of one term for each
probe. A *sweep* (`select.py`) multiplies the keys by all those weights.

A list keeps a key that any of its blocks wants, so the kernel needs a maximum over blocks. To make
that elementwise, a matmul's columns are up to four *slices*, each with one block of every list:

    slice     0       | 1       | 2       | 3
    list      a b c d | a b c d | a b c d | a b c d
    block     0 0 0 0 | 1 1 1 1 | 2 2 2 2 | 3 3 3 3

A list of more than four blocks takes 2, 4 or 8 neighbouring columns of each slice. A thread block
takes one *tile* of columns, which holds as many lists as shared memory has room for.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels.blocks import STRIP, pad_to
from anchor_jax.pallas_kernels.mosaic.options import Options

_MOST_SLICES = 4
_FEWEST_COLUMNS = 8  # Of a matmul.
_ROWS_PER_GATHER = 16  # See `layouts.ROW_IDS`.
_SPARE_BYTES = 2048  # Of shared memory.


@dataclasses.dataclass(frozen=True)
class Shape:
    """Of one sweep, for one KV head in one launch.

    Its lists run over (group, query head), so that neighbours' candidates stop together.
    """

    groups: int
    heads_per_kv: int
    step: int
    powers: int  # Of the key, in a block's pooled test.
    probes: int  # Each is one more term, with the first power alone.
    head_dim: int
    options: Options

    @property
    def lists(self) -> int:
        return self.groups * self.heads_per_kv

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
        """Of the *part* of a head that a matmul takes. The powers of all 256 would spill."""
        return self.head_dim if self.head_dim <= 128 else 64

    @property
    def columns_per_list(self) -> int:
        """In each slice."""
        return pl.next_power_of_2(pl.cdiv(self.step, _MOST_SLICES))

    @property
    def slices(self) -> int:
        return pl.cdiv(self.step, self.columns_per_list)

    @property
    def room(self) -> int:
        """How many columns of one term, with all their slices, shared memory has room for."""
        row_bytes = 2 * self.head_dim
        key_bytes = self.warpgroups * STRIP * row_bytes
        free = self.options.shared_bytes - _SPARE_BYTES - key_bytes
        return free // (self.slices * row_bytes)

    @property
    def columns(self) -> int:
        """Of one slice of one tile: a power of two, so that the tiles of a launch come out even."""
        fit_in_memory = 1 << ((self.room // self.terms).bit_length() - 1)
        fit_in_registers = self.options.widest // _MOST_SLICES
        needed = pl.next_power_of_2(self.lists * self.columns_per_list)
        return max(_FEWEST_COLUMNS, min(fit_in_memory, fit_in_registers, needed))

    @property
    def lists_per_tile(self) -> int:
        return self.columns // self.columns_per_list

    @property
    def tiles(self) -> int:
        return pl.cdiv(self.lists, self.lists_per_tile)

    def destinations(self) -> np.ndarray:
        """int32 [tiles, columns]: the list whose codes each column stores, or -1 for none.

        These lists run over (query head, group), as those of every later kernel do.
        """
        by_head = np.arange(self.lists).reshape(self.heads_per_kv, self.groups)
        destinations = np.full((self.tiles * self.lists_per_tile, self.columns_per_list), -1)
        destinations[: self.lists, 0] = by_head.T.ravel()  # A list's first column speaks for it.
        return destinations.reshape(self.tiles, self.columns).astype(np.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Columns[A]:
    """One sweep's tests. The first axis of the first three runs over (B, K, launches, tiles)."""

    # bfloat16 [..., parts * terms * slices * columns, 1, depth]. With the axis of 1, it has the
    # axes of the keys, and the same gather brings both.
    weights: A
    thresholds: A  # float32 [..., tests * slices * columns]
    offsets: A | None  # Likewise, under a soft cap.
    seeds: A | None  # int32 [B, launches * tiles, columns]. None draws nothing.
    shape: Shape = dataclasses.field(metadata={"static": True})


class _Tests(NamedTuple):
    """As `lay_out` is given them."""

    weights: jax.Array
    thresholds: jax.Array
    offsets: jax.Array | None
    seeds: jax.Array | None

    def some(self, terms: slice, tests: slice) -> "_Tests":
        offsets = None if self.offsets is None else self.offsets[..., tests]
        return _Tests(self.weights[..., terms, :], self.thresholds[..., tests], offsets, self.seeds)


def lay_out(
    weights: jax.Array,
    thresholds: jax.Array,
    offsets: jax.Array | None,
    seeds: jax.Array | None,
    *,
    options: Options,
) -> list[Columns[jax.Array]]:
    """One sweep; or several, if shared memory has no room for all the probes.

    A key's estimate in a block is `sum_p weights[p] . (key - origin)**(p + 1)`, over the powers.
    With a soft cap, an estimate's offset is added and then it is capped.

    Args:
        weights: float32 [B, K, launches, groups, N / K, step, powers + probes, D].
        thresholds, offsets: float32 [B, K, launches, groups, N / K, step, 1 + probes].
        seeds: int32 [B, launches, groups].
    """
    groups, heads_per_kv, step, terms, head_dim = weights.shape[3:]
    probes = thresholds.shape[-1] - 1
    shape = Shape(groups, heads_per_kv, step, terms - probes, probes, head_dim, options)
    tests = _Tests(weights, thresholds, offsets, seeds)
    most_terms = shape.room // _FEWEST_COLUMNS
    if terms <= most_terms:
        return [_one_sweep(tests, shape)]

    # In a later sweep, the first probe takes the place of a pooled test with one power.
    most_tests = most_terms - shape.powers + 1
    first = lay_out(*tests.some(slice(most_terms), slice(most_tests)), options=options)
    later = lay_out(*tests.some(slice(most_terms, None), slice(most_tests, None)), options=options)
    return first + later


def _one_sweep(tests: _Tests, shape: Shape) -> Columns[jax.Array]:
    parts = jnp.split(tests.weights.astype(jnp.bfloat16), shape.head_dim // shape.depth, -1)
    weights = _by_tile(jnp.concatenate(parts, -2), 0, shape)  # [..., parts * terms * ..., depth]
    weights = pad_to(weights, 1, pl.cdiv(weights.shape[1], _ROWS_PER_GATHER) * _ROWS_PER_GATHER)

    seeds = tests.seeds
    if seeds is not None:  # From one for each group to one for each column.
        seeds = jnp.repeat(seeds, shape.heads_per_kv * shape.columns_per_list, axis=2)
        seeds = pad_to(seeds, 2, shape.tiles * shape.columns)
        seeds = seeds.reshape(len(seeds), -1, shape.columns)

    def per_column(x: jax.Array, fill: float) -> jax.Array:
        return _by_tile(x[..., None], fill, shape)[..., 0]

    return Columns(
        weights=weights[:, :, None],
        thresholds=per_column(tests.thresholds, jnp.inf),  # No key passes in a spare column.
        offsets=None if tests.offsets is None else per_column(tests.offsets, 0),
        seeds=seeds,
        shape=shape,
    )


def _by_tile(x: jax.Array, fill: float, shape: Shape) -> jax.Array:
    """[..., groups, N / K, step, n, width] to [... * tiles, n * slices * columns, width]."""
    count, width = x.shape[-2:]
    x = x.reshape(-1, shape.lists, shape.step, count, width)
    spare_lists = shape.tiles * shape.lists_per_tile - shape.lists
    spare_blocks = shape.slices * shape.columns_per_list - shape.step
    padding = [(0, 0), (0, spare_lists), (0, spare_blocks), (0, 0), (0, 0)]
    x = jnp.pad(x, padding, constant_values=fill)
    x = x.reshape(-1, shape.lists_per_tile, shape.slices, shape.columns_per_list, count, width)
    # By tile, list, slice, column of the list, term and dimension.
    return jnp.einsum("tlscnd->tnslcd", x).reshape(len(x), -1, width)
