"""The op as the `attention_fn` of Flax's own attention modules."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from anchor_jax import backends
from anchor_jax.backends import Implementation
from anchor_jax.core.mask import run_starts
from anchor_jax.core.online_softmax import precision_for
from anchor_jax.op import checks
from anchor_jax.op.attention import anchor_attention
from anchor_jax.op.sharding import whole_along_tokens
from anchor_jax.selection.config import AnchorConfig, with_defaults


def make_attention_fn(
    config: AnchorConfig = AnchorConfig(), implementation: Implementation = None
) -> Callable[..., jax.Array]:
    """A causal `attention_fn` for the stock NNX and Linen attention modules.

        nnx.MultiHeadAttention(8, 512, attention_fn=make_attention_fn(), decode=False, rngs=rngs)

    It takes a causal mask, with or without padding and segments, and is causal given none. A row
    whose own key is masked is padding, and comes out as zeros. Any other mask raises; under `jit`,
    where it cannot, that sequence comes out as NaN. One row over many keys, which is decoding, is
    dense and takes any mask. A bias, active dropout, or a request for the attention weights raises.
    """
    with_defaults(config)
    backends.check_name(implementation)

    # Linen passes only the arguments named here, so naming one is what lets it be refused.
    def attention_fn(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: jax.Array | None = None,
        mask: jax.Array | None = None,
        *,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        module: Any = None,
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
        dropout_rng: Any = None,
        broadcast_dropout: bool = True,
        precision: Any = None,
        is_causal: bool = False,
        input_positions: jax.Array | None = None,
        rope: Callable[..., jax.Array] | None = None,
    ) -> jax.Array:
        del dropout_rng, broadcast_dropout, precision
        if bias is not None:
            raise ValueError("anchor attention takes no bias; use dense attention in this layer")
        if dropout_rate > 0 and not deterministic:
            raise ValueError(
                f"anchor attention has no dropout, got dropout_rate={dropout_rate}; "
                "pass deterministic=True"
            )
        if module is not None:
            raise ValueError(
                "anchor attention never builds the attention weights: pass sow_weights=False, "
                "and look at select_stripes instead"
            )
        if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
            raise ValueError("anchor attention does its own matmuls; pass no custom einsum")
        length, keys = query.shape[-3], key.shape[-3]
        is_decoding = length == 1 < keys and mask is not None
        if length != keys and not is_decoding:
            raise ValueError(
                f"this attention_fn is for self-attention and decode=True, got {length} queries "
                f"and {keys} keys; use anchor_attention with q_offset"
            )
        if rope is not None:
            query, key = _rotated(rope, query, key, input_positions)
        dtype = dtype or jnp.result_type(query, key, value)
        # Flax allows any number of batch axes.
        flat: Any = [x.astype(dtype).reshape(-1, *x.shape[-3:]) for x in (query, key, value)]
        options: Any = {"config": config, "implementation": implementation}
        if mask is None:
            return anchor_attention(*flat, **options).reshape(query.shape)
        mask = _flat_mask(mask, query.shape, keys)
        if is_decoding:
            with jax.default_matmul_precision(precision_for(dtype).name.lower()):
                out = jax.nn.dot_product_attention(flat[0], flat[1], flat[2], mask=mask)
            return out.reshape(query.shape)
        return _masked(flat, mask, is_causal, options).reshape(query.shape)

    return attention_fn


def _rotated(
    rope: Callable[..., jax.Array], query: jax.Array, key: jax.Array, positions: jax.Array | None
) -> list[jax.Array]:
    """`rope` takes [..., T, D], as `nnx.RoPE` does."""
    if query.shape[-3] != key.shape[-3]:
        raise ValueError(
            "with decode=True the module's cache holds keys that are not rotated, so rope cannot "
            "be used; AnchorAttention(rope_theta=...) decodes with a rotation"
        )
    if positions is not None and positions.ndim == query.ndim - 1:  # Flax's has a head axis.
        return [jax.vmap(rope, (-2, -1), -2)(x, positions) for x in (query, key)]
    return [jax.vmap(rope, (-2, None), -2)(x, positions) for x in (query, key)]


def _flat_mask(mask: Any, shape: tuple[int, ...], keys: int) -> jax.Array:
    """bool [B, N or 1, T, S]."""
    *batch, length, heads, _ = shape
    wanted = (*batch, heads, length, keys)
    given = (1,) * (len(wanted) - jnp.ndim(mask)) + jnp.shape(mask)
    if len(given) > len(wanted) or any(x not in (1, y) for x, y in zip(given, wanted, strict=True)):
        raise ValueError(f"mask must broadcast to {wanted}, got {jnp.shape(mask)}")
    full = jnp.broadcast_to(jnp.asarray(mask) != 0, (*batch, given[-3], length, keys))
    return full.reshape(math.prod(batch), *full.shape[-3:])


def _masked(arrays: Any, mask: jax.Array, is_causal: bool, options: Any) -> jax.Array:
    segments, is_real, is_expressed = _read(mask, bool(is_causal))
    known = checks.known_value(is_expressed)
    if known is not None and not known.all():
        raise ValueError(
            f"anchor attention cannot express the mask of sequence {known.argmin()}. It takes "
            "True or 1 where a key is seen: make_causal_mask, or is_causal=True, combined with "
            "padding at either end and with segments that are runs of equal ids, alike in all "
            "heads. For a band, use AnchorAttention(local_window_size=...)."
        )
    if known is not None and not segments.any():
        segments = None
    out = anchor_attention(*arrays, segment_ids=segments, **options)
    # A product, so that the gradients are NaN too.
    spoilt = jnp.where(is_expressed, 1, jnp.nan).astype(out.dtype)[:, None, None, None]
    return jnp.where(is_real[..., None, None], out, 0) * spoilt


@jax.jit(static_argnums=1)
def _read(mask: jax.Array, is_causal: bool) -> Any:
    """Segment ids, the real rows, and whether those say all that each sequence's mask says.

    A position that cannot see itself is padding: no row may see it, and it is a segment alone.
    """
    ids = jnp.arange(mask.shape[-1])
    is_past = ids[None] <= ids[:, None]
    mask = mask & is_past[None, None] if is_causal else mask
    is_real, continues = (
        whole_along_tokens((mask[:, 0] & (ids[None] == ids[:, None] - back)[None]).any(-1))
        for back in (0, 1)
    )
    segments = run_starts((is_real & continues)[:, 1:])
    wanted = (is_past[None] & (ids[None, None] >= segments[..., None]))[:, None]
    is_right = (~is_real[:, None, :, None] | (mask == wanted)) & (~mask | is_real[:, None, None])
    return segments, is_real, is_right.all((1, 2, 3))
