"""A mixture of experts: a router sends each token through a few of many MLPs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder import grouped_gradient
from anchor_jax.models.decoder.grouped import Matrices, Routed, Stack
from anchor_jax.models.decoder.parts import MLP, Linear, project


class Experts(MLP):
    """Its matrices are [L, experts, ...], and [experts, ...] once the layers are sliced."""

    def __init__(self, linear: Callable[[str], Linear], config: LlamaConfig) -> None:
        super().__init__(linear, config)
        self.router = linear("router")
        self.count = config.num_experts or 1
        self.chosen = config.num_experts_per_tok or 1
        self.normalises = config.norm_topk_prob

    def mixed(self, stack: Stack, x: jax.Array) -> jax.Array:
        """[..., hidden] through one layer, which was sliced from `stack`."""
        routed = self.route(x.reshape(-1, x.shape[-1]))
        total = grouped_gradient.mixed(Matrices.of(self), stack, routed)
        axis = self.down_proj.axis
        return (total if axis is None else lax.psum(total, axis)).astype(x.dtype).reshape(x.shape)

    def route(self, rows: jax.Array) -> Routed:
        assert isinstance(self.router.weight, nnx.Param)  # It is never quantized.
        router = self.router.weight[...]  # [experts, hidden]
        gates = jax.nn.softmax(project(rows, router.astype(rows.dtype)).astype(jnp.float32))
        gates, experts = lax.top_k(gates, self.chosen)
        gates = gates / gates.sum(-1, keepdims=True) if self.normalises else gates
        return Routed(rows, experts, gates)
