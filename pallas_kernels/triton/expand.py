"""The expansion kernel: bitmasks to sorted lists of keys."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, Ref, div
from anchor_jax.pallas_kernels.triton.options import Options

_CHUNK = 1024  # Keys in one step.


def expand_lists(words: jax.Array, stops: jax.Array, *, options: Options) -> jax.Array:
    lists, width = words.shape
    capacity = pl.cdiv(width * WORD, BLOCK) * BLOCK

    def body(words_ref: Ref, stops_ref: Ref, out_ref: Ref) -> None:
        row = pl.program_id(0)

        def one_chunk(i: jax.Array, written: jax.Array) -> jax.Array:
            keys = i * _CHUNK + jnp.arange(_CHUNK)
            word = words_ref[row, jnp.minimum(keys >> 5, width - 1)]
            is_set = jnp.where(keys < width * WORD, (word >> (keys & 31)) & 1, 0)
            at = jnp.where(is_set == 1, written + jnp.cumsum(is_set) - 1, capacity)
            pltriton.store(out_ref.at[row, at], keys, mask=is_set == 1)
            return written + is_set.sum()

        lax.fori_loop(0, div(stops_ref[row] + (_CHUNK - 1), _CHUNK), one_chunk, jnp.int32(0))

    return options.kernel(
        body,
        "anchor_expand",
        out_shape=jax.ShapeDtypeStruct((lists, capacity), jnp.int32),
        grid=(lists,),
        warps=4,
    )(lax.bitcast_convert_type(words, jnp.int32), stops)
