"""Dense causal attention, the best that the platform has, with no T x T array."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from anchor_jax import backends
from anchor_jax.backends.tasks import Attended, FewRows
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import Softmax, query_scores
from anchor_jax.core.scoring import Scoring
from anchor_jax.op import deferred, head_sizes, quarantine, traced_window
from anchor_jax.op.sparse import attend_to_all
from anchor_jax.pallas_kernels.blocks import BLOCK, pad_to
from anchor_jax.selection.config import AnchorConfig

EVERYTHING = AnchorConfig(rule="mean", theta=math.inf)
# Up to this many rows, the sparse op's thread blocks are too few for a GPU, so the keys are split.
FEW_ROWS = 2 * BLOCK
_TILE_ROWS = 512
_TILE_PAIRS = 512 * 512  # Of rows and keys, for each head.

type _Pullback = Callable[[jax.Array], tuple[object, ...]]  # As `jax.vjp` returns it.


def dense_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    implementation: backends.Implementation = None,
    scoring: Scoring | None = None,
    layer: jax.Array | int | None = None,
) -> jax.Array:
    """Rows that are not real hold anything.

    If the rows start at 0 and are as many as the keys, padding must be finite. Else none is read.
    With a `layer`, `key` and `value` are a whole cache's, which a few rows can read in place.
    """
    scoring = scoring or Scoring.usual(query.shape[-1])
    value_dim = value.shape[-1]
    query, key, value = head_sizes.equalised(query, key, value, implementation)

    def attend_under(mask: Mask) -> jax.Array:
        is_plain = mask.is_plain and scoring.is_plain
        is_split = mask.axis or any(jax.typeof(query).sharding.spec)  # The op knows how to follow.
        if is_split or not (is_plain or query.shape[1] <= FEW_ROWS):
            return _everything(query, *_of_layer(key, value, layer), mask, scoring, implementation)

        def ours(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
            is_one_tile = query.shape[1] * key.shape[-3] <= _TILE_PAIRS
            call = _on_target if is_one_tile else _with_gradient_by_tiles
            return call(implementation, query, key, value, mask, scoring, layer)

        if layer is None and _suits_cudnn(query, key, mask, scoring):
            cudnn = functools.partial(cudnn_attention, scale=scoring.scale)
            return lax.platform_dependent(query, key, value, cuda=cudnn, default=ours)
        return ours(query, key, value)

    return head_sizes.trimmed(traced_window.decided(attend_under, mask), value_dim)


def dense_with_padding(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    scoring: Scoring,
    implementation: backends.Implementation,
) -> jax.Array:
    """`anchor_attention(config=None)`, which keeps all the promises of the sparse op.

    Padding reaches nothing and comes out as zeros, a named backend serves or raises, and the memory
    of a gradient grows only with the length. The sparse op itself serves all but two cases.
    """
    if implementation is None and query.shape[1] <= FEW_ROWS:
        return _few_with_padding(query, key, value, mask, scoring)
    if implementation is None and _suits_cudnn(query, key, mask, scoring):
        query, key, value = (_real_rows(x, mask) for x in (query, key, value))
        return _real_rows(dense_attention(query, key, value, mask, scoring=scoring), mask)
    return _everything(query, key, value, mask, scoring, implementation)


def has_cudnn(dtype: DTypeLike, head_dim: int) -> bool:
    """JAX's cuDNN attention asks the host's GPU while it is traced, so this does too."""
    major = backends.Target.here().major or 0
    fits = dtype != jnp.float32 and head_dim % 8 == 0 and head_dim <= (256 if major >= 9 else 128)
    return fits and major >= 8


def cudnn_attention(
    query: jax.Array, key: jax.Array, value: jax.Array, scale: float | None = None
) -> jax.Array:
    return jax.nn.dot_product_attention(
        query, key, value, scale=scale, is_causal=True, implementation="cudnn"
    )


def _suits_cudnn(query: jax.Array, key: jax.Array, mask: Mask, scoring: Scoring) -> bool:
    # Its causal mask cannot take an offset.
    is_square = mask.starts_at_zero and query.shape[1] == key.shape[1]
    is_plain = mask.is_plain and scoring.is_plain
    return is_plain and is_square and has_cudnn(query.dtype, query.shape[-1])


@jax.jit
def _few_with_padding(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, scoring: Scoring
) -> jax.Array:
    out = dense_attention(_real_rows(query, mask), key, value, mask, scoring=scoring)
    return _real_rows(out, mask)


def _real_rows(x: jax.Array, mask: Mask) -> jax.Array:
    """[B, T, heads, D], with zeros in the other rows."""
    return jnp.where(mask.is_real(mask.positions(x.shape[1]))[..., None, None], x, 0)


def finished(state: Softmax, scoring: Scoring, dtype: DTypeLike) -> jax.Array:
    """The output. A row that saw no key is zeros."""
    state = state._replace(total=jnp.where(state.total == 0, 1, state.total))
    return scoring.with_sink_logits(state.out, state.lse)[0].astype(dtype)


def _on_target(
    implementation: backends.Implementation, query: jax.Array, *rest: object
) -> jax.Array:
    """Takes what `_by_choice` does."""
    return deferred.call(_by_choice, implementation, query, *rest)[0]


def _forward(
    implementation: backends.Implementation,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    scoring: Scoring,
    layer: jax.Array | int | None,
) -> tuple[jax.Array, _Pullback]:
    def of(query: jax.Array, key: jax.Array, value: jax.Array, scoring: Scoring) -> jax.Array:
        return _everything(query, *_of_layer(key, value, layer), mask, scoring, implementation)

    return jax.vjp(of, query, key, value, scoring)


def _backward(
    _: backends.Implementation, pullback: _Pullback, d_out: jax.Array
) -> tuple[object, ...]:
    d_query, d_key, d_value, d_scoring = pullback(d_out)
    return d_query, d_key, d_value, None, d_scoring, None


# JAX's own gradient of the loops would keep every score. The sparse op's finds each tile's again.
_with_gradient_by_tiles = jax.custom_vjp(_on_target, nondiff_argnums=(0,))
_with_gradient_by_tiles.defvjp(_forward, _backward)


def _by_choice(
    choice: deferred.Choice,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    scoring: Scoring,
    layer: jax.Array | int | None,
) -> jax.Array:
    if query.shape[1] <= FEW_ROWS and choice.direct.has_kernels:
        return _few_rows(choice.direct, query, key, value, mask, scoring, layer)
    key, value = _of_layer(key, value, layer)
    is_plain = mask.is_plain and scoring.is_plain
    if not is_plain or (query.shape[1] >= BLOCK and choice.backend.has_kernels):
        return _everything(query, key, value, mask, scoring, choice.implementation)
    return _tiled(query, key, value, jnp.asarray(mask.start), mask.stop, scoring.scale)


def _of_layer(
    key: jax.Array, value: jax.Array, layer: jax.Array | int | None
) -> tuple[jax.Array, jax.Array]:
    return (key, value) if layer is None else (key[layer], value[layer])


def _everything(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    scoring: Scoring,
    implementation: backends.Implementation,
) -> jax.Array:
    """The sparse op, with every key for a stripe."""
    return attend_to_all(query, key, value, mask, scoring, implementation).out


def _few_rows(
    backend: backends.Backend,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    scoring: Scoring,
    layer: jax.Array | int | None,
) -> jax.Array:
    if layer is not None and mask.segments is None:
        task = FewRows(query, key, value, mask, layer)
        return finished(backend.attend_few(task, scoring), scoring, query.dtype)
    given = _Operands(query, *_of_layer(key, value, layer), mask)
    clean = quarantine.cleaned(given)
    task = FewRows(clean.query, clean.key[None], clean.value[None], mask, layer=0)
    state = backend.attend_few(task, scoring)
    attended = Attended(finished(state, scoring, query.dtype), state.lse, None)  # type: ignore[arg-type]
    return quarantine.spoilt(given, attended).out  # type: ignore[arg-type]


class _Operands(NamedTuple):
    """What `quarantine` reads of a task."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    mask: Mask


