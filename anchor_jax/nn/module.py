"""Self-attention with its projections, its rotation and its cache."""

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
from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.nn import long_rope, placing, rope, rotary, routes, shares
from anchor_jax.nn.rope import Rope
from anchor_jax.op import checks
from anchor_jax.selection.config import AnchorConfig, with_defaults

type _Part = Callable[[jax.Array], jax.Array]


class AnchorAttention(nnx.Module):
    """Causal sparse self-attention, with its projections.

        layer = AnchorAttention(num_heads=8, in_features=512, num_kv_heads=2, rngs=nnx.Rngs(0))
        y = layer(x)  # [B, T, 512]
        y, cache = layer(x, cache=layer.init_cache(len(x), 4096))
        y, cache = layer(next_x, cache=cache, decode=True)

    Its parameters have the names and shapes of `nnx.MultiHeadAttention`'s, so weights trained with
    that module load with `nnx.update`. The arguments that the two share mean the same.

    Under `nnx.capture`, each call sows an `nnx.Intermediate` named "density": float32 [..., N].

        y, sown = nnx.capture(layer, nnx.Intermediate)(x)
        (density,) = sown["density"].get_value()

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

    # In a `Llama`, a segment's rotation and its groups start where it starts.
    _restarts_segments = False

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
        rope.check_arguments(rope_theta, rope_scaling, head_dim)
        if config is not None:
            with_defaults(config)  # Refuses what is not a config.
        backends.check_name(implementation)

        # A saved cache knows the module by the names and values of these attributes.
        self.in_features: int | None = in_features  # None if it was made `from_modules`.
        self.num_kv_heads = num_kv_heads
        self.head_dim = head_dim
        self.config = nnx.static(config)
        self.implementation = nnx.static(implementation)
        self.rope_theta = rope_theta
        self._scaling = nnx.static(rope.frozen(rope_scaling))
        self._rope()  # Refuses bad parameters now.
        self.local_window_size = checks.checked_window(local_window_size)
        self.logits_soft_cap = checks.checked_positive("logits_soft_cap", logits_soft_cap)
        # In a `Llama`, the mesh axis that splits the cache and, unless decoding, the rows.
        self._axis: str | None = None
        # In a `Llama`'s prefill, what attention's operands are rounded to.
        self._product_dtype: DTypeLike | None = None

        self.sink_logits: nnx.Param[jax.Array] | None = nnx.data(None)
        if sink_logits is not None:
            logits = checks.checked_per_head("sink_logits", sink_logits, num_heads)
            self.sink_logits = nnx.Param(logits)

        linear = functools.partial(
            nnx.LinearGeneral,
            precision=precision,
            kernel_init=kernel_init,
            bias_init=bias_init,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            rngs=rngs,
        )
        # They are `nnx.LinearGeneral`s here, and a user's own modules after `from_modules`.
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
        norm = functools.partial(nnx.RMSNorm, dtype=dtype, param_dtype=param_dtype, rngs=rngs)
        self.query_norm: _Part | None = nnx.data(norm(head_dim) if qk_norm else None)
        self.key_norm: _Part | None = nnx.data(norm(head_dim) if qk_norm else None)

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

        The arguments that are not listed are the constructor's.

        Args:
            query, key, value: Each gives [..., T, heads * head_dim], as an `nnx.Linear` does.
            out: Takes that shape.
            query_norm, key_norm: Take and give [..., T, heads, head_dim], before the rotation.
        """

        def with_stand_ins() -> "AnchorAttention":
            return cls(
                num_heads=num_kv_heads,
                in_features=1,
                qkv_features=num_kv_heads * head_dim,
                config=config,
                implementation=implementation,
                rope_theta=rope_theta,
                rope_scaling=rope_scaling,
                local_window_size=local_window_size,
                logits_soft_cap=logits_soft_cap,
                use_bias=False,
                rngs=nnx.Rngs(0),
            )

        layer = nnx.eval_shape(with_stand_ins)  # It checks the settings, and draws no weights.
        layer.in_features = None
        if sink_logits is not None:  # The first call checks their number.
            layer.sink_logits = nnx.Param(jnp.asarray(sink_logits, jnp.float32))
        parts = {"query": query, "key": key, "value": value, "out": out}
        norms = {"query_norm": query_norm, "key_norm": key_norm}
        for name, part in (parts | norms).items():
            is_function = part is not None and jax.tree_util.all_leaves([part])
            setattr(layer, name, nnx.static(part) if is_function else nnx.data(part))
        return layer

    def init_cache(
        self, batch_size: int, capacity: int, dtype: DTypeLike | None = None, *, layers: int = 1
    ) -> KVCache:
        """An empty cache, whose keys and values are [layers, batch_size, capacity, K, D].

        Args:
            capacity: The most tokens of a sequence that it will hold.
            dtype: That of the keys. By default it is the key projection's, or its parameters'.
            layers: How many like layers share it.
        """
        shape = (layers, batch_size, capacity, self.num_kv_heads, self.head_dim)
        if min(shape) < 1:
            raise ValueError(f"layers, batch_size and capacity must be positive, got {shape[:3]}")
        dtype = dtype or getattr(self.key, "dtype", None) or self._param_dtype()
        lengths = jnp.zeros(batch_size, jnp.int32)
        return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), lengths)

    def __call__(
        self,
        inputs_q: jax.Array,
        *,
        seq_lengths: ArrayLike | None = None,
        q_offset: ArrayLike | None = None,
        cache: KVCache | None = None,
        layer: jax.Array | int | None = None,
        decode: bool = False,
        segment_ids: ArrayLike | None = None,
        total_lengths: ArrayLike | None = None,
        prompt_lengths: ArrayLike | None = None,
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
            prompt_lengths: [...], the position at which each prompt ends, in this call or in a
                later one. Its last 128 rows keep every key, as in a `Llama`'s prefill.
            head_thetas, head_budgets, lookahead: As in `anchor_attention`.
            attend_with: Replaces the attention itself. It is called as `anchor_attention` is, with
                the rotated query and key, the value, `q_offset` and `key_value_seq_lengths`; and
                with `segment_ids`, `lookahead` and the module's settings, if they are not None.
        """
        self._check_inputs(inputs_q)
        route = routes.Route(
            config=self.config,
            implementation=self.implementation,
            product_dtype=self._product_dtype,
            decode=decode,
            head_thetas=head_thetas,
            head_budgets=head_budgets,
            lookahead=lookahead,
            attend_with=attend_with,
            aligns_segments=self._restarts_segments,
            wants_density=_is_captured(self) and attend_with is None,
        )
        route.check(has_cache=cache is not None, has_ends=prompt_lengths is not None)

        # Place the rows.
        rows = placing.checked_rows(
            inputs_q.shape[:-1],
            cache,
            axis=None if decode else self._axis,
            seq_lengths=seq_lengths,
            q_offset=q_offset,
            total_lengths=total_lengths,
            prompt_lengths=prompt_lengths,
            segment_ids=segment_ids,
        )
        x = inputs_q if inputs_q.ndim == 3 else inputs_q.reshape(-1, *inputs_q.shape[-2:])
        if seq_lengths is not None:
            # cuDNN needs finite padding, and so do the gradients of the projections' weights.
            x = jnp.where(rows.is_real[..., None], x, 0)

        # Project and rotate. On a mesh, every device needs all the keys and values.
        extents = rows.extents()
        query, key, value = self._project(x)  # [B, T, N, D], and twice [B, T, K, D].
        positions = rows.positions - extents.firsts if self._restarts_segments else rows.positions
        query, key = self._rotate(query, key, positions, extents)
        checks.check_arrays(query, key, value)
        key = shares.joined(key, rows.axis)
        value = shares.joined(value, rows.axis)

        # Write to the cache.
        stored = None
        if cache is not None:
            stored = placing.store(cache, layer, rows, key, value, self._axis)
            if total_lengths is None:
                stored = self._with_rotation_checked(stored, rows, extents)

        # Attend.
        mask = rows.mask(checks.checked_window(self.local_window_size))
        sink_logits = None if self.sink_logits is None else self.sink_logits[...]
        scoring = checks.checked_scoring(query, None, self.logits_soft_cap, sink_logits)
        call = routes.Call(query, key, value, mask, scoring, rows.ends)
        out, density = route.attend(call, stored)  # [B, T, N, D]
        if seq_lengths is not None and (self.config is None or decode):
            out = jnp.where(rows.is_real[..., None, None], out, 0)  # As the sparse op leaves them.
        if route.wants_density:
            if density is None:  # Nothing was dropped.
                density = jnp.ones((len(out), out.shape[2]), jnp.float32)
            self.sow(nnx.Intermediate, "density", density.reshape(*inputs_q.shape[:-2], -1))

        # Project back.
        y = self.out(out.reshape(*x.shape[:2], -1) if self.in_features is None else out)
        if stored is not None:  # A traced call cannot be refused, but must not look right.
            y = jnp.where(stored.fits[:, None, None], y, jnp.nan)
        y = y.reshape(*inputs_q.shape[:-1], -1)
        return y if stored is None else (y, stored.cache)

    def _check_inputs(self, inputs_q: jax.Array) -> None:
        shape = inputs_q.shape
        if len(shape) < 2 or 0 in shape or self.in_features not in (None, shape[-1]):
            raise ValueError(
                f"inputs_q must be [..., length, {self.in_features or 'features'}], "
                f"none of them 0, got {shape}"
            )

    def _param_dtype(self) -> DTypeLike:
        of_projections = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("sink_logits")))
        params = jax.tree.leaves(nnx.state(self, of_projections))
        return params[0].dtype if params else jnp.float32

    def _rope(self) -> Rope | None:
        if self.rope_theta is None:
            return None
        given = dict(self._scaling) | {"rope_theta": float(self.rope_theta)}
        return Rope.from_parameters(given, self.head_dim)

    def _project(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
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
        return query, key, value

    def _rotate(
        self, query: jax.Array, key: jax.Array, positions: jax.Array, extents: long_rope.Extents
    ) -> tuple[jax.Array, jax.Array]:
        if (embedding := self._rope()) is None:
            return query, key
        # Without the barrier, XLA would compute the sines again for every head.
        cos, sin = jax.lax.optimization_barrier(embedding.tables(positions, extents.lengths))
        return rotary.rotate(query, cos, sin), rotary.rotate(key, cos, sin)

    def _with_rotation_checked(
        self, stored: placing.Stored, rows: placing.Rows, extents: long_rope.Extents
    ) -> placing.Stored:
        """A sequence that passes LongRoPE's switch no longer fits its cached keys."""
        embedding = self._rope()
        if embedding is None or embedding.switch is None:
            return stored
        holds = long_rope.keeps_rotation(extents, rows.start, embedding.switch)
        return stored._replace(fits=stored.fits & holds)


def _is_captured(module: nnx.Module) -> bool:
    """Whether `nnx.capture` is listening. Outside it, `sow` would add to the module's state."""
    return hasattr(module, "__captures__")
