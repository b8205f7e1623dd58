"""The expansion kernel: bitmasks to sorted lists of keys. XLA does the prefix sum over words."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, Ref, div, pad_to
from anchor_jax.pallas_kernels.mosaic.layouts import PER_THREAD, THREADS, iota
from anchor_jax.pallas_kernels.mosaic.options import Options
from anchor_jax.pallas_kernels.sampling import log_weights


def expand_lists(
    words: jax.Array,
    planes: jax.Array | None,
    stops: jax.Array,
    leads: jax.Array,
    *,
    nats: float,
    options: Options,
) -> tuple[jax.Array, jax.Array | None]:
    """Lists the set bits of uint32 [lists, W], none of which is at or past `stops` [lists].

    Returns:
        The keys, int32 [lists, 32 * W rounded up to 128]; and from their codes in `planes`
        [lists, planes, W], if any, the log of their weights, in units of `nats`. A list starts at
        its entry in `leads`, and the entries outside it hold anything.
    """
    lists, width = words.shape
    chunk = THREADS * WORD

    def body(given: tuple[Ref, ...], ids_ref: Ref, biases_ref: Ref = None) -> None:
        (words_ref, planes_ref, starts_ref, stops_ref), row = given, lax.axis_index("list")

        @pl.loop(0, div(stops_ref[row] + (chunk - 1), chunk))
        def _(i: jax.Array) -> None:
            def mine(ref: Ref, *at: Any) -> jax.Array:
                """A word for each thread."""
                some = ref.at[row, *at, pl.ds(i * THREADS, THREADS)]
                return plgpu.load(some, layout=PER_THREAD, optimized=False)

            visible, first_keys = mine(words_ref), i * chunk + WORD * iota(THREADS, PER_THREAD)
            depth = 0 if planes_ref is None else planes_ref.shape[1]
            my_planes = [mine(planes_ref, plane) for plane in range(depth)]

            def one_bit(bit: jax.Array, places: jax.Array) -> jax.Array:
                is_set = (visible >> bit) & 1
                options.moves.store_where(ids_ref, row, places, first_keys + bit, is_set)
                if my_planes:
                    each = (((x >> bit) & 1) << plane for plane, x in enumerate(my_planes))
                    biases = log_weights(functools.reduce(jnp.bitwise_or, each)) * (1 / nats)
                    options.moves.store_where(biases_ref, row, places, biases, is_set)
                return places + is_set

            lax.fori_loop(0, WORD, one_bit, mine(starts_ref), unroll=not options.interpret)

    def whole_chunks(x: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(pad_to(x, x.ndim - 1, width + -width % THREADS), jnp.int32)

    words, planes = jax.tree.map(whole_chunks, (words, planes))
    counts = lax.population_count(words)
    shape = (lists, pl.cdiv(width * WORD, BLOCK) * BLOCK)
    dtypes = (jnp.int32,) if planes is None else (jnp.int32, jnp.float32)
    ids, *biases = options.kernel_of_trees(
        body,
        "anchor_expand",
        out_type=tuple(jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes),
        grid=(lists,),
        grid_names=("list",),
    )((words, planes, jnp.cumsum(counts, axis=1) - counts + leads[:, None], stops))
    return ids, biases[0] if biases else None
