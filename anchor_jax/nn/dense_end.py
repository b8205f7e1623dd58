"""A prompt's last 128 rows matter most, so they may keep every key.

`ends`, int32 [B], is where the prompts end, among the mask's positions. It may lie past a call's
rows, as in an early chunk, and a prompt's last block may lie in two calls. None is no dense end.
"""

import dataclasses

import jax
import jax.numpy as jnp

from anchor_jax.backends import Implementation
from anchor_jax.core.mask import Mask
from anchor_jax.core.scoring import Scoring
from anchor_jax.nn import shares
from anchor_jax.op.dense import dense_attention
from anchor_jax.pallas_kernels.blocks import BLOCK


def applied(
    out: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    step: int,
    ends: jax.Array | None,
    implementation: Implementation = None,
    scoring: Scoring | None = None,
) -> jax.Array:
    """`out` [B, T, N, D], of sparse attention, with dense attention in each prompt's last block."""
    has_candidates = key.shape[1] > max(step, 2) * BLOCK and mask.sliding_window is None
    if ends is None or not has_candidates:
        return out

    # The rows of this call that are in the last block. Every device gets them all.
    start = mask.before(ends - BLOCK).stop
    stop = mask.before(ends).stop
    last = dataclasses.replace(mask, start=start, stop=stop, axis=None)
    length = query.shape[1] * mask.shares
    positions = last.positions(min(BLOCK, length))  # [B, 128]

    # From positions to rows of `query`. One that is not real points past the end, and is dropped.
    rows = jnp.where(last.is_real(positions), positions - mask.start[:, None], length)
    last_query = shares.take(query, rows, mask.axis)  # [B, 128, N, D]
    exact = dense_attention(last_query, key, value, last, implementation, scoring)
    return shares.put(out, rows, exact, mask.axis)


def density(mask: Mask, step: int, kept: jax.Array, ends: jax.Array | None) -> jax.Array:
    """float32 [B, N], from the stripes' counts [B, N, G]. The last block drops nothing."""
    if ends is None:
        return mask.density(step, kept)
    dropped_past_the_end = mask.density(step, kept, ends) - mask.density(step, kept)
    return mask.density(step, kept, ends - BLOCK) - dropped_past_the_end
