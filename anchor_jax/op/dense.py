"""Dense causal attention, the best that the platform has, with no T x T array."""

import functools
import math
from typing import Any, NamedTuple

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
from anchor_jax.op import deferred, quarantine
from anchor_jax.op.attention import attend
from anchor_jax.op.decoding import finished
from anchor_jax.pallas_kernels.blocks import BLOCK, pad_to
from anchor_jax.selection.config import AnchorConfig

EVERYTHING = AnchorConfig(rule="mean", theta=math.inf)
# Up to this many rows, the sparse op's thread blocks are too few for a GPU, so the keys are split.
FEW_ROWS = 2 * BLOCK
_ROWS, _PAIRS = 512, 512 * 512  # For each head, in one step.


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
    is_plain = mask.is_plain and scoring.is_plain
    is_split = mask.axis or any(jax.typeof(query).sharding.spec)  # The op knows how to follow.
    if is_split or not (is_plain or query.shape[1] <= FEW_ROWS):
        return _everything(query, *_of_layer(key, value, layer), mask, scoring, implementation)

    def ours(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        return deferred.call(_by_choice, implementation, query, key, value, mask, scoring, layer)[0]

    # cuDNN's causal mask cannot take an offset.
    is_square = mask.starts_at_zero and layer is None and query.shape[1] == key.shape[1]
    if is_plain and is_square and has_cudnn(query.dtype, query.shape[-1]):
        return lax.platform_dependent(query, key, value, cuda=cudnn_attention, default=ours)
    return ours(query, key, value)


def has_cudnn(dtype: DTypeLike, head_dim: int) -> bool:
    """JAX's cuDNN attention asks the host's GPU while it is traced, so this does too."""
    major = backends.Target.here().major or 0
    fits = dtype != jnp.float32 and head_dim % 8 == 0 and head_dim <= (256 if major >= 9 else 128)
    return fits and major >= 8


def cudnn_attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")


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
    return _tiled(query, key, value, start=jnp.asarray(mask.start), stop=mask.stop)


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
    """The sparse op, told to keep every key."""
    options: Any = {"scoring": scoring, "implementation": implementation, "lookahead": True}
    return attend(query, key, value, mask, EVERYTHING, **options).out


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
    query: jax.Array, key: jax.Array, value: jax.Array, *, start: jax.Array, stop: jax.Array
) -> jax.Array:
    """Plain XLA, with a gradient."""
    batch_size, length, heads, head_dim = query.shape
    kv_heads = key.shape[2]
    # One KV head of one sequence at a time, unless all of them together are small.
    together = length * key.shape[1] <= _PAIRS
    problems = (
        query.reshape(batch_size, length, kv_heads, -1, head_dim).transpose(0, 2, 3, 1, 4),
        key.swapaxes(1, 2),
        value.swapaxes(1, 2),
        *(jnp.broadcast_to(x[:, None], (batch_size, kv_heads)) for x in (start, stop)),
    )
    problems = tuple(lax.collapse(x, 0, 2) for x in problems)
    out = jax.vmap(_one_head)(*problems) if together else lax.map(lambda x: _one_head(*x), problems)
    return out.reshape(batch_size, heads, length, head_dim).swapaxes(1, 2)


def _one_head(
    query: jax.Array, key: jax.Array, value: jax.Array, start: jax.Array, stop: jax.Array
) -> jax.Array:
    """Queries [heads, T, D] over keys [S, D], by tiles, less those above the diagonal."""
    shared, length, head_dim = query.shape
    height = length if length * len(key) <= _PAIRS else min(_ROWS, length)
    width, strips = min(_PAIRS // height, len(key)), ceil_div(length, height)
    query = pad_to(query, 1, strips * height)

    def one_strip(first: jax.Array) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(query, first, height, 1).astype(jnp.float32)
        rows, position = rows.reshape(-1, head_dim) / math.sqrt(head_dim), start + first

        def add(state: Softmax, low: jax.Array, masked: bool) -> Softmax:
            at = jnp.minimum(low, len(key) - width)  # The last tile overlaps the one before.
            keys, values = (lax.dynamic_slice_in_dim(x, at, width) for x in (key, value))
            scores = query_scores(rows, keys, 1 / math.sqrt(head_dim))
            if masked:
                ids = at + jnp.arange(width)
                last = jnp.minimum(position + jnp.tile(jnp.arange(height), shared), stop - 1)
                scores = jnp.where((ids >= low) & (ids <= last[:, None]), scores, -jnp.inf)
                values = jnp.where(ids[:, None] < stop, values, 0)
            return state.add(scores, values)

        def visit(state: Softmax, low: jax.Array) -> tuple[Softmax, None]:
            is_needed = (low < position + height) & (low < stop) & (position < stop)
            needed = is_needed * (1 + (low + width > position))
            # A GPU would wait for the host at each branch, so there every tile is masked instead.
            kind = lax.platform_dependent(
                cpu=lambda: needed, default=lambda: jnp.full_like(needed, 2)
            )
            cases = [functools.partial(add, masked=masked) for masked in (False, True)]
            return lax.switch(kind, [lambda state, _: state, *cases], state, low), None

        if width == len(key):
            state = add(Softmax.empty(rows), jnp.int32(0), masked=True)
        else:
            state, _ = lax.scan(visit, Softmax.empty(rows), jnp.arange(0, len(key), width))
        # A strip of padding has seen no key. Keep its 0 / 0 out of the gradient.
        out = state._replace(total=jnp.where(position < stop, state.total, 1)).out
        return out.reshape(shared, height, head_dim).astype(query.dtype)

    out = lax.map(one_strip, jnp.arange(strips) * height)
    return lax.collapse(out.swapaxes(0, 1), 1, 3)[:, :length]
