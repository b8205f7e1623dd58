"""The decoder's layers, with their weights stacked, and the loop over them."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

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
from anchor_jax.models.decoder import slices
from anchor_jax.models.decoder.experts import Experts
from anchor_jax.models.decoder.grouped import Stack
from anchor_jax.models.decoder.parts import (
    MLP,
    Gain,
    Linear,
    NormOverHeads,
    OfRows,
    RMSNorm,
    by_rows,
    by_rows_on_cpu,
    scaled,
)
from anchor_jax.models.families.family import LayerSpec
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.nn import AnchorAttention, rope
from anchor_jax.selection.config import AnchorConfig


class Stream(NamedTuple):
    """What goes from one layer to the next."""

    x: jax.Array  # [B, T, hidden]
    cache: KVCache | None  # Of all the layers. It is carried whole, so XLA updates it in place.


class Layers(nnx.Module):
    """Every decoder layer: each weight is [L, ...]. `scan` slices it into callable ones."""

    def __init__(
        self,
        config: LlamaConfig,
        weights: Weights,
        attention: AnchorConfig | None,
        implementation: Implementation,
        mesh: Mesh | None,
    ) -> None:
        spec = config.layer
        heads_axis = parallel.axis_of(mesh)

        def linear(name: str) -> Linear:
            return Linear(weights, name, config.weights[f"{name}.weight"], heads_axis)

        def head_norm(name: str, gain: float = 1.0) -> RMSNorm | Gain | None:
            if spec.qk_norm_spans_heads:
                return NormOverHeads(weights, name, config, heads_axis)
            if spec.qk_norm:
                return RMSNorm(weights, name, config, gain)
            return None if gain == 1 else Gain(gain)

        self.norms = nnx.static(spec.norms)  # Their names, by their places in the layer.
        for name in filter(None, spec.norms):
            setattr(self, name, RMSNorm(weights, name, config))
        self.branch_gain = spec.branch_gain
        self.self_attn = AnchorAttention.from_modules(
            query=linear("q_proj"),  # [L, N * D, hidden]
            key=linear("k_proj"),  # [L, K * D, hidden]
            value=linear("v_proj"),  # [L, K * D, hidden]
            out=linear("o_proj"),  # [L, hidden, N * D]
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
        self.mlp = Experts(linear, config) if spec.has_experts else MLP(linear, config)

    def __call__(
        self, stream: Stream, number: jax.Array, stacked: "Layers", **keywords: Any
    ) -> Stream:
        """The layer of that `number`, sliced from `stacked`. The keywords are its attention's."""
        x, cache = self.after_attention(stream, number, **keywords)
        return Stream(self.after_mlp(x, number, stacked), cache)

    def after_attention(self, stream: Stream, number: jax.Array, **keywords: Any) -> Stream:
        x, cache = stream
        branch = self._normed(self.norms.before_attention, x)
        if cache is None:
            branch = self.self_attn(branch, **keywords)
        else:
            branch, cache = self.self_attn(branch, cache=cache, layer=number, **keywords)
        x += scaled(self._normed(self.norms.after_attention, branch), self.branch_gain)
        return Stream(x, cache)

    def after_mlp(self, x: jax.Array, number: jax.Array, stacked: "Layers") -> jax.Array:
        if isinstance(self.mlp, Experts):
            return self.added(functools.partial(self.mlp.mixed, Stack(stacked.mlp, number)), x)
        if self.mlp.up_proj.has_small_terms:
            return by_rows(functools.partial(self.added, self.mlp), x)
        return by_rows_on_cpu(functools.partial(self.added, self.mlp), x)

    def multiplying_in(self, dtype: DTypeLike) -> "Layers":
        """One layer, whose attention and plain matrices round their operands to `dtype`."""
        layer = jax.tree.map(
            lambda part: part.multiplying_in(dtype) if isinstance(part, Linear) else part,
            self,
            is_leaf=lambda part: isinstance(part, Linear | Experts),
        )
        layer.self_attn._product_dtype = jnp.dtype(dtype)
        return layer

    def added(self, mlp: OfRows, x: jax.Array) -> jax.Array:
        """`x` plus the branch of `mlp`, between this layer's norms."""
        branch = mlp(self._normed(self.norms.before_mlp, x))
        return x + scaled(self._normed(self.norms.after_mlp, branch), self.branch_gain)

    def _normed(self, name: str | None, x: jax.Array) -> jax.Array:
        return x if name is None else getattr(self, name)(x)


