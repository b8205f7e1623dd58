"""What the interpreter runs in place of `ptx.py`. The tests hold the two to the same results."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import WORD, Ref


def gather_rows(src: Ref, batch: jax.Array, head: jax.Array, ids: jax.Array, tile: Ref) -> None:
    rows = src[batch, :, head].at[ids].get(mode="fill", wrap_negative_indices=False)
    # On a GPU one bad id is an illegal access, even in a masked row. Make it as loud here.
    tile[...] = jnp.where(jnp.all((ids >= 0) & (ids < src.shape[1])), rows, jnp.nan)


def wait_gathers() -> None:
    plgpu.commit_smem()


def scatter_rows(tile: Ref, dst: Ref, batch: jax.Array, head: jax.Array, first: jax.Array) -> None:
    rows, length, values = tile.shape[0], dst.shape[1], tile[...]
    low, high = jnp.maximum(first, 0), jnp.minimum(first + rows, length)
    # A slice has a static size, so write one for each set bit of the number of rows.
    count = jnp.maximum(high - low, 0)
    for size in (1 << bit for bit in range(min(rows, length).bit_length())):

        @pl.when(count & size != 0)
        def _(size: int = size) -> None:
            at = low + (count & (size - 1))
            dst[batch, pl.ds(at, size), head] = jax.lax.dynamic_slice_in_dim(
                values, at - first, size
            )


def store_set_bits(
    dst: Ref, row: jax.Array, words: jax.Array, starts: jax.Array, keys: jax.Array
) -> None:
    bit = jnp.arange(WORD)
    is_set = (words[:, None] >> bit) & 1
    at = jnp.where(is_set, starts[:, None] + jnp.cumsum(is_set, axis=1) - 1, dst.shape[1])
    dst[row] = dst[row].at[at].set(keys[:, None] + bit, mode="drop")


def add_vectors(dst: Ref, table: jax.Array, slots: jax.Array, values: list[jax.Array]) -> None:
    vectors = jnp.stack(values, axis=-1)
    dst[table] = dst[table].at[slots].add(vectors, mode="drop", wrap_negative_indices=False)
