"""The op as the `attention_fn` of Flax's own attention modules."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from anchor_jax import backends
from anchor_jax.backends import Implementation
from anchor_jax.core.online_softmax import precision_for
from anchor_jax.core.scoring import Scoring
from anchor_jax.nn import flax_mask
from anchor_jax.op import checks
from anchor_jax.op.attention import anchor_attention
from anchor_jax.selection.config import AnchorConfig, with_defaults

type _Function = Callable[..., jax.Array]


def make_attention_fn(
    config: AnchorConfig | None = AnchorConfig(),
    implementation: Implementation = None,
    *,
    is_causal: bool = False,
    lookahead: bool | None = None,
    scale: float | None = None,
    local_window_size: checks.WindowSize = None,
    logits_soft_cap: float | None = None,
) -> Callable[..., jax.Array]:
    """An `attention_fn` for the stock NNX and Linen attention modules, where they are causal.

        attention_fn = make_attention_fn(is_causal=True)
        nnx.MultiHeadAttention(8, 512, attention_fn=attention_fn, decode=False, rngs=rngs)

    Something must say that a call is causal: its mask, its `is_causal`, or `is_causal` here. A mask
    may add padding and segments. A row whose own key is masked is padding, and comes out as zeros.
    Any other mask raises; under `jit`, where only its values tell, that sequence comes out as NaN.
    One row over many keys, which is decoding, is dense and sees what its mask says. It stands at
    the last key that it sees. A bias, active dropout, or a request for the weights raises.

    Args:
        config: How stripes are selected. None is dense attention.
        implementation, lookahead, scale, logits_soft_cap: As in `anchor_attention`.
        is_causal: Every call is causal, whatever its mask.
        local_window_size: As in `anchor_attention`. A mask may hold the same band, or leave it out.

    Returns:
        A function of query [*batch, T, N, D], key [*batch, S, K, D] and value [*batch, S, K, Dv],
        with Flax's other arguments. It returns [*batch, T, N, Dv].
    """
    if config is not None:
        with_defaults(config)
    scale = checks.checked_scale(scale)
    logits_soft_cap = checks.checked_positive("logits_soft_cap", logits_soft_cap)
    checks.window_sides(local_window_size)
    backends.check_name(implementation)
    if not isinstance(is_causal, bool):
        raise TypeError(f"is_causal must be True or False, got {is_causal!r}")
    is_always_causal = is_causal
    op = functools.partial(
        anchor_attention,
        config=config,
        implementation=implementation,
        lookahead=lookahead,
        scale=scale,
        local_window_size=local_window_size,
        logits_soft_cap=logits_soft_cap,
    )

    # Linen passes only the arguments named here, so naming one is what lets it be refused.
    def attention_fn(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: jax.Array | None = None,
        mask: ArrayLike | None = None,
        *,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        module: object = None,
        qk_attn_weights_einsum: object = None,
        attn_weights_value_einsum: object = None,
        dropout_rng: object = None,
        broadcast_dropout: bool = True,
        precision: object = None,
        is_causal: bool = False,
        input_positions: ArrayLike | None = None,
        rope: _Function | None = None,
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
        if input_positions is not None and rope is None:
            raise ValueError(
                "input_positions are for a rotation, and this attention_fn has none; use "
                "functools.partial(make_attention_fn(...), rope=nnx.RoPE()), or pass no positions"
            )
        _check_shapes(query, key, value, has_mask=mask is not None)

        if rope is not None:
            query, key = _rotated(rope, query, key, input_positions)
        if mask is not None:
            mask = flax_mask.with_all_axes(mask, query.shape, key.shape[-3])
        # Flax allows any number of batch axes.
        batch = query.shape[:-3]
        dtype = dtype or jnp.result_type(query, key, value)
        arrays = [flax_mask.per_sequence(x.astype(dtype), batch) for x in (query, key, value)]
        window = None
        if local_window_size is not None:
            window = checks.window_as_array(local_window_size, key.shape[-3])
        if mask is not None and query.shape[-3] != key.shape[-3]:
            scoring = checks.checked_scoring(query, scale, logits_soft_cap)
            out = _decoded(arrays, flax_mask.per_sequence(mask, batch), window, scoring)
        else:
            out = _attended(op, arrays, mask, window, batch, is_always_causal or bool(is_causal))
        return out.reshape(*query.shape[:-1], value.shape[-1])

    return attention_fn


def _check_shapes(query: jax.Array, key: jax.Array, value: jax.Array, has_mask: bool) -> None:
    shapes = [x.shape for x in (query, key, value)]
    if any(len(shape) < 3 or shape[:-3] != query.shape[:-3] for shape in shapes):
        raise ValueError(
            "query, key and value must be [*batch, length, heads, head size], with the same batch "
            f"axes, got {shapes}"
        )
    length, keys = query.shape[-3], key.shape[-3]
    is_decoding = length == 1 and has_mask
    if length != keys and not is_decoding:
        raise ValueError(
            f"this attention_fn is for self-attention and decode=True, got {length} queries "
            f"and {keys} keys; use anchor_attention with q_offset"
        )


def _rotated(
    rope: _Function, query: jax.Array, key: jax.Array, positions: ArrayLike | None
) -> list[jax.Array]:
    """`rope` gets one head's [T, D] and its [T] positions: `nnx.RoPE` takes no batch of those."""
    if query.shape[-3] != key.shape[-3]:
        raise ValueError(
            "with decode=True the module's cache holds keys that are not rotated, so rope cannot "
            "be used; AnchorAttention(rope_theta=...) decodes with a rotation"
        )
    if positions is not None:
        positions = _position_of_each_row(positions, query)
    rotate = jax.vmap(rope, in_axes=(1, None), out_axes=1)  # Over the heads.
    for _ in query.shape[:-3]:
        rotate = jax.vmap(rotate)
    return [rotate(x, positions) for x in (query, key)]


