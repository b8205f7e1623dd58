"""One pass over the layers, scanned so that compile time does not grow with depth."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.core.mask import Mask
from anchor_jax.models import parallel
from anchor_jax.models.calibration import Calibration
from anchor_jax.models.decoder import layers, long_rope
from anchor_jax.models.decoder.model import Decoder
from anchor_jax.models.decoder.parts import Linear, project, scaled
from anchor_jax.models.decoder.strategy import Strategy, sparse

# From position 0; after what the cache holds; or that, densely, for a few rows.
type Mode = Literal["start", "continue", "decode"]


class Pass(NamedTuple):
    hidden: jax.Array  # [B, T, hidden], before the final norm.
    cache: KVCache | None
    records: Any  # The strategy's, stacked over the layers.


def forward(
    model: Decoder,
    tokens: jax.Array,
    counts: jax.Array,
    cache: KVCache | None = None,
    *,
    mode: Mode = "start",
    strategy: Strategy | None = None,
    recompute: bool = False,
    totals: jax.Array | None = None,
    last_only: bool = False,
    lookahead: bool = False,
) -> Pass:
    """Runs the first `counts` [B] of `tokens` [B, T], and puts them in `cache` if there is one.

    With `recompute`, a gradient keeps only each layer's input. `totals` [B] is how long the
    sequences will be, if later passes go on with them. With `last_only`, the hidden states are
    [B, hidden], of each sequence's last token. `lookahead` is for the model's own attention, and
    not for a `strategy`.
    """
    if strategy is None and isinstance(model.attention, Calibration) and mode != "decode":
        strategy = sparse(model, lookahead=lookahead)
    axis = parallel.axis_of(model.mesh)
    cache_specs = None if cache is None else parallel.cache_specs(model.mesh)
    by_head: Any = jax.P(None, None, axis)
    whole: Any = jax.P()
    model_specs = jax.tree.map(
        lambda x: x.specs() if isinstance(x, Linear) else whole,
        model,
        is_leaf=lambda x: isinstance(x, Linear),
    )
    attend, per_layer, takes_shares = strategy or (None, None, False)
    per_layer = parallel.split(per_layer, model.mesh, by_head)
    return parallel.on_shards(
        functools.partial(
            _on_one_device,
            mode=mode,
            recompute=recompute,
            last_only=last_only,
            takes_shares=takes_shares,
            lookahead=lookahead,
        ),
        model.mesh,
        (model_specs, whole, whole, whole, cache_specs, whole, by_head),
        Pass(whole, cache_specs, whole if jax.process_count() > 1 else by_head),
    )(model, tokens, counts, totals, cache, attend and _as_pytree(attend), per_layer)


def _as_pytree(function: Any) -> Any:
    is_one = isinstance(function, jax.tree_util.Partial)
    return function if is_one else jax.tree_util.Partial(function)


def logits_of(model: Decoder, hidden: jax.Array) -> jax.Array:
    """float32 [..., vocab], from a pass's hidden states."""
    head = model.embed_tokens if model.lm_head is None else model.lm_head
    logits = project(model.norm(hidden), head[...].astype(hidden.dtype), jnp.float32)
    return scaled(logits, 1 / (model.config.logits_scaling or 1))


def _on_one_device(
    model: Decoder,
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
    takes_shares: bool,
    lookahead: bool,
) -> Pass:
    config, length = model.config, tokens.shape[1]
    axis = None if mode == "decode" else parallel.sequence_axis(model.mesh)

    def one_layer(carry: tuple[jax.Array, Any], scanned: Any) -> tuple[Any, Any]:
        (x, cache), (number, layer, given), records = carry, scanned, []
        if model._is_rounding:
            layer = layer.multiplying_in(jnp.bfloat16)

        def recorded(
            *arrays: jax.Array,
            q_offset: Any,
            key_value_seq_lengths: Any,
            local_window_size: Any = None,
        ) -> Any:
            mask = Mask(q_offset, key_value_seq_lengths, None, local_window_size)
            if axis is None or takes_shares:
                out, record = attend(*arrays, dataclasses.replace(mask, axis=axis), given)
            else:
                keys = (x[:, :length] if mode == "start" else x for x in arrays[1:])
                out, record = attend(
                    parallel.all_shares(arrays[0], axis, length), *keys, mask, given
                )
                out = parallel.own_share(out, axis)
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
            lookahead=None if attend else lookahead,
            attend_with=attend and recorded,
        )
        return (x, cache), records[0] if records else None

    # An id outside the vocabulary, which a traced call cannot refuse, becomes NaN.
    is_real = jnp.arange(length) < counts[:, None]
    x = model.embed_tokens[...].at[parallel.own_share(jnp.where(is_real, tokens, 0), axis)]
    x = x.get(mode="fill", wrap_negative_indices=False)
    if config.family.scales_embeddings:
        x *= jnp.asarray(math.sqrt(config.hidden_size), x.dtype)
    x = scaled(x, config.embedding_multiplier or 1)
    if cache is not None and config.rope.switch is not None:
        start = 0 * counts if mode == "start" else cache.lengths
        totals = start + counts if totals is None else totals
        cache, is_valid = long_rope.noted(cache, config.rope.switch, tokens, start, counts, totals)
        x = jnp.where(is_valid[:, None, None], x, jnp.nan)
    # The whole cache is carried, not scanned over, so that XLA updates it in place.
    body = jax.checkpoint(one_layer) if recompute else one_layer
    (x, cache), records = layers.scan(config, model.layers, body, (x, cache), per_layer)
    if jax.process_count() > 1 and (heads := parallel.axis_of(model.mesh)):
        records = jax.lax.all_gather(records, heads, axis=2, tiled=True)  # For every host to read.
    if last_only:
        return Pass(parallel.rows_of(x, counts[:, None] - 1, axis)[:, 0], cache, records)
    return Pass(parallel.all_shares(x, axis, length), cache, records)