class Scanned(NamedTuple):
    """One layer's part of what `scan` runs over."""

    number: jax.Array
    layer: Layers
    given: Any  # Its slice of `per_layer`.


# It returns the stream after one layer, and any tree of arrays as that layer's records.
type Body = Callable[[Stream, Scanned], tuple[Stream, object]]


class _Carried(NamedTuple):
    stream: Stream
    sinks: tuple[Layers, object]  # Of the layers and of `per_layer`: see `slices`.


def scan(
    config: LlamaConfig,
    layers: Layers,
    body: Body,
    stream: Stream,
    per_layer: object,
    around: Callable[[Body], Body],
) -> tuple[Stream, object]:
    """`lax.scan` of `around(body)` over all the layers. The records are stacked, as [L, ...].

    Layers of several kinds are scanned by their pattern, so each kind compiles once or twice. For
    Gemma's five sliding layers and a global one, an outer scan takes six layers at a time.

    `around` is for a `jax.checkpoint`. It also gets the reading of a layer's weights, so that a
    gradient keeps no copy of them.
    """
    specs = config.layers
    numbers = jnp.arange(config.num_hidden_layers)

    if len(set(specs)) == 1:
        alike = _of_kind(layers, config, specs[0])
        return lax.scan(around(body), stream, Scanned(numbers, alike, per_layer))

    def read_and_run(spec: LayerSpec, stream: Stream, unread: Scanned) -> tuple[Stream, object]:
        number = unread.number
        layer, given = slices.read((layers, per_layer), number, (unread.layer, unread.given))
        return body(stream, Scanned(number, _of_kind(layer, config, spec), given))

    def one_layer(spec: LayerSpec, carried: _Carried, number: jax.Array) -> tuple[_Carried, object]:
        sinks, twins = slices.with_twins(carried.sinks, number)
        run = around(functools.partial(read_and_run, spec))
        stream, records = run(carried.stream, Scanned(number, *twins))
        return _Carried(stream, sinks), records

    def by_runs(
        pattern: tuple[LayerSpec, ...], carried: _Carried, numbers: jax.Array
    ) -> tuple[_Carried, object]:
        """One scan for each run of like layers in `pattern`."""
        by_run = []
        first = 0
        for spec, run in itertools.groupby(pattern):
            stop = first + len(list(run))
            of_kind = functools.partial(one_layer, spec)
            carried, records = lax.scan(of_kind, carried, numbers[first:stop])
            by_run.append(records)
            first = stop
        return carried, _joined(by_run)

    period = _period(specs)
    whole = len(specs) // period * period  # The layers in whole repeats of the pattern.
    repeats = numbers[:whole].reshape(-1, period)
    carried = _Carried(stream, (layers, per_layer))
    carried, records = lax.scan(functools.partial(by_runs, specs[:period]), carried, repeats)
    records = jax.tree.map(lambda x: lax.collapse(x, 0, 2), records)  # From [repeats, period, ...].
    if whole == len(specs):
        return carried.stream, records
    carried, last_records = by_runs(specs[whole:], carried, numbers[whole:])
    return carried.stream, _joined([records, last_records])


def _period(specs: tuple[LayerSpec, ...]) -> int:
    """After how many layers the kinds repeat."""
    return next(n for n in range(1, len(specs) + 1) if specs[n:] == specs[: len(specs) - n])


def _of_kind(layers: Layers, config: LlamaConfig, spec: LayerSpec) -> Layers:
    """With the sliding window and the rotation of one kind of layer."""
    layers = jax.tree.map(lambda x: x, layers)  # New modules, which this trace may change.
    module = layers.self_attn
    if spec.sliding_window is not None:
        module.local_window_size = int(spec.sliding_window) - 1
    if spec.rope != "usual":
        module.rope_theta = config.rope_local_base_freq if spec.rope == "local" else None
        module._scaling = nnx.static(rope.frozen(None))
    return layers


def _joined(records: list[object]) -> object:
    return jax.tree.map(lambda *x: jnp.concatenate(x), *records)
