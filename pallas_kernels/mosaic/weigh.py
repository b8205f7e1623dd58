"""The budget's kernel: each list's estimated mass, by block and bin."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import BLOCK, Ref, pad_to, rem
from anchor_jax.pallas_kernels.histogram import BINS, bin_of
from anchor_jax.pallas_kernels.mosaic.layouts import MATRIX, PER_COLUMN, WGMMA_ROWS, along_columns
from anchor_jax.pallas_kernels.mosaic.options import Options
from anchor_jax.pallas_kernels.mosaic.sweep import PASSES, ROUND, WARPGROUPS, Margins, Round, Sweep

_MOST_POOLED = 128  # A key's margins in all its blocks stay in registers until its bin is known.
_VECTOR = 4  # Hopper adds four floats in one atomic.


def weigh_keys(
    key: jax.Array,
    origin: jax.Array,
    weights: jax.Array,
    levels: jax.Array,
    stops: jax.Array,
    *,
    options: Options,
) -> jax.Array:
    """Returns float32 [B, K, lists, BINS, step]. See `Sweep` and `histogram`."""
    sweep = Sweep(key, origin, weights, levels, stops, _MOST_POOLED, options)
    batch_size, kv_heads, step, lists = levels.shape
    vectors, tiles = pl.cdiv(step, _VECTOR), sweep.padded_lists // sweep.columns
    # A copy of the tables for each warpgroup halves the contention. The interpreter has no atomics,
    # so there each round has its own.
    copies = pl.cdiv(key.shape[1], ROUND) if options.interpret else WARPGROUPS
    tables = (copies, batch_size, kv_heads, tiles, vectors)

    def visit(at: Round, stops_ref: Ref, mass_ref: Ref) -> None:
        table = ((rem(at.index, copies) * batch_size + at.batch) * kv_heads + at.head) * tiles
        table += at.tile

        def one_pass(number: jax.Array, margins_in: Margins, _: None) -> None:
            margins = [margins_in(block) for block in range(step)]
            bins = bin_of(functools.reduce(jnp.maximum, margins))
            row, column = (
                plgpu.broadcasted_iota(jnp.int32, (WGMMA_ROWS, sweep.columns), d, layout=MATRIX)
                for d in (0, 1)
            )
            ids = at.index * ROUND + number + PASSES * row
            mine = stops_ref.at[at.batch, pl.ds(at.tile * sweep.columns, sweep.columns)]
            stop = along_columns(plgpu.load(mine, layout=PER_COLUMN, optimized=False))
            counts = (ids >= BLOCK) & (ids < stop) & (bins < BINS)
            slots = jnp.where(counts, column * BINS + bins, -1)
            for vector in range(vectors):
                # Blocks past the last repeat it, and are cut off below.
                blocks = (min(vector * _VECTOR + i, step - 1) for i in range(_VECTOR))
                masses = [jnp.exp(margins[block]) for block in blocks]
                options.moves.add_vectors(mass_ref, table * vectors + vector, slots, masses)

        at.passes(one_pass, None)

    mass_ref = jax.new_ref(jnp.zeros((math.prod(tables), sweep.columns * BINS, _VECTOR)))
    sweep.run("anchor_weigh", visit, pad_to(stops, 1, sweep.padded_lists), mass_ref)
    mass = jax.freeze(mass_ref).reshape(*tables, sweep.columns, BINS, _VECTOR).sum(0)
    mass = jnp.moveaxis(mass, 3, 5).reshape(batch_size, kv_heads, sweep.padded_lists, BINS, -1)
    return mass[:, :, :lists, :, :step]
