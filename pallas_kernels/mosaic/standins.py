"""What the interpreter runs in place of `ptx.py`. The tests hold both to the reference.

Each function has the name and the effect of one there, which documents it.
"""

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels import sampling


def gather_rows(src: Ref, batch: jax.Array, head: jax.Array, ids: jax.Array, tile: Ref) -> None:
    rows = src[batch, :, head].at[ids].get(mode="fill", wrap_negative_indices=False)
    # On a GPU one bad id is an illegal access, even in a masked row. Make it as loud here.
    tile[...] = jnp.where(jnp.all((ids >= 0) & (ids < src.shape[1])), rows, jnp.nan)


def commit_gathers() -> None:
    """Here a gather lands at once."""


def wait_gathers(*, but: int | None = None, fence: bool = False) -> None:
    if fence:
        plgpu.commit_smem()


def sync_warpgroup() -> None:
    """Here a warpgroup is one thread."""


def sync_block() -> None:
    """Here the kernels that call this have one warpgroup."""


def scatter_rows(
    tile: Ref | jax.Array, dst: Ref, batch: jax.Array, head: jax.Array, first: jax.Array
) -> None:
    rows, length = tile.shape[0], dst.shape[1]
    values = tile[...]
    low = jnp.maximum(first, 0)  # `[low, high)` are the rows of `dst` to write.
    high = jnp.minimum(first + rows, length)
    # A slice has a static size, so write one for each set bit of the number of rows.
    count = jnp.maximum(high - low, 0)
    for size in (1 << bit for bit in range(min(rows, length).bit_length())):

        @pl.when(count & size != 0)
        def _(size: int = size) -> None:
            at = low + (count & (size - 1))
            dst[batch, pl.ds(at, size), head] = lax.dynamic_slice_in_dim(values, at - first, size)


def store_rows(
    rows: jax.Array, dst: Ref, batch: jax.Array, head: jax.Array, first: jax.Array
) -> None:
    scatter_rows(rows, dst, batch, head, first)


def copy_run(src: Ref, row: jax.Array, first: jax.Array, dst: Ref) -> None:
    dst[...] = src[row, pl.ds(first, dst.shape[0])]


def store_where(
    dst: Ref, row: jax.Array, places: jax.Array, values: jax.Array, wanted: jax.Array
) -> None:
    dst[row] = dst[row].at[jnp.where(wanted != 0, places, dst.shape[1])].set(values, mode="drop")


def store_octets(
    dst: Ref, outer: jax.Array, lists: jax.Array, first: jax.Array, octets: jax.Array
) -> None:
    words = sampling.planes_of(octets.T, dst.shape[2])  # [columns, planes, rows / 4]

    @pl.loop(0, len(lists))
    def _(column: jax.Array) -> None:
        @pl.when(lists[column] >= 0)
        def _() -> None:
            dst[outer, lists[column], :, pl.ds(first // 4, words.shape[2])] = words[column]


def add_rows(dst: Ref, batch: jax.Array, head: jax.Array, ids: jax.Array, rows: jax.Array) -> None:
    dst[batch, :, head] = dst[batch, :, head].at[ids].add(rows)


def afresh(x: jax.Array) -> jax.Array:
    return x
