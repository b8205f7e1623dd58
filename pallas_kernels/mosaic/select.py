"""The selection kernel: estimate, threshold and union in one pass, one bit a key out."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels.blocks import WORD, Ref
from anchor_jax.pallas_kernels.mosaic.compat import store_uncoalesced
from anchor_jax.pallas_kernels.mosaic.layouts import WGMMA_ROWS, filled
from anchor_jax.pallas_kernels.mosaic.options import Options
from anchor_jax.pallas_kernels.mosaic.sweep import ROUND, Margins, Round, Sweep

_MOST_POOLED = 256  # 128 KiB of shared memory.


def select_keys(
    key: jax.Array,
    origin: jax.Array,
    weights: jax.Array,
    thresholds: jax.Array,
    stops: jax.Array,
    *,
    options: Options,
) -> jax.Array:
    """Keeps a key unless its estimate is below the threshold in every block. See `Sweep`.

    Returns uint32 [B, K, lists, ceil(S / 32)]. Bits from a list's stop on hold anything.
    """
    sweep = Sweep(key, origin, weights, thresholds, stops, _MOST_POOLED, options)
    batch_size, kv_heads, step, lists = thresholds.shape

    def one_bit(bit: jax.Array, margins: Margins, byte: jax.Array) -> jax.Array:
        def union(block: jax.Array, largest: jax.Array) -> jax.Array:
            return jnp.maximum(largest, margins(block))  # A NaN survives, and keeps its key.

        largest = lax.fori_loop(0, step, union, filled(sweep.columns, -jnp.inf, jnp.float32))
        return jnp.where(largest < 0, byte, byte | (1 << bit))

    def visit(at: Round, out_ref: Ref) -> None:
        byte = at.passes(one_bit, filled(sweep.columns, 0, jnp.int32))
        rows = pl.ds(at.index * WGMMA_ROWS, WGMMA_ROWS)
        mine = pl.ds(at.tile * sweep.columns, sweep.columns)
        store_uncoalesced(out_ref.at[at.batch, at.head, rows, mine], byte.astype(jnp.int8))

    shape = (batch_size, kv_heads, pl.cdiv(key.shape[1], ROUND) * WGMMA_ROWS, sweep.padded_lists)
    packed = sweep.run("anchor_select", visit, out_type=jax.ShapeDtypeStruct(shape, jnp.int8))
    words = pl.cdiv(key.shape[1], WORD)
    packed = packed[:, :, : 4 * words, :lists].swapaxes(2, 3)
    return lax.bitcast_convert_type(packed.reshape(*packed.shape[:3], words, 4), jnp.uint32)
