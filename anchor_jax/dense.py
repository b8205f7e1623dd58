"""Dense causal attention, the best that the platform has, with no T x T array."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax import backends
from anchor_jax.attention import anchor_attention
from anchor_jax.config import AnchorConfig
from anchor_jax.geometry import ceil_div
from anchor_jax.online_softmax import Softmax, scores_of
from anchor_jax.pallas_kernels.blocks import BLOCK, pad_to

_ROWS, _PAIRS = 256, 256 * 512  # For each head, in one step.


def dense_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, offset: jax.Array | None, stop: jax.Array
) -> jax.Array:
    """Rows are at `offset` [B] on, or from 0 if it is None. Those from `stop` [B] on hold anything.

    With an offset, nothing from `stop` on is read. Without one, padding must be finite.
    """
    start = jnp.zeros_like(stop) if offset is None else offset
    portable = functools.partial(_tiled, start=start, stop=stop)
    if offset is None and has_cudnn(query):
        return lax.platform_dependent(query, key, value, cuda=cudnn_attention, default=portable)
    if query.shape[1] >= BLOCK and _best_backend(query) != "xla":
        # cuDNN's causal mask cannot take an offset, and our kernels can keep every key.
        everything = AnchorConfig(rule="mean", theta=math.inf)
        return anchor_attention(
            query, key, value, config=everything, q_offset=start, key_value_seq_lengths=stop
        )
    return portable(query, key, value)


def has_cudnn(query: jax.Array | jax.ShapeDtypeStruct) -> bool:
    """JAX's cuDNN attention asks the host's GPU while it is traced, so this does too."""
    head_dim = query.shape[-1]
    fits = query.dtype != jnp.float32 and head_dim % 8 == 0 and head_dim <= 128
    return fits and (backends.Target.here().major or 0) >= 8


def cudnn_attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")


def _best_backend(query: jax.Array) -> str:
    return backends.choose(None, query.dtype, query.shape[-1], backends.Target.here())


def _tiled(
    query: jax.Array, key: jax.Array, value: jax.Array, *, start: jax.Array, stop: jax.Array
) -> jax.Array:
    """An online softmax over tiles, less those above the diagonal. It has a gradient."""
    batch_size, length, heads, head_dim = query.shape
    keys, kv_heads = key.shape[1:3]
    shared, height = heads // kv_heads, min(_ROWS, length)
    width, strips = min(_PAIRS // height, keys), ceil_div(length, height)
    query = pad_to(query, 1, strips * height)

    def one_strip(first: jax.Array) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(query, first, height, 1).astype(jnp.float32)
        rows = rows.swapaxes(1, 2).reshape(batch_size, kv_heads, -1, head_dim) / math.sqrt(head_dim)
        positions = start[:, None] + first + jnp.tile(jnp.arange(height), shared)
        needed = jnp.where(start + first < stop, jnp.minimum(start + first + height, stop), 1).max()

        def add(state: Softmax, low: jax.Array) -> Softmax:
            at = jnp.minimum(low, keys - width)  # The last tile overlaps the one before.
            ids = at + jnp.arange(width)
            is_real = (ids < stop[:, None])[:, None, :, None]
            tile, values = (
                jnp.where(is_real, lax.dynamic_slice_in_dim(x, at, width, 1).swapaxes(1, 2), 0)
                for x in (key, value)
            )
            is_visible = (ids >= low) & (ids <= positions[:, None, :, None])
            return state.add(jnp.where(is_visible, scores_of(rows, tile), -jnp.inf), values)

        def add_if_needed(state: Softmax, low: jax.Array) -> tuple[Softmax, None]:
            return lax.cond(low < needed, add, lambda state, _: state, state, low), None

        if width == keys:
            state = add(Softmax.empty(rows), jnp.int32(0))
        else:
            state, _ = lax.scan(add_if_needed, Softmax.empty(rows), jnp.arange(0, keys, width))
        return state.out.reshape(batch_size, heads, height, -1).swapaxes(1, 2).astype(query.dtype)

    out = lax.map(one_strip, jnp.arange(strips) * height)
    return lax.collapse(out.swapaxes(0, 1), 1, 3)[:, :length]