def _position_of_each_row(positions: ArrayLike, query: jax.Array) -> jax.Array:
    """[*batch, T], split over the devices as `query` is, which `vmap` asks."""
    wanted, given = query.shape[:-2], jnp.shape(positions)
    fits = all(x in (1, y) for x, y in zip(given[::-1], wanted[::-1], strict=False))
    if not fits or len(given) > len(wanted) or given[-1:] != wanted[-1:]:
        raise ValueError(f"input_positions must have shape {wanted} or {wanted[-1:]}, got {given}")
    each, sharding = jnp.broadcast_to(positions, wanted), jax.typeof(query).sharding
    if not sharding.mesh.explicit_axes:
        return each
    return jax.reshard(each, sharding.update(spec=jax.P(*sharding.spec[:-2])))


@jax.jit
def _decoded(
    arrays: list[jax.Array], mask: jax.Array, window: jax.Array | None, scoring: Scoring
) -> jax.Array:
    """Dense attention of one row, [B, 1, N, D], under a mask [B, N or 1, 1, S or 1]."""
    query, key, value = arrays
    batch_size, _, heads, head_dim = query.shape
    keys, kv_heads = key.shape[1:3]
    checks.check_heads(query, key, value)

    is_seen = jnp.broadcast_to(mask[:, :, 0] != 0, (batch_size, heads, keys))
    if window is not None:
        ids = jnp.arange(keys)[None, None]
        position = jnp.where(is_seen, ids, 0).max((1, 2), keepdims=True)  # [B, 1, 1]
        is_seen &= ids >= position - window
    is_seen = is_seen.reshape(batch_size, kv_heads, -1, keys)  # [B, K, N / K, S]

    einsum = functools.partial(
        jnp.einsum,
        precision=precision_for(query.dtype),
        preferred_element_type=jnp.promote_types(query.dtype, jnp.float32),
    )
    rows = query.reshape(batch_size, kv_heads, -1, head_dim)  # [B, K, N / K, D]
    scores = scoring.capped(einsum("bkhd,bskd->bkhs", rows, key) * scoring.scale)
    weights = jax.nn.softmax(jnp.where(is_seen, scores, jnp.finfo(scores.dtype).min))
    out = einsum("bkhs,bskd->bkhd", weights.astype(value.dtype), value)
    if window is not None:
        out *= jnp.where(window < 0, jnp.nan, 1)
    return out.reshape(batch_size, 1, heads, -1).astype(query.dtype)


def _attended(
    op: _Function,
    arrays: list[jax.Array],
    mask: jax.Array | None,
    window: jax.Array | None,
    batch: tuple[int, ...],
    is_causal: bool,
) -> jax.Array:
    """Self-attention over query, key and value [B, T, heads, D]."""
    length = arrays[0].shape[1]
    if not is_causal and (mask is None or mask.shape[-2:] != (length, length)):
        given = "no mask" if mask is None else f"a mask of shape {mask.shape}"
        raise ValueError(
            f"anchor attention is causal, and with {given} this layer would see later keys. If it "
            "is meant to be causal, use make_attention_fn(is_causal=True), or give the call "
            "is_causal=True or a causal mask. If not, keep Flax's own attention in this layer."
        )
    if mask is None:
        return op(*arrays)

    segments, is_real, is_expressed = flax_mask.read(mask, batch, length, is_causal, window)
    known = checks.known_value(is_expressed)
    if known is not None and not known.all():
        raise ValueError(
            f"anchor attention cannot express the mask of sequence {known.argmin()}. It takes "
            "True or 1 where a key is seen, and 0 elsewhere: make_causal_mask, or is_causal=True, "
            "combined with padding at either end and with segments that are runs of equal ids, "
            "alike in all heads. For a band, use make_attention_fn(local_window_size=...)."
        )
    is_one_segment = known is not None and not segments.any()
    out = op(*arrays, segment_ids=None if is_one_segment else segments)
    # A product, so that the gradients are NaN too.
    spoilt = jnp.where(is_expressed, 1, jnp.nan).astype(out.dtype)[:, None, None, None]
    return jnp.where(is_real[..., None, None], out, 0) * spoilt
