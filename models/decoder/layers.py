"""The decoder's layers, with their weights stacked, and the loop over them."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from anchor_jax.backends import Implementation
from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.models import parallel
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder.experts import Experts
from anchor_jax.models.decoder.parts import (
    MLP,
    Gain,
    Linear,
    NormOverHeads,
    RMSNorm,
    by_rows,
    by_rows_on_cpu,
    scaled,
)
from anchor_jax.models.families.family import LayerSpec
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.nn import AnchorAttention
from anchor_jax.nn.module import frozen
from anchor_jax.selection.config import AnchorConfig


class Layers(nnx.Module):
    """Every decoder layer. `scan` slices it into callable ones."""

    def __init__(
        self,
        config: LlamaConfig,
        weights: Weights,
        attention: AnchorConfig | None,
        implementation: Implementation,
        mesh: Mesh | None,
    ) -> None:
        table, axis, spec = config.weights, parallel.axis_of(mesh), config.layer

        def linear(name: str) -> Linear:
            return Linear(weights, name, table[f"{name}.weight"], axis)

        def head_norm(name: str, gain: float = 1.0) -> RMSNorm | Gain | None:
            if spec.qk_norm_spans_heads:
                return NormOverHeads(weights, name, config, axis)
            if spec.qk_norm:
                return RMSNorm(weights, name, config, gain)
            return None if gain == 1 else Gain(gain)

        self.norms = nnx.static(spec.norms)
        self.branch_gain = spec.branch_gain
        for name in filter(None, spec.norms):
            setattr(self, name, RMSNorm(weights, name, config))
        self.self_attn = AnchorAttention.from_modules(
            *map(linear, ("q_proj", "k_proj", "v_proj", "o_proj")),
            num_kv_heads=config.num_key_value_heads // parallel.ways(mesh),  # On each device.
            head_dim=config.head_dim,
            query_norm=head_norm("q_norm", spec.query_gain),
            key_norm=head_norm("k_norm"),
            config=attention,
            implementation=implementation,
            rope_theta=config.rope_theta,
            rope_scaling=config.rope_scaling,
        )
        self.self_attn._axis = parallel.sequence_axis(mesh)
        self.mlp: Any = (Experts if spec.has_experts else MLP)(linear, config)

    def multiplying_in(self, dtype: DTypeLike) -> "Layers":
        """One layer, whose attention and plain matrices round their operands to `dtype`."""

        def rounded(part: Any) -> Any:
            return part.multiplying_in(dtype) if isinstance(part, Linear) else part

        def is_whole(part: Any) -> bool:
            return isinstance(part, Linear | Experts)

        layer = jax.tree.map(rounded, self, is_leaf=is_whole)
        layer.self_attn._product_dtype = jnp.dtype(dtype)
        return layer

    def __call__(
        self, x: jax.Array, *, cache: KVCache | None = None, **where: Any
    ) -> tuple[jax.Array, KVCache | None]:
        """One layer. The keywords are `AnchorAttention`'s."""

        def normed(name: str | None, x: jax.Array) -> jax.Array:
            return x if name is None else getattr(self, name)(x)

        def mlp(x: jax.Array, *layer: Any) -> jax.Array:
            branch = self.mlp(normed(self.norms.before_mlp, x), *layer)
            return x + scaled(normed(self.norms.after_mlp, branch), self.branch_gain)

        attended = self.self_attn(normed(self.norms.before_attention, x), cache=cache, **where)
        attended, cache = (attended, None) if cache is None else attended
        x += scaled(normed(self.norms.after_attention, attended), self.branch_gain)
        if isinstance(self.mlp, Experts):
            return mlp(x, where["layer"]), cache
        return (by_rows if self.mlp.up_proj.has_small_terms else by_rows_on_cpu)(mlp, x), cache


type Body = Callable[[Any, tuple[jax.Array, Layers, Any]], tuple[Any, Any]]


def scan(config: LlamaConfig, layers: Layers, body: Body, carry: Any, per_layer: Any) -> Any:
    """`lax.scan` of `body(carry, (number, layer, its slice of per_layer))` over all the layers.

    Layers of several kinds are scanned by their pattern, so each kind compiles once or twice.
    """
    specs, numbers = config.layers, jnp.arange(config.num_hidden_layers)
    if len(set(specs)) == 1 and not config.layer.has_experts:
        return lax.scan(body, carry, (numbers, _of_kind(layers, config, specs[0]), per_layer))

    def over(kinds: tuple[LayerSpec, ...], carry: Any, numbers: jax.Array) -> Any:
        found: list[Any] = []
        first = 0
        for spec, run in itertools.groupby(kinds):
            kind, count = _of_kind(layers, config, spec), len(list(run))

            def one(carry: Any, number: jax.Array, kind: Layers = kind) -> Any:
                return body(carry, (number, _sliced(kind, number), _sliced(per_layer, number)))

            carry, records = lax.scan(one, carry, numbers[first : first + count])
            found, first = [*found, records], first + count
        return carry, _joined(found)

    period = next(n for n in range(1, len(specs) + 1) if specs[n:] == specs[: len(specs) - n])
    whole = len(specs) // period * period
    rounds = numbers[:whole].reshape(-1, period)
    carry, records = lax.scan(lambda *x: over(specs[:period], *x), carry, rounds)
    found = [jax.tree.map(lambda x: lax.collapse(x, 0, 2), records)]
    if whole < len(specs):
        carry, records = over(specs[whole:], carry, numbers[whole:])
        found.append(records)
    return carry, _joined(found)


def _of_kind(layers: Layers, config: LlamaConfig, spec: LayerSpec) -> Layers:
    layers = jax.tree.map(lambda x: x, layers)  # New modules, which this trace may change.
    module = layers.self_attn
    if spec.sliding_window is not None:
        module.local_window_size = int(spec.sliding_window) - 1
    if spec.rope != "usual":
        module.rope_theta = config.rope_local_base_freq if spec.rope == "local" else None
        module._scaling = nnx.static(frozen(None))
    return layers


def _sliced(tree: Any, number: jax.Array) -> Any:
    """Experts stay whole: a slice would copy all of a layer's, and a token needs a few."""

    def is_whole(x: Any) -> bool:
        return isinstance(x, Experts)

    return jax.tree.map(lambda x: x if is_whole(x) else x[number], tree, is_leaf=is_whole)


def _joined(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
