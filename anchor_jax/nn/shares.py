"""Rows that are split over a mesh's axis, as one device sees them inside a `shard_map`.

Each device holds a *share*: the same number of rows, in order. With no axis it holds them all.
"""

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.core.geometry import ceil_div
from anchor_jax.pallas_kernels.blocks import pad_to


def count(axis: str | None) -> int:
    return 1 if axis is None else lax.axis_size(axis)


def first_row(length: int, axis: str | None) -> jax.Array | int:
    """Where this device's share of `length` rows starts among all the rows."""
    return 0 if axis is None else lax.axis_index(axis) * length


def own(x: jax.Array, axis: str | None) -> jax.Array:
    """This device's share of [B, T, ...], which is first padded to divide."""
    if axis is None:
        return x
    length = ceil_div(x.shape[1], count(axis))
    padded = pad_to(x, 1, length * count(axis))
    return lax.dynamic_slice_in_dim(padded, first_row(length, axis), length, axis=1)


def joined(share: jax.Array, axis: str | None, length: int | None = None) -> jax.Array:
    """Every device's share of [B, T, ...], on every device. `length` cuts the padding off."""
    return share if axis is None else lax.all_gather(share, axis, axis=1, tiled=True)[:, :length]


def take(share: jax.Array, rows: jax.Array, axis: str | None) -> jax.Array:
    """Those `rows` [B, n] of the whole array, on every device. Zeros for a row past its end."""
    held = share.at[_index(share, rows, axis)].get(mode="fill", fill_value=0)
    return held if axis is None else lax.psum(held, axis)


def put(share: jax.Array, rows: jax.Array, values: jax.Array, axis: str | None) -> jax.Array:
    """With `values` [B, n, ...] at those `rows` [B, n] of the whole array that this share holds."""
    return share.at[_index(share, rows, axis)].set(values, mode="drop")


def _index(share: jax.Array, rows: jax.Array, axis: str | None) -> tuple[jax.Array, jax.Array]:
    """A row that another device holds points past the end of this share."""
    length = share.shape[1]
    own_rows = rows - first_row(length, axis)  # From the whole array's rows to the share's.
    return jnp.arange(len(rows))[:, None], jnp.where(own_rows < 0, length, own_rows)
