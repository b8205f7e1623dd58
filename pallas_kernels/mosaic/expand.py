"""The expansion kernel: bitmasks to sorted lists of keys. XLA does the prefix sum over words."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, Ref, div
from anchor_jax.pallas_kernels.mosaic.layouts import PER_THREAD, THREADS, iota
from anchor_jax.pallas_kernels.mosaic.options import Options


def expand_lists(
    words: jax.Array, stops: jax.Array, leads: jax.Array, *, options: Options
) -> jax.Array:
    """Lists the set bits of uint32 [lists, W], none of which is at or past `stops` [lists].

    Returns int32 [lists, 32 * W rounded up to 128]. A list starts at its entry in `leads`, and the
    entries outside it hold anything.
    """
    lists, width = words.shape
    chunk = THREADS * WORD

    def body(words_ref: Ref, starts_ref: Ref, stops_ref: Ref, out_ref: Ref) -> None:
        row = lax.axis_index("list")

        @pl.loop(0, div(stops_ref[row] + (chunk - 1), chunk))
        def _(i: jax.Array) -> None:
            bits, starts = (
                plgpu.load(
                    ref.at[row, pl.ds(i * THREADS, THREADS)], layout=PER_THREAD, optimized=False
                )
                for ref in (words_ref, starts_ref)
            )
            keys = i * chunk + WORD * iota(THREADS, PER_THREAD)
            options.moves.store_set_bits(out_ref, row, bits, starts, keys)

    padded = lax.bitcast_convert_type(jnp.pad(words, ((0, 0), (0, -width % THREADS))), jnp.int32)
    counts = lax.population_count(padded)
    return options.kernel(
        body,
        "anchor_expand",
        out_type=jax.ShapeDtypeStruct((lists, pl.cdiv(width * WORD, BLOCK) * BLOCK), jnp.int32),
        grid=(lists,),
        grid_names=("list",),
    )(padded, jnp.cumsum(counts, axis=1) - counts + leads[:, None], stops)
