"""Selection by a theta: estimate, threshold and union in one pass, one bit a key out."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels.blocks import WORD
from anchor_jax.pallas_kernels.mosaic.options import Options
from anchor_jax.pallas_kernels.mosaic.sweep import Pass, Sweep


def select_keys(
    key: jax.Array,
    origin: jax.Array,
    weights: jax.Array,
    thresholds: jax.Array,
    stops: jax.Array,
    lows: jax.Array | None = None,
    offsets: jax.Array | None = None,
    *,
    cap: float | None = None,
    options: Options,
) -> jax.Array:
    """Keeps a key unless its estimate is below the threshold in every block. See `Sweep`.

    Returns uint32 [B, K, lists, ceil(S / 32)]. Bits outside a list's candidates hold anything.
    """
    sweep = Sweep(key, origin, weights, thresholds, stops, lows, offsets, cap, options, passes=8)

    def add_bit(at: Pass, byte: jax.Array) -> jax.Array:
        # "Below", rather than "not above", so that a NaN keeps its key.
        return jnp.where(sweep.union(at.margins) < 0, byte, byte | (1 << at.number))

    (packed,) = sweep.run("anchor_select", lambda _, rounds: rounds(add_bit), jnp.int8)
    words = pl.cdiv(key.shape[1], WORD)
    packed = packed[:, :, : 4 * words].swapaxes(2, 3)
    return lax.bitcast_convert_type(packed.reshape(*packed.shape[:3], words, 4), jnp.uint32)
