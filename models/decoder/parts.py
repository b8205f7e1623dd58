"""The parts of a decoder layer. Their weights are shaped as in the checkpoint."""

import copy
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from anchor_jax.core.online_softmax import precision_for
from anchor_jax.models import parallel
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.families.family import Tensor
from anchor_jax.models.weights import quantized
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.models.weights.quantized import Quantized

_ROWS = 4096
_ROWS_ON_CPU = 1024

type OfRows = Callable[[jax.Array], jax.Array]
type Product = Callable[[jax.Array, jax.Array, DTypeLike], jax.Array]  # Like `project`.


def project(x: jax.Array, weight: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    return jnp.einsum(
        "...i,oi->...o", x, weight, precision=precision_for(x.dtype), preferred_element_type=dtype
    )


def project_in_place(x: jax.Array, weight: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`project` for one row, as a sum. XLA fuses a gather of `weight` into that, not into a dot."""
    products = x[..., None, :].astype(jnp.float32) * weight.astype(jnp.float32)
    return products.sum(-1).astype(dtype or x.dtype)


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """In float32, since 16 bits would round the factor itself."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


def is_long(x: jax.Array) -> bool:
    """Whether `by_rows` takes the rows of [..., features] in a loop."""
    return math.prod(x.shape[:-1]) > _ROWS


def by_rows(function: OfRows, x: jax.Array, size: int = _ROWS) -> jax.Array:
    """Bounds float32 sums, which for a long prompt would be the largest arrays of the pass.

    A gradient keeps only `x`, and runs `function` again on a few rows at a time.
    """
    if not is_long(x):
        return function(x)
    rows = x.reshape(-1, x.shape[-1])
    return jax.lax.map(jax.checkpoint(function), rows, batch_size=size).reshape(*x.shape[:-1], -1)


def by_rows_on_cpu(function: OfRows, x: jax.Array) -> jax.Array:
    """There an MLP is faster when its wide activations stay in the processor's cache."""
    if not is_long(x):
        return function(x)
    return jax.lax.platform_dependent(
        x, cpu=lambda x: by_rows(function, x, _ROWS_ON_CPU), default=function
    )


class Linear(nnx.Module):
    """Its weight is an array or `Quantized`, and may have a float32 low-rank adapter."""

    def __init__(self, weights: Weights, name: str, tensor: Tensor, axis: str | None) -> None:
        def optional(kind: str) -> nnx.Param[jax.Array] | None:
            value = weights.get(f"{name}.{kind}")
            return nnx.data(None if value is None else nnx.Param(value))

        self.name = name
        self.split = tensor.split  # Which of its sides the mesh's `axis` splits, if any.
        self.axis = axis
        self.of_experts = bool(tensor.experts)
        self.rounds_inputs = False  # To the dtype of the weight.
        weight = weights[f"{name}.weight"]  # [outputs, inputs], once the layers are sliced.
        self.weight = nnx.data(weight if isinstance(weight, Quantized) else nnx.Param(weight))
        self.bias = optional("bias")  # [outputs]
        self.lora_a = optional("lora_a")  # [rank, inputs]
        self.lora_b = optional("lora_b")  # [outputs, rank]

    def specs(self) -> "Linear":
        """With a `PartitionSpec` in place of each array."""
        if self.axis is not None and quantized.has_offset(self.weight):
            # Each device would draw the same perturbation for its own piece of a matrix.
            raise ValueError("the integers of a model on a mesh cannot be tuned; tune adapters")
        return jax.tree.map_with_path(
            lambda path, _: parallel.spec_of(self.split, path[0].name, self.axis, self.of_experts),
            self,
        )

    @property
    def has_small_terms(self) -> bool:
        """They join the sum before it is rounded to 16 bits, or they would be lost."""
        return quantized.has_offset(self.weight) or self.lora_a is not None

    def multiplying_in(self, dtype: DTypeLike) -> "Linear":
        """Rounds its weight now, and its inputs when it is called. Its sums keep their dtype."""
        assert isinstance(self.weight, nnx.Param)
        narrow = copy.copy(self)
        narrow.weight = nnx.Param(self.weight[...].astype(dtype))
        narrow.rounds_inputs = True
        return narrow

    def __call__(self, x: jax.Array, product: Product = project) -> jax.Array:
        weight = self.weight
        terms = quantized.terms(weight) if isinstance(weight, Quantized) else [weight[...]]
        operand_dtype = terms[0].dtype if self.rounds_inputs else x.dtype
        terms = [term.astype(operand_dtype) for term in terms]
        sum_over = self.axis if self.split == "inputs" and not self.of_experts else None

        def summed(x: jax.Array) -> jax.Array:
            parts = [product(x, term, jnp.float32) for term in terms]
            if self.lora_a is not None:
                assert self.lora_b is not None
                inputs = x.shape[-1] * (1 if sum_over is None else jax.lax.axis_size(sum_over))
                low = project(x.astype(jnp.float32), self.lora_a[...]) / math.sqrt(inputs)
                parts.append(project(low, self.lora_b[...]))
            return sum(parts[1:], parts[0]).astype(x.dtype)

        if self.has_small_terms:
            # In float32 the sums are no wider than the result, and a loop would only add copies.
            y = summed(x) if x.dtype == jnp.float32 else by_rows(summed, x)
        else:
            y = product(x.astype(operand_dtype), terms[0], x.dtype)
        y = y if sum_over is None else jax.lax.psum(y, sum_over)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class RMSNorm(nnx.Module):
    """Multiplies by `gain * (offset + weight)`."""

    def __init__(self, weights: Weights, name: str, config: LlamaConfig, gain: float = 1.0) -> None:
        self.weight = nnx.Param(weights[f"{name}.weight"])
        self.name = name
        self.epsilon = config.rms_norm_eps
        self.offset = config.family.norm_offset
        self.gain = gain

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        if self.offset or self.gain != 1:  # In 16 bits, the offset would round the weight away.
            factors = self.gain * (self.offset + self.weight[...].astype(jnp.float32))
            return (wide * factors).astype(x.dtype)
        return wide.astype(x.dtype) * self.weight[...].astype(x.dtype)


class Gain(nnx.Module):
    """Stands where a norm would, and only multiplies."""

    def __init__(self, factor: float) -> None:
        self.factor = factor

    def __call__(self, x: jax.Array) -> jax.Array:
        return scaled(x, self.factor)


class NormOverHeads(RMSNorm):
    """Of [..., heads, D] as one row, of which a mesh's `axis` may hold the other heads."""

    def __init__(self, weights: Weights, name: str, config: LlamaConfig, axis: str | None) -> None:
        super().__init__(weights, name, config)
        self.axis = axis

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        weight = self.weight[...].reshape(-1, *x.shape[-2:])  # [devices, heads, D]
        power = jnp.square(wide).mean((-2, -1), keepdims=True)
        if self.axis is not None:
            power = jax.lax.pmean(power, self.axis)
        mine = weight[0 if self.axis is None else jax.lax.axis_index(self.axis)]
        return (wide * jax.lax.rsqrt(power + self.epsilon) * mine).astype(x.dtype)


class MLP(nnx.Module):
    def __init__(self, linear: Callable[[str], Linear], config: LlamaConfig) -> None:
        self.gate_proj = linear("gate_proj")  # [width, hidden]
        self.up_proj = linear("up_proj")  # [width, hidden]
        self.down_proj = linear("down_proj")  # [hidden, width]
        self.is_gelu = config.hidden_act.startswith("gelu")

    def activated(self, x: jax.Array) -> jax.Array:
        return jax.nn.gelu(x) if self.is_gelu else jax.nn.silu(x)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(self.activated(self.gate_proj(x)) * self.up_proj(x))