def _tiled(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    start: jax.Array,
    stop: jax.Array,
    scale: float,
) -> jax.Array:
    """Plain XLA. The real rows are at `[start, stop)`, each [B]."""
    batch_size, length, heads, head_dim = query.shape
    keys, kv_heads = key.shape[1:3]
    query = query.reshape(batch_size, length, kv_heads, -1, head_dim)
    by_kv_head = (
        jnp.moveaxis(query, 1, 3),  # [B, K, N / K, T, D]
        key.swapaxes(1, 2),  # [B, K, S, D]
        value.swapaxes(1, 2),
        jnp.broadcast_to(start[:, None], (batch_size, kv_heads)),
        jnp.broadcast_to(stop[:, None], (batch_size, kv_heads)),
    )
    problems = [lax.collapse(x, 0, 2) for x in by_kv_head]  # Each starts with [B * K].
    one_head = functools.partial(_one_head, scale=scale)
    # One KV head of one sequence at a time, unless all of them together are small.
    if length * keys <= _TILE_PAIRS:
        out = jax.vmap(one_head)(*problems)
    else:
        out = lax.map(lambda problem: one_head(*problem), problems)
    return out.reshape(batch_size, heads, length, head_dim).swapaxes(1, 2)


def _one_head(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    start: jax.Array,
    stop: jax.Array,
    scale: float,
) -> jax.Array:
    """Queries [N / K, T, D] over keys [S, D], by tiles, less those above the diagonal."""
    heads, length, head_dim = query.shape
    height = length if length * len(key) <= _TILE_PAIRS else min(_TILE_ROWS, length)
    width = min(_TILE_PAIRS // height, len(key))
    strips = ceil_div(length, height)
    query = pad_to(query, 1, strips * height)
    temperature = 1 / scale

    def one_strip(first_row: jax.Array) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(query, first_row, height, 1).astype(jnp.float32)
        rows = rows.reshape(-1, head_dim) / temperature  # [heads * height, D]
        position = start + first_row  # From an index of the array to a place in the sequence.

        def add(state: Softmax, low: jax.Array, masked: bool) -> Softmax:
            """Takes in the tile of keys from `low` on."""
            at = jnp.minimum(low, len(key) - width)  # The last tile overlaps the one before.
            keys, values = (lax.dynamic_slice_in_dim(x, at, width) for x in (key, value))
            if not masked:
                return state.add(query_scores(rows, keys, scale), values)
            ids = at + jnp.arange(width)
            # A weight of 0 would not cancel a NaN in the padding, nor would its gradient.
            keys, values = (jnp.where(ids[:, None] < stop, x, 0) for x in (keys, values))
            last = jnp.minimum(position + jnp.tile(jnp.arange(height), heads), stop - 1)
            is_visible = (ids >= low) & (ids <= last[:, None])  # [heads * height, width]
            scores = jnp.where(is_visible, query_scores(rows, keys, scale), -jnp.inf)
            return state.add(scores, values)

        def visit(state: Softmax, low: jax.Array) -> tuple[Softmax, None]:
            cases: list[Callable[[Softmax, jax.Array], Softmax]] = [
                lambda state, _: state,
                functools.partial(add, masked=False),
                functools.partial(add, masked=True),
            ]
            is_needed = (low < position + height) & (low < stop) & (position < stop)
            is_on_diagonal = low + width > position
            cheapest = is_needed * (1 + is_on_diagonal)
            # A GPU would wait for the host at each branch, so there every tile is masked instead.
            case = lax.platform_dependent(
                cpu=lambda: cheapest, default=lambda: jnp.full_like(cheapest, 2)
            )
            return lax.switch(case, cases, state, low), None

        if width == len(key):
            state = add(Softmax.empty(rows), jnp.int32(0), masked=True)
        else:
            state, _ = lax.scan(visit, Softmax.empty(rows), jnp.arange(0, len(key), width))
        # A strip of padding has seen no key. Keep its 0 / 0 out of the gradient.
        out = state._replace(total=jnp.where(position < stop, state.total, 1)).out
        return out.reshape(heads, height, head_dim).astype(query.dtype)

    out = lax.map(one_strip, jnp.arange(strips) * height)  # [strips, heads, height, D]
    return lax.collapse(out.swapaxes(0, 1), 1, 3)[:, :length]
