"""Self-attention with its projections, its rotation and its cache."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from anchor_jax import backends
from anchor_jax.backends import Implementation
from anchor_jax.cache import kv_cache as caches
from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.core.mask import Mask
from anchor_jax.core.scoring import Scoring
from anchor_jax.nn import long_rope, rotary
from anchor_jax.nn.rope import Rope
from anchor_jax.op import checks
from anchor_jax.op.attention import attend, limit_for
from anchor_jax.op.decoding import attend_to_cache
from anchor_jax.op.dense import dense_attention
from anchor_jax.selection.config import AnchorConfig, with_defaults

type _Part = Callable[[jax.Array], jax.Array]
_MOST_POSITIONS = 2**30


class AnchorAttention(nnx.Module):
    """Causal sparse self-attention, with its projections.

        layer = AnchorAttention(num_heads=8, in_features=512, num_kv_heads=2, rngs=nnx.Rngs(0))
        y = layer(x)  # [B, T, 512]
        y, cache = layer(x, cache=layer.init_cache(len(x), 4096))
        y, cache = layer(next_x, cache=cache, decode=True)

    Its parameters have the names and shapes of `nnx.MultiHeadAttention`'s, so weights trained with
    that module load with `nnx.update`. The arguments that the two share mean the same.

    Args:
        config: How stripes are selected. None is dense attention.
        implementation: As in `anchor_attention`.
        rope_theta: The base of the rotary position embedding, which pairs dimension i with
            i + D / 2 as Llama does. None applies none.
        rope_scaling: As in a `config.json`: linear, llama3, YaRN or LongRoPE.
        qk_norm: Normalises each head's query and key by its RMS, before the rotation.
        local_window_size, logits_soft_cap: As in `anchor_attention`.
        sink_logits: [num_heads], the first values of a parameter of that name.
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
        config: AnchorConfig | None = AnchorConfig(),
        implementation: Implementation = None,
        rope_theta: float | None = None,
        rope_scaling: Mapping[str, Any] | None = None,
        qk_norm: bool = False,
        local_window_size: int | tuple[int, int] | None = None,
        logits_soft_cap: float | None = None,
        sink_logits: ArrayLike | None = None,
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
        if num_heads < 1 or qkv_features % num_heads:
            raise ValueError(f"num_heads must divide qkv_features={qkv_features}, got {num_heads}")
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if num_kv_heads < 1 or num_heads % num_kv_heads:
            raise ValueError(f"num_kv_heads must divide num_heads={num_heads}, got {num_kv_heads}")
        head_dim = qkv_features // num_heads
        if rope_theta is not None and (head_dim % 2 or not rope_theta > 0):
            raise ValueError(
                "rotary embeddings need a positive rope_theta and an even head size, got "
                f"rope_theta={rope_theta} and head size {head_dim}"
            )
        if rope_scaling is not None and rope_theta is None:
            raise ValueError("rope_scaling stretches a rotary embedding, so give rope_theta too")
        if not isinstance(rope_scaling, Mapping | None):
            raise TypeError(f"rope_scaling must be a dict, as in config.json, got {rope_scaling!r}")
        if (inner := (rope_scaling or {}).get("rope_theta", rope_theta)) != rope_theta:
            raise ValueError(f"rope_theta is {rope_theta}, but rope_scaling has its own, {inner}")
        if config is not None:
            with_defaults(config)
        backends.check_name(implementation)
        self.num_kv_heads, self.head_dim, self.rope_theta = num_kv_heads, head_dim, rope_theta
        self.config, self.implementation = nnx.static(config), nnx.static(implementation)
        self._scaling = nnx.static(frozen(rope_scaling))
        self._rope()  # Refuses bad parameters now.
        self.in_features: int | None = in_features
        # In a `Llama`, the mesh axis that splits the cache and, unless decoding, the rows.
        self._axis: str | None = None
        # In a `Llama`'s prefill, what attention's operands are rounded to.
        self._product_dtype: DTypeLike | None = None
        self.local_window_size = checks.checked_window(local_window_size)
        self.logits_soft_cap = checks.checked_positive("logits_soft_cap", logits_soft_cap)
        self.sink_logits: Any = nnx.data(None)
        if sink_logits is not None:
            self.sink_logits = nnx.Param(
                checks.checked_per_head("sink_logits", sink_logits, num_heads)
            )

        types: Any = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        linear: Any = functools.partial(
            nnx.LinearGeneral,
            precision=precision,
            kernel_init=kernel_init,
            bias_init=bias_init,
            use_bias=use_bias,
            **types,
        )
        self.query: Any = linear(in_features, (num_heads, head_dim))
        self.key: Any = linear(in_features, (num_kv_heads, head_dim))
        self.value: Any = linear(in_features, (num_kv_heads, head_dim))
        self.out: Any = linear(
            (num_heads, head_dim),
            in_features if out_features is None else out_features,
            axis=(-2, -1),
            kernel_init=out_kernel_init or kernel_init,
            bias_init=out_bias_init or bias_init,
        )
        self.query_norm: Any = nnx.data(nnx.RMSNorm(head_dim, **types) if qk_norm else None)
        self.key_norm: Any = nnx.data(nnx.RMSNorm(head_dim, **types) if qk_norm else None)

    @classmethod
    def from_modules(
        cls,
        query: _Part,
        key: _Part,
        value: _Part,
        out: _Part,
        *,
        num_kv_heads: int,
        head_dim: int,
        query_norm: _Part | None = None,
        key_norm: _Part | None = None,
        config: AnchorConfig | None = AnchorConfig(),
        implementation: Implementation = None,
        rope_theta: float | None = None,
        rope_scaling: Mapping[str, Any] | None = None,
        local_window_size: int | tuple[int, int] | None = None,
        logits_soft_cap: float | None = None,
        sink_logits: ArrayLike | None = None,
    ) -> "AnchorAttention":
        """Around your own modules, such as quantized or adapted projections.

        `query`, `key` and `value` give, and `out` takes, [..., T, heads * head_dim], as an
        `nnx.Linear` does. The norms take [..., T, heads, head_dim].
        """
        settings: Any = {"config": config, "implementation": implementation, "use_bias": False}
        settings |= {"rope_theta": rope_theta, "rope_scaling": rope_scaling}
        settings |= {"local_window_size": local_window_size, "logits_soft_cap": logits_soft_cap}
        sizes = (num_kv_heads, 1, num_kv_heads * head_dim)
        layer = nnx.eval_shape(lambda: cls(*sizes, **settings, rngs=nnx.Rngs(0)))
        layer.in_features = None
        if sink_logits is not None:  # The first call checks their number.
            layer.sink_logits = nnx.Param(jnp.asarray(sink_logits, jnp.float32))
        parts = {"query": query, "key": key, "value": value, "out": out}
        for name, part in (parts | {"query_norm": query_norm, "key_norm": key_norm}).items():
            is_function = part is not None and jax.tree_util.all_leaves([part])
            setattr(layer, name, nnx.static(part) if is_function else nnx.data(part))
        return layer

    def init_cache(
        self, batch_size: int, capacity: int, dtype: DTypeLike | None = None, *, layers: int = 1
    ) -> KVCache:
        """An empty cache, which several like layers may share.

        `dtype` is that of the keys. By default it is the key projection's, or its parameters'.
        """
        params = jax.tree.leaves(
            nnx.state(self, nnx.All(nnx.Param, nnx.Not(nnx.PathContains("sink_logits"))))
        )
        dtype = (
            dtype or getattr(self.key, "dtype", None) or (params[0].dtype if params else "float32")
        )
        shape = (layers, batch_size, capacity, self.num_kv_heads, self.head_dim)
        if min(shape) < 1:
            raise ValueError(f"layers, batch_size and capacity must be positive, got {shape[:3]}")
        lengths = jnp.zeros(batch_size, jnp.int32)
        return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), lengths)

    def __call__(
        self,
        inputs_q: jax.Array,
        *,
        seq_lengths: ArrayLike | None = None,
        q_offset: ArrayLike | None = None,
        cache: KVCache | None = None,
        layer: ArrayLike | None = None,
        decode: bool = False,
        segment_ids: ArrayLike | None = None,
        total_lengths: ArrayLike | None = None,
        head_thetas: ArrayLike | None = None,
        head_budgets: ArrayLike | None = None,
        lookahead: bool | None = None,
        attend_with: Callable[..., jax.Array] | None = None,
    ) -> Any:
        """Attends over [..., T, in_features]. Returns the output; with a `cache`, the two.

        Args:
            seq_lengths: [...], the real rows of each sequence. The rest are right padding.
            q_offset: The first row's position, a scalar or [...]. With a cache, the rows are
                written there and see all before; the default is the cache's lengths, and a plain 0
                spares reading it. With none, it only moves the rotation.
            cache: Gets the rows' keys and values. It cannot grow: under `jit`, a sequence that
                overflows it comes out as NaN.
            layer: Which of the cache's layers this is, if it has several. Its lengths move on with
                the last.
            decode: Attends densely over the cache without copying it. For one row, or a few.
            segment_ids: [..., T], or with a cache [..., capacity]: an id for each key. A row sees
                only its own run of equal ids. The rotation does not restart, and need not.
            total_lengths: [...], for LongRoPE, whose frequencies follow a sequence's whole length.
                The default is its length after this call. All calls on a cache must agree on
                whether it is over the original context. Each segment goes by its own length.
            head_thetas, head_budgets, lookahead: As in `anchor_attention`.
            attend_with: Replaces the attention itself. It is called as `anchor_attention` is, with
                the rotated query and key, the value, `q_offset` and `key_value_seq_lengths`; and
                with `segment_ids`, `lookahead` and the module's settings, if they are not None.
        """
        width = self.in_features or "features"
        if (
            inputs_q.ndim < 2
            or 0 in inputs_q.shape
            or width not in ("features", inputs_q.shape[-1])
        ):
            raise ValueError(
                f"inputs_q must be [..., length, {width}], none of them 0, got {inputs_q.shape}"
            )
        if decode and (cache is None or attend_with is not None):
            raise ValueError("decode=True needs a cache, from init_cache, and no attend_with")
        limits = {"head_thetas": head_thetas, "head_budgets": head_budgets}
        for name, given in limits.items():
            if given is not None and (self.config is None or attend_with is not None):
                raise ValueError(f"{name} selects stripes, so it needs a config and no attend_with")
        x = inputs_q if inputs_q.ndim == 3 else inputs_q.reshape(-1, *inputs_q.shape[-2:])
        axis, ways = self._axis, 1 if self._axis is None else jax.lax.axis_size(self._axis)
        rows_axis, length = (None, x.shape[1]) if decode else (axis, x.shape[1] * ways)
        rows = jnp.arange(x.shape[1]) + (
            jax.lax.axis_index(rows_axis) * x.shape[1] if rows_axis else 0
        )
        counts = _per_sequence("seq_lengths", seq_lengths, length, length, len(x)).clip(0)
        if cache is not None and q_offset is None:
            caches.check_alive(cache)
            start = cache.lengths
        else:
            start = _per_sequence("q_offset", q_offset, 0, _MOST_POSITIONS, len(x))
        is_real = rows[None] < counts[:, None]
        if seq_lengths is not None:
            # cuDNN needs finite padding, and so do the gradients of the projections' weights.
            x = jnp.where(is_real[..., None], x, 0)
        totals = start + counts
        if total_lengths is not None:
            totals = _per_sequence("total_lengths", total_lengths, 0, _MOST_POSITIONS, len(x))
        ids_shape = (*inputs_q.shape[:-2], x.shape[1] if cache is None else cache.capacity)
        segments = checks.checked_segments(segment_ids, ids_shape)
        positions = start[:, None] + rows[None]
        origin = start if cache is None else 0 * start
        firsts, stops = long_rope.extents(segments, positions - origin[:, None], origin, totals)
        query, key, value = self._project(x, positions, stops - firsts)
        if rows_axis is not None:
            key, value = jax.lax.all_gather((key, value), rows_axis, axis=1, tiled=True)

        mask = Mask.causal(counts)
        if cache is not None:
            layer, fits = _checked_place(cache, layer, key, start, counts, cache.capacity * ways)
            if total_lengths is None and (rope := self._rope()) and rope.switch is not None:
                first, stop = firsts[:, 0], stops[:, 0]  # Of the sequence that the rows go on with.
                fits &= long_rope.on_one_side(start - first, stop - first, rope.switch)
            mask = Mask(start, start + counts)
            cache = caches.written(cache, layer, mask, key, value, axis)  # type: ignore[arg-type]
        mask = Mask(
            mask.start,
            mask.stop,
            segments,
            checks.checked_window(self.local_window_size),
            rows_axis,
        )
        logits = None if self.sink_logits is None else self.sink_logits[...]
        scoring = checks.checked_scoring(query, None, self.logits_soft_cap, logits)
        is_dense = self.config is None and attend_with is None
        is_in_place = is_dense and axis is None and self._product_dtype is None
        # Rows of several segments need the op's quarantine, which decoding does without.
        may_mix = segments is not None and x.shape[1] > 1
        if decode and cache is not None and not may_mix:
            out = attend_to_cache(query, cache, layer, mask, scoring, axis, self.implementation)  # type: ignore[arg-type]
        elif cache is not None and (decode or (is_in_place and not mask.starts_at_zero)):
            arrays, within = (query, cache.keys, cache.values), _within(mask, cache.capacity)
            out = dense_attention(*arrays, within, self.implementation, scoring, layer)  # type: ignore[arg-type]
        else:
            if cache is not None and not mask.starts_at_zero:
                key, value = cache.keys[layer], cache.values[layer]
                if axis is not None:
                    key, value = jax.lax.all_gather((key, value), axis, axis=1, tiled=True)
            operands = [y.astype(self._product_dtype or y.dtype) for y in (query, key, value)]
            out = self._attend(operands, mask, scoring, limits, lookahead, attend_with)
            out = out.astype(query.dtype)
        if seq_lengths is not None and (self.config is None or decode):
            out = jnp.where(is_real[..., None, None], out, 0)

        y = self.out(out.reshape(*x.shape[:2], -1) if self.in_features is None else out)
        if cache is not None:  # A traced call cannot be refused, but must not look right.
            y = jnp.where(fits[:, None, None], y, jnp.nan)
        y = y.reshape(*inputs_q.shape[:-1], -1)
        return y if cache is None else (y, cache)

    def _rope(self) -> Rope | None:
        if self.rope_theta is None:
            return None
        given = dict(self._scaling) | {"rope_theta": float(self.rope_theta)}
        return Rope.from_parameters(given, self.head_dim)

    def _project(
        self, x: jax.Array, positions: jax.Array, lengths: Any
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        projected = [linear(x) for linear in (self.query, self.key, self.value)]
        widths = [math.prod(y.shape[2:]) for y in projected]
        if widths[1:] != [self.num_kv_heads * self.head_dim] * 2 or widths[0] % widths[1]:
            raise ValueError(
                f"query, key and value have the widths {widths}, which do not fit "
                f"num_kv_heads={self.num_kv_heads} and head_dim={self.head_dim}"
            )
        query, key, value = (y.reshape(*x.shape[:2], -1, self.head_dim) for y in projected)
        query = query if self.query_norm is None else self.query_norm(query)
        key = key if self.key_norm is None else self.key_norm(key)
        if rope := self._rope():
            # Or XLA would compute the sines again for every head.
            tables = jax.lax.optimization_barrier(rope.tables(positions, lengths))
            query, key = rotary.rotate(query, *tables), rotary.rotate(key, *tables)
        checks.check_arrays(query, key, value)
        return query, key, value

    def _attend(
        self,
        operands: list[jax.Array],
        mask: Mask,
        scoring: Scoring,
        limits: Mapping[str, ArrayLike | None],
        lookahead: bool | None,
        attend_with: Callable[..., jax.Array] | None,
    ) -> jax.Array:
        query, key, value = operands
        mask = _within(mask, key.shape[1])
        if attend_with is not None:
            more = {"segment_ids": mask.segments, "local_window_size": mask.sliding_window}
            more |= {"logits_soft_cap": scoring.cap, "sink_logits": scoring.sink_logits}
            more |= {"lookahead": lookahead}
            more = {name: x for name, x in more.items() if x is not None}
            where = {"q_offset": mask.start, "key_value_seq_lengths": mask.stop}
            out = attend_with(query, key, value, **where, **more)
            if out.shape != query.shape:
                raise ValueError(
                    f"attend_with must return {query.shape}, as query is, got {out.shape}"
                )
            return out
        if self.config is None:
            return dense_attention(query, key, value, mask, self.implementation, scoring)
        config, limit = limit_for(query, self.config, **limits)
        options: Any = {"implementation": self.implementation, "limit": limit, "scoring": scoring}
        return attend(query, key, value, mask, config, lookahead=lookahead, **options).out


def frozen(scaling: Mapping[str, Any] | None) -> tuple[tuple[str, Any], ...]:
    items = sorted(dict(scaling or {}).items())
    return tuple((name, tuple(x) if isinstance(x, list) else x) for name, x in items)


def _within(mask: Mask, keys: int) -> Mask:
    segments = None if mask.segments is None else mask.segments[:, :keys]
    start, stop = mask.start.clip(0), mask.stop.clip(0, keys)
    return dataclasses.replace(mask, start=start, stop=stop, segments=segments)


def _per_sequence(name: str, x: Any, default: int, most: int, batch_size: int) -> Any:
    """Over any number of batch axes."""
    if x is not None:
        x = jnp.asarray(x) if (known := checks.known_value(x)) is None else known
        x = x if name == "q_offset" and x.ndim == 0 else x.ravel()
    return checks.checked_counts(name, x, default, most, batch_size=batch_size)


def _checked_place(
    cache: KVCache, layer: Any, key: jax.Array, start: Any, counts: Any, room: int
) -> tuple[Any, jax.Array]:
    """Raises for what is known to be wrong. Returns the layer, and which sequences fit."""
    caches.check_alive(cache)
    wanted = (len(cache.keys), len(key), cache.capacity, *key.shape[2:])
    if cache.keys.shape != wanted or cache.keys.dtype != key.dtype:
        raise ValueError(
            f"cache holds {cache.keys.dtype}{list(cache.keys.shape)}, but these inputs need "
            f"{key.dtype}{list(wanted)}; use init_cache({len(key)}, capacity, '{key.dtype}')"
        )
    if layer is None and len(cache.keys) > 1:
        raise ValueError(f"this cache has {len(cache.keys)} layers, so say which with layer=")
    layer = 0 if layer is None else layer
    if (known := checks.known_value(layer)) is not None and not 0 <= known < len(cache.keys):
        raise ValueError(f"layer must be from 0 to {len(cache.keys) - 1}, got {layer}")
    stop, gap = (checks.known_value(x) for x in (start + counts, start - cache.lengths))
    if stop is not None and stop.max() > room:
        raise ValueError(f"{stop.max():,} tokens are more than the cache's {room:,}")
    if gap is not None and gap.max() > 0:
        raise ValueError(
            f"q_offset must be at most the cache's lengths, {cache.lengths.tolist()}, "
            f"got {start.tolist()}: the rows would attend to keys that were never written"
        )
    fits = (start >= 0) & (start <= cache.lengths) & (start + counts <= room)
    return layer, fits & (layer >= 0) & (layer < len(cache.keys))
