"""One pass over the layers, scanned so that compile time does not grow with depth."""

import functools
import math
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from anchor_jax.core.cache import KVCache
from anchor_jax.core.mask import Mask
from anchor_jax.models import parallel
from anchor_jax.models.calibration import Calibration
from anchor_jax.models.decoder import layers, long_rope
from anchor_jax.models.decoder.parts import Linear, project
from anchor_jax.models.decoder.strategy import Strategy, sparse

if TYPE_CHECKING:
    from anchor_jax.models.decoder.llama import Llama

# From position 0; after what the cache holds; or that, densely, for a few rows.
type Mode = Literal["start", "continue", "decode"]


class Pass(NamedTuple):
    hidden: jax.Array  # [B, T, hidden], before the final norm.
    cache: KVCache | None
    records: Any  # The strategy's, stacked over the layers.


def forward(
    model: "Llama",
    tokens: jax.Array,
    counts: jax.Array,
    cache: KVCache | None = None,
    *,
    mode: Mode = "start",
    strategy: Strategy | None = None,
    recompute: bool = False,
    totals: jax.Array | None = None,
    last_only: bool = False,
) -> Pass:
    """Runs the first `counts` [B] of `tokens` [B, T], and puts them in `cache` if there is one.

    With `recompute`, a gradient keeps only each layer's input. `totals` [B] is how long the
    sequences will be, if later passes go on with them. With `last_only`, the hidden states are
    [B, hidden], of each sequence's last token.
    """
    if strategy is None and isinstance(model.attention, Calibration) and mode != "decode":
        strategy = sparse(model)
    axis = parallel.axis_of(model.mesh)
    cache_specs = None if cache is None else parallel.cache_specs(axis)
    by_head: Any = jax.P(None, None, axis)
    whole: Any = jax.P()
    model_specs = jax.tree.map(
        lambda x: x.specs() if isinstance(x, Linear) else whole,
        model,
        is_leaf=lambda x: isinstance(x, Linear),
    )
    attend, per_layer = strategy or (None, None)
    per_layer = parallel.split(per_layer, model.mesh, by_head)
    return parallel.on_shards(
        functools.partial(_on_one_device, mode=mode, recompute=recompute, last_only=last_only),
        model.mesh,
        (model_specs, whole, whole, whole, cache_specs, whole, by_head),
        Pass(whole, cache_specs, by_head),
    )(model, tokens, counts, totals, cache, attend and _as_pytree(attend), per_layer)


def _as_pytree(function: Any) -> Any:
    is_one = isinstance(function, jax.tree_util.Partial)
    return function if is_one else jax.tree_util.Partial(function)


def logits_of(model: "Llama", hidden: jax.Array) -> jax.Array:
    """float32 [..., vocab], from a pass's hidden states."""
    head = model.embed_tokens if model.lm_head is None else model.lm_head
    return project(model.norm(hidden), head[...].astype(hidden.dtype), jnp.float32)


def _on_one_device(
    model: "Llama",
    tokens: jax.Array,
    counts: jax.Array,
    totals: jax.Array | None,
    cache: KVCache | None,
    attend: Any,
    per_layer: Any,
    *,
    mode: Mode,
    recompute: bool,
    last_only: bool,
) -> Pass:
    def one_layer(carry: tuple[jax.Array, Any], scanned: Any) -> tuple[Any, Any]:
        (x, cache), (number, layer, given), records = carry, scanned, []

        def recorded(
            *arrays: jax.Array,
            q_offset: Any,
            key_value_seq_lengths: Any,
            local_window_size: Any = None,
        ) -> Any:
            mask = Mask(q_offset, key_value_seq_lengths, None, local_window_size)
            out, record = attend(*arrays, mask, given)
            records.append(record)
            return out

        x, cache = layer(
            x,
            cache=cache,
            layer=number,
            seq_lengths=counts,
            q_offset=0 if mode == "start" else None,
            total_lengths=totals,
            decode=mode == "decode",
            attend_with=attend and recorded,
        )
        return (x, cache), records[0] if records else None

    # An id outside the vocabulary, which a traced call cannot refuse, becomes NaN.
    config, is_real = model.config, jnp.arange(tokens.shape[1]) < counts[:, None]
    x = model.embed_tokens[...].at[jnp.where(is_real, tokens, 0)]
    x = x.get(mode="fill", wrap_negative_indices=False)
    if config.family.scales_embeddings:
        x *= jnp.asarray(math.sqrt(config.hidden_size), x.dtype)
    if cache is not None and config.rope.switch is not None:
        start = 0 * counts if mode == "start" else cache.lengths
        totals = start + counts if totals is None else totals
        cache, is_valid = long_rope.noted(cache, config.rope.switch, tokens, start, counts, totals)
        x = jnp.where(is_valid[:, None, None], x, jnp.nan)
    # The whole cache is carried, not scanned over, so that XLA updates it in place.
    body = jax.checkpoint(one_layer) if recompute else one_layer
    (x, cache), records = layers.scan(config, model.layers, body, (x, cache), per_layer)
    return Pass(x[jnp.arange(len(x)), counts - 1] if last_only else x, cache, records)
