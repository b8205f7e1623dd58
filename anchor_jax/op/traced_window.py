"""A sliding window that is traced, as in a scanned decoder whose layers alternate.

A layer with no window selects stripes, and one with a window has nothing to select. These are two
programs, so both are compiled and the window's value picks one. A layer with no window then runs
just what a call with `local_window_size=None` runs.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.core.mask import ENDLESS, Mask


def decided[T](call: Callable[[Mask], T], mask: Mask) -> T:
    """`call(mask)`, with a mask whose `sliding_window` says whether there is one.

    Its results start with the batch axis. Under a negative window, their floats are NaN.
    """
    window = mask.traced_window  # [B]
    if window is None or mask.sliding_window is not None:
        return call(mask)

    is_global = window == ENDLESS
    unwindowed = dataclasses.replace(mask, traced_window=None)
    # Under `vmap` both branches may run, and then a window of 0 wastes the least.
    windowed = dataclasses.replace(
        mask, sliding_window=ENDLESS, traced_window=jnp.where(is_global, 0, window)
    )
    results = lax.cond(is_global.all(), lambda: call(unwindowed), lambda: call(windowed))
    return with_nans(results, window < 0)


def with_nans[T](results: T, is_wrong: jax.Array) -> T:
    """Spoils the sequences [B] whose traced arguments are wrong, since they cannot be refused."""
    factor = jnp.where(is_wrong, jnp.nan, 1)  # A product, so that the gradients are NaN too.

    def spoil(x: jax.Array) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return x * jnp.expand_dims(factor, range(1, x.ndim)).astype(x.dtype)

    return jax.tree.map(spoil, results)
