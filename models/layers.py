"""The parts of a decoder layer. Their weights are named and shaped as in the checkpoint."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from anchor_jax import rotary
from anchor_jax.models import parallel
from anchor_jax.models.checkpoint import Weights
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.quantized import Quantized
from anchor_jax.online_softmax import precision_for

_ROWS = 4096


def project(x: jax.Array, weight: jax.Array, dtype: Any = None) -> jax.Array:
    return jnp.einsum(
        "...i,oi->...o", x, weight, precision=precision_for(x.dtype), preferred_element_type=dtype
    )


def _by_rows(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Bounds float32 sums, which for a long prompt would be the largest arrays of the pass."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) <= _ROWS:
        return function(x)
    return jax.lax.map(function, rows, batch_size=_ROWS).reshape(*x.shape[:-1], -1)


class Linear(nnx.Module):
    """Its weight is an array or `Quantized`, and may have a float32 low-rank adapter."""

    def __init__(self, weights: Weights, name: str) -> None:
        def optional(kind: str) -> Any:
            value = weights.get(f"{name}.{kind}")
            return nnx.data(None if value is None else nnx.Param(value))

        weight = weights[f"{name}.weight"]
        self.weight = nnx.data(weight if isinstance(weight, Quantized) else nnx.Param(weight))
        self.bias, self.lora_a, self.lora_b = map(optional, ("bias", "lora_a", "lora_b"))

    @property
    def has_small_terms(self) -> bool:
        """They join the sum before it is rounded to 16 bits, or they would be lost."""
        is_offset = isinstance(self.weight, Quantized) and self.weight._offset is not None
        return is_offset or self.lora_a is not None

    def __call__(self, x: jax.Array, sum_over: str | None = None) -> jax.Array:
        terms = self.weight._terms() if isinstance(self.weight, Quantized) else [self.weight[...]]
        terms = [term.astype(x.dtype) for term in terms]

        def summed(x: jax.Array) -> jax.Array:
            parts = [project(x, term, jnp.float32) for term in terms]
            if self.lora_a is not None:
                inputs = x.shape[-1] * (1 if sum_over is None else jax.lax.axis_size(sum_over))
                low = project(x.astype(jnp.float32), self.lora_a[...]) / math.sqrt(inputs)
                parts.append(project(low, self.lora_b[...]))
            return sum(parts[1:], parts[0]).astype(x.dtype)

        y = _by_rows(summed, x) if self.has_small_terms else project(x, terms[0])
        y = parallel.total(y, sum_over)
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str, epsilon: float) -> None:
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return wide.astype(x.dtype) * self.weight[...]


class Layers(nnx.Module):
    """Every decoder layer, with weights stacked. `lax.scan` slices it into callable ones."""

    def __init__(self, config: LlamaConfig, weights: Weights) -> None:
        def norm(name: str) -> RMSNorm:
            return RMSNorm(weights, name, config.rms_norm_eps)

        self.head_dim = config.head_dim
        self.input_layernorm = norm("input_layernorm")
        self.q_proj = Linear(weights, "q_proj")
        self.k_proj = Linear(weights, "k_proj")
        self.v_proj = Linear(weights, "v_proj")
        self.o_proj = Linear(weights, "o_proj")
        self.q_norm = nnx.data(norm("q_norm") if config.qk_norm else None)
        self.k_norm = nnx.data(norm("k_norm") if config.qk_norm else None)
        self.post_attention_layernorm = norm("post_attention_layernorm")
        self.gate_proj = Linear(weights, "gate_proj")
        self.up_proj = Linear(weights, "up_proj")
        self.down_proj = Linear(weights, "down_proj")

    def __call__[Extra](
        self,
        x: jax.Array,
        rotation: tuple[jax.Array, jax.Array],
        attend: Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, Extra]],
        axis: str | None,
    ) -> tuple[jax.Array, Extra]:
        normed = self.input_layernorm(x)
        query, key, value = (
            linear(normed).reshape(*x.shape[:2], -1, self.head_dim)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        out, extra = attend(rotary.rotate(query, *rotation), rotary.rotate(key, *rotation), value)
        x += self.o_proj(out.reshape(*x.shape[:2], -1), axis)

        def mlp(x: jax.Array) -> jax.Array:
            normed = self.post_attention_layernorm(x)
            gated = jax.nn.silu(self.gate_proj(normed)) * self.up_proj(normed)
            return x + self.down_proj(gated, axis)

        return _by_rows(mlp, x) if self.up_proj.has_small_terms else mlp(x), extra
