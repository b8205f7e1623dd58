"""Selection by a budget: one pass finds each key's bin, and the estimated mass in each bin.

A thread block adds up its keys in shared memory, in integers, so the order does not matter and
every run gives the same sums. A unit is 2**-12 of the weight at the upper edge of the key's bin.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import BLOCK, LOG2_E, Ref
from anchor_jax.pallas_kernels.histogram import BINS, bin_of, upper_edge
from anchor_jax.pallas_kernels.mosaic.layouts import MATRIX, PER_COLUMN, THREADS, along_columns
from anchor_jax.pallas_kernels.mosaic.options import Options
from anchor_jax.pallas_kernels.mosaic.sweep import MOST_KEYS, Pass, Rounds, Share, Sweep

_UNIT_BITS = 31 - int(math.log2(MOST_KEYS))  # So a sum has a bit to spare, even if all share a bin.


def weigh_keys(
    key: jax.Array,
    origin: jax.Array,
    weights: jax.Array,
    levels: jax.Array,
    stops: jax.Array,
    lows: jax.Array | None = None,
    offsets: jax.Array | None = None,
    *,
    cap: float | None = None,
    options: Options,
) -> tuple[jax.Array, jax.Array]:
    """See `Sweep` and `histogram`.

    Returns:
        The mass, float32 [B, K, lists, BINS, step], and the bins, int32 [B, K, S / 4 or more,
        lists] with a byte a key. Bins outside a list's candidates hold anything.
    """
    sweep = Sweep(
        key, origin, weights, levels, stops, lows, offsets, cap, options, passes=4, extra_bytes=1024
    )
    moves, columns = options.moves, sweep.columns
    entries = sweep.slices * columns * BINS
    part = pl.cdiv(entries, 4 * THREADS * sweep.warpgroups) * 4 * THREADS  # Of each warpgroup.

    def visit(
        share: Share, rounds: Rounds, stops_ref: Ref, lows_ref: Ref, out_ref: Ref, table: Ref
    ) -> None:
        def per_list(ref: Ref) -> jax.Array:
            mine = ref.at[share.batch, share.tile]
            return along_columns(plgpu.load(mine, layout=PER_COLUMN, optimized=False))

        def add_bin(at: Pass, packed: jax.Array) -> jax.Array:
            bins = bin_of(sweep.union(at.margins))
            row, column = (
                plgpu.broadcasted_iota(jnp.int32, bins.shape, d, layout=MATRIX) for d in (0, 1)
            )
            low = BLOCK if lows_ref is None else per_list(lows_ref)
            ids = at.first + sweep.passes * row
            is_counted = (ids >= low) & (ids < per_list(stops_ref)) & (bins < BINS)
            # BINS is odd, so the same bin of neighbouring columns is in different banks.
            slots = jnp.where(is_counted, column * BINS + bins, -1)
            shift = _UNIT_BITS - upper_edge(bins) * LOG2_E
            units = [_rounded(jnp.exp2(margin * LOG2_E + shift)) for margin in at.margins]
            moves.add_counts(table, slots, columns * BINS, units)
            return packed | (bins << 8 * at.number)

        mine = pl.ds(share.warpgroup * part, part)
        table[mine] = jnp.zeros(part, jnp.int32)
        rounds(add_bin)
        moves.sync_block()
        out_ref[*share[:-1], mine] = table[mine]

    size = sweep.warpgroups * part
    bins, tables = sweep.run(
        "anchor_weigh",
        visit,
        jnp.int32,
        inputs=jax.tree.map(sweep.by_column, (stops, lows)),
        outputs=(jax.ShapeDtypeStruct((*sweep.grid, size), jnp.int32),),
        scratch=(plgpu.SMEM((size,), jnp.int32),),
    )
    units = lax.bitcast_convert_type(tables, jnp.uint32).astype(jnp.float32).sum(2)[..., :entries]
    units = sweep.by_block(units.reshape(*units.shape[:3], sweep.slices, columns, BINS))
    mass = units * (jnp.exp(upper_edge(jnp.arange(BINS))) / 2**_UNIT_BITS)
    return mass.swapaxes(3, 4), bins


def _rounded(x: jax.Array) -> jax.Array:
    """To int32, for 0 <= x < 2**23. A conversion would compete with `exp2` for its unit."""
    return lax.bitcast_convert_type(x + 2.0**23, jnp.int32) & (2**23 - 1)
