"""Dense causal attention, the best that the platform has, with no T x T array."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from anchor_jax import backends
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import Softmax, query_scores
from anchor_jax.core.scoring import Scoring
from anchor_jax.op.attention import attend
from anchor_jax.pallas_kernels.blocks import BLOCK, pad_to
from anchor_jax.selection.config import AnchorConfig

EVERYTHING = AnchorConfig(rule="mean", theta=math.inf)
_ROWS, _PAIRS = 512, 512 * 512  # For each head, in one step.


def dense_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    implementation: backends.Implementation = None,
    scoring: Scoring | None = None,
) -> jax.Array:
    """Rows that are not real hold anything.

    If the rows start at 0 and are as many as the keys, padding must be finite. Else none is read.
    """
    everything = functools.partial(
        attend,
        query,
        key,
        value,
        mask,
        EVERYTHING,
        scoring=scoring,
        implementation=implementation,
        lookahead=True,  # No key is dropped.
    )
    if mask.axis or not mask.is_plain or not (scoring is None or scoring.is_plain):
        return everything().out
    portable = functools.partial(_tiled, start=jnp.asarray(mask.start), stop=mask.stop)
    is_square = mask.starts_at_zero and query.shape[1] == key.shape[1]
    if is_square and has_cudnn(query.dtype, query.shape[-1]):
        return lax.platform_dependent(query, key, value, cuda=cudnn_attention, default=portable)
    if query.shape[1] >= BLOCK and _has_kernels(query, implementation):
        # cuDNN's causal mask cannot take an offset, and our kernels can keep every key.
        return everything().out
    return portable(query, key, value)


def has_cudnn(dtype: DTypeLike, head_dim: int) -> bool:
    """JAX's cuDNN attention asks the host's GPU while it is traced, so this does too."""
    major = backends.Target.here().major or 0
    fits = dtype != jnp.float32 and head_dim % 8 == 0 and head_dim <= (256 if major >= 9 else 128)
    return fits and major >= 8


def cudnn_attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")


def _has_kernels(query: jax.Array, implementation: backends.Implementation) -> bool:
    if isinstance(implementation, backends.Backend):
        return implementation.has_kernels
    name = implementation or backends.choose(
        None, query.dtype, query.shape[3], backends.Target.here()
    )
    return backends.named(name).has_kernels


def _tiled(
    query: jax.Array, key: jax.Array, value: jax.Array, *, start: jax.Array, stop: jax.Array
) -> jax.Array:
    """Plain XLA, with a gradient."""
    batch_size, length, heads, head_dim = query.shape
    kv_heads = key.shape[2]
    # One KV head of one sequence at a time, unless all of them together are small.
    together = length * key.shape[1] <= _PAIRS
    problems = (
        query.reshape(batch_size, length, kv_heads, -1, head_dim).transpose(0, 2, 3, 1, 4),
        key.swapaxes(1, 2),
        value.swapaxes(1, 2),
        *(jnp.broadcast_to(x[:, None], (batch_size, kv_heads)) for x in (start, stop)),
    )
    problems = tuple(lax.collapse(x, 0, 2) for x in problems)
    out = jax.vmap(_one_head)(*problems) if together else lax.map(lambda x: _one_head(*x), problems)
    return out.reshape(batch_size, heads, length, head_dim).swapaxes(1, 2)


def _one_head(
    query: jax.Array, key: jax.Array, value: jax.Array, start: jax.Array, stop: jax.Array
) -> jax.Array:
    """Queries [heads, T, D] over keys [S, D], by tiles, less those above the diagonal."""
    shared, length, head_dim = query.shape
    height = length if length * len(key) <= _PAIRS else min(_ROWS, length)
    width, strips = min(_PAIRS // height, len(key)), ceil_div(length, height)
    query = pad_to(query, 1, strips * height)

    def one_strip(first: jax.Array) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(query, first, height, 1).astype(jnp.float32)
        rows, position = rows.reshape(-1, head_dim) / math.sqrt(head_dim), start + first

        def add(state: Softmax, low: jax.Array, masked: bool) -> Softmax:
            at = jnp.minimum(low, len(key) - width)  # The last tile overlaps the one before.
            keys, values = (lax.dynamic_slice_in_dim(x, at, width) for x in (key, value))
            scores = query_scores(rows, keys, 1 / math.sqrt(head_dim))
            if masked:
                ids = at + jnp.arange(width)
                last = jnp.minimum(position + jnp.tile(jnp.arange(height), shared), stop - 1)
                scores = jnp.where((ids >= low) & (ids <= last[:, None]), scores, -jnp.inf)
                values = jnp.where(ids[:, None] < stop, values, 0)
            return state.add(scores, values)

        def visit(state: Softmax, low: jax.Array) -> tuple[Softmax, None]:
            is_needed = (low < position + height) & (low < stop) & (position < stop)
            kind = is_needed * (1 + (low + width > position))
            cases = [functools.partial(add, masked=masked) for masked in (False, True)]
            return lax.switch(kind, [lambda state, _: state, *cases], state, low), None

        if width == len(key):
            state = add(Softmax.empty(rows), jnp.int32(0), masked=True)
        else:
            state, _ = lax.scan(visit, Softmax.empty(rows), jnp.arange(0, len(key), width))
        # A strip of padding has seen no key. Keep its 0 / 0 out of the gradient.
        out = state._replace(total=jnp.where(position < stop, state.total, 1)).out
        return out.reshape(shared, height, head_dim).astype(query.dtype)

    out = lax.map(one_strip, jnp.arange(strips) * height)
    return lax.collapse(out.swapaxes(0, 1), 1, 3)[:, :length]
