"""The op inside Flax modules."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from anchor_jax import backends, rotary
from anchor_jax.attention import anchor_attention
from anchor_jax.backends import Implementation
from anchor_jax.config import AnchorConfig, with_defaults


class AnchorAttention(nnx.Module):
    """Causal sparse self-attention, with its projections.

        layer = AnchorAttention(num_heads=8, in_features=512, num_kv_heads=2, rngs=nnx.Rngs(0))
        y = layer(x)  # [B, T, 512]

    Its parameters have the names and shapes of `nnx.MultiHeadAttention`'s, so weights trained with
    that module load with `nnx.update`. The arguments that the two share mean the same.

    Args:
        config: How stripes are selected.
        implementation: As in `anchor_attention`.
        rope_theta: The base of the rotary position embedding, which pairs dimension i with
            i + D / 2 as Llama does. None applies none.
        precision: Of the projections. By default float32 stays float32 on a GPU.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        *,
        config: AnchorConfig = AnchorConfig(),
        implementation: Implementation = None,
        rope_theta: float | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.Precision | str | None = jax.lax.Precision.HIGHEST,
        kernel_init: nnx.Initializer = nnx.initializers.lecun_normal(),
        out_kernel_init: nnx.Initializer | None = None,
        bias_init: nnx.Initializer = nnx.initializers.zeros_init(),
        out_bias_init: nnx.Initializer | None = None,
        use_bias: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        qkv_features = in_features if qkv_features is None else qkv_features
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if num_heads < 1 or qkv_features % num_heads:
            raise ValueError(f"num_heads must divide qkv_features={qkv_features}, got {num_heads}")
        if num_kv_heads < 1 or num_heads % num_kv_heads:
            raise ValueError(f"num_kv_heads must divide num_heads={num_heads}, got {num_kv_heads}")
        self.head_dim = qkv_features // num_heads
        if rope_theta is not None and (self.head_dim % 2 or not rope_theta > 0):
            raise ValueError(
                "rotary embeddings need a positive rope_theta and an even head size, got "
                f"rope_theta={rope_theta} and head size {self.head_dim}"
            )
        with_defaults(config)
        backends.check_name(implementation)
        self.in_features, self.rope_theta = in_features, rope_theta
        self.config, self.implementation = nnx.static(config), implementation

        linear = functools.partial(
            nnx.LinearGeneral,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            kernel_init=kernel_init,
            bias_init=bias_init,
            use_bias=use_bias,
            rngs=rngs,
        )
        self.query = linear(in_features, (num_heads, self.head_dim))
        self.key = linear(in_features, (num_kv_heads, self.head_dim))
        self.value = linear(in_features, (num_kv_heads, self.head_dim))
        self.out = linear(
            (num_heads, self.head_dim),
            in_features if out_features is None else out_features,
            axis=(-2, -1),
            kernel_init=out_kernel_init or kernel_init,
            bias_init=out_bias_init or bias_init,
        )

    def __call__(self, inputs_q: jax.Array, *, seq_lengths: ArrayLike | None = None) -> jax.Array:
        """Attends over [..., T, in_features]. `seq_lengths` [...] marks right padding."""
        if inputs_q.ndim < 2 or inputs_q.shape[-1] != self.in_features:
            raise ValueError(
                f"inputs_q must be [..., length, {self.in_features}], got {inputs_q.shape}"
            )
        query, key, value = self.query(inputs_q), self.key(inputs_q), self.value(inputs_q)
        if self.rope_theta is not None:
            radians = rotary.frequencies(self.head_dim, self.rope_theta)
            angles = rotary.angles(jnp.arange(inputs_q.shape[-2]), radians)
            query, key = (rotary.rotate(x, jnp.cos(angles), jnp.sin(angles)) for x in (query, key))
        lengths = None if seq_lengths is None else jnp.ravel(jnp.asarray(seq_lengths))
        return self.out(_attend(query, key, value, self.config, self.implementation, lengths))


def make_attention_fn(
    config: AnchorConfig = AnchorConfig(), implementation: Implementation = None
) -> Callable[..., jax.Array]:
    """An always causal `attention_fn` for the stock NNX and Linen attention modules.

        nnx.MultiHeadAttention(8, 512, attention_fn=make_attention_fn(), decode=False, rngs=rngs)

    It is causal whatever `is_causal` says, so pass no mask. A mask, a bias, active dropout, or a
    request for the attention weights raises.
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
        is_causal: bool = True,
    ) -> jax.Array:
        del dropout_rng, broadcast_dropout, precision, is_causal
        if mask is not None:
            raise ValueError(
                "anchor attention is always causal and takes no mask: pass mask=None and "
                "decode=False. For padding, use anchor_attention's query_seq_lengths."
            )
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
        if query.shape[-3] != key.shape[-3]:
            raise ValueError(
                f"this attention_fn is for self-attention, got {query.shape[-3]} queries and "
                f"{key.shape[-3]} keys; use anchor_attention with q_offset"
            )
        dtype = dtype or jnp.result_type(query, key, value)
        query, key, value = (x.astype(dtype) for x in (query, key, value))
        return _attend(query, key, value, config, implementation, None)

    return attention_fn


def _attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    config: AnchorConfig,
    implementation: Implementation,
    lengths: jax.Array | None,
) -> jax.Array:
    """`anchor_attention` with any number of batch axes, as Flax allows."""
    flat = [x if x.ndim == 4 else x.reshape(-1, *x.shape[-3:]) for x in (query, key, value)]
    out = anchor_attention(
        flat[0],
        flat[1],
        flat[2],
        config=config,
        query_seq_lengths=lengths,
        implementation=implementation,
    )
    return out.reshape(query.shape)
