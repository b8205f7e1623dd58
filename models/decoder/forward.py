"""One pass over the layers, scanned so that compile time does not grow with depth."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.core.mask import Integers
from anchor_jax.models import parallel
from anchor_jax.models.calibration import Calibration
from anchor_jax.models.decoder import layers, long_rope
from anchor_jax.models.decoder.layers import Layers, Stream
from anchor_jax.models.decoder.model import Decoder, has_budgets, limits_of
from anchor_jax.models.decoder.parts import Linear, project, scaled
from anchor_jax.models.decoder.recompute import recomputed
from anchor_jax.models.decoder.strategy import Attend, Replacement, Strategy
from anchor_jax.nn import shares
from anchor_jax.pallas_kernels.blocks import pad_to

# From position 0; after what the cache holds; or that, densely, for a few rows.
type Mode = Literal["start", "continue", "decode"]

_WHOLE = jax.P()


class Pass(NamedTuple):
    hidden: jax.Array  # [B, T, hidden], before the final norm.
    cache: KVCache | None
    # What the layers reported, stacked: their densities [L, B, N], a strategy's records, or None.
    records: Any


class Batch(NamedTuple):
    """`forward`'s arguments of these names. A device has whole sequences of them."""

    tokens: jax.Array
    counts: jax.Array
    totals: jax.Array | None
    ends: jax.Array | None
    segment_ids: jax.Array | None  # [B, T], in a pass with no cache and no strategy.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """`forward`'s arguments that are known when tracing."""

    mode: Mode = "start"
    lookahead: bool
    densities: bool = False
    recompute: bool
    last_only: bool = False


def forward(
    model: Decoder,
    tokens: Integers,
    counts: Integers,
    cache: KVCache | None = None,
    *,
    mode: Mode = "start",
    totals: Integers | None = None,
    ends: Integers | None = None,
    limit: ArrayLike | None = None,
    lookahead: bool = False,
    densities: bool = False,
    strategy: Strategy | None = None,
    recompute: bool = False,
    last_only: bool = False,
) -> Pass:
    """Runs the first `counts` [B] of `tokens` [B, T], and puts them in `cache` if there is one.

    Args:
        totals: [B], for LongRoPE: how long the sequences will be, if later passes go on with them.
        ends: [B], where the prompts end, in this pass or a later one. Their last block is dense.
        limit: A scalar or [L, N], in place of the model's theta or budgets. It may be traced.
        lookahead: As in `anchor_attention`.
        densities: Records each head's density.
        strategy: Replaces the model's own attention, which the four arguments above are for.
        recompute: A gradient runs each layer again, and so keeps little of it.
        last_only: The hidden states are [B, hidden], of each sequence's last token.
    """
    # What each layer is given, [L, B or 1, N, ...]: a strategy's own, or the heads' limits.
    per_layer: object = None
    attend = None
    if strategy is not None:
        attend = _as_pytree(strategy.attend)
        per_layer = strategy.per_layer
    elif mode != "decode":
        per_layer = limits_by_head(model, limit)

    options = Options(
        mode=mode,
        lookahead=lookahead,
        densities=densities,
        recompute=recompute,
        last_only=last_only,
    )
    # A strategy's own arrays may be by sequence, so every device gives it the whole batch.
    batch_axis = parallel.batch_axis(model.mesh, len(tokens)) if strategy is None else None
    by_sequence = jax.P(batch_axis)
    by_head = jax.P(None, None, parallel.axis_of(model.mesh))
    cache_in = cache_out = None
    if cache is not None:
        cache_out = parallel.cache_specs(model.mesh, len(tokens) if batch_axis else 1)
        cache_in = _with_small_parts(cache_out, lambda _: by_sequence)
    run = parallel.on_shards(
        functools.partial(_on_one_device, options, batch_axis),
        model.mesh,
        in_specs=(specs_of(model), by_sequence, cache_in, _WHOLE, by_head),
        out_specs=Pass._make((_WHOLE, cache_out, by_head if _is_one_host() else _WHOLE)),
    )
    batch = Batch._make((tokens, counts, totals, ends, None))
    return run(model, batch, cache, attend, per_layer)


def logits_of(model: Decoder, hidden: jax.Array) -> jax.Array:
    """float32 [..., V], from a pass's hidden states."""
    logits = project(model.norm(hidden), model._head.astype(hidden.dtype), jnp.float32)
    return scaled(logits, model._logits_gain)


def _on_one_device(
    options: Options,
    batch_axis: str | None,
    model: Decoder,
    batch: Batch,
    cache: KVCache | None,
    attend: Attend | None,
    per_layer: object,
) -> Pass:
    """`through_layers`, and then every device gets all the hidden states."""
    x, cache, records = through_layers(options, model, batch, cache, attend, per_layer)

    heads_axis = parallel.axis_of(model.mesh)
    if heads_axis is not None and not _is_one_host():  # For every host to read.
        records = jax.lax.all_gather(records, heads_axis, axis=2, tiled=True)
    axis = _rows_axis(model, options.mode)
    if options.last_only:
        last_rows = batch.counts[:, None] - 1  # [B, 1]
        x = shares.take(x, last_rows, axis)[:, 0]
    else:
        x = shares.joined(x, axis, batch.tokens.shape[1])
    if batch_axis is None:
        return Pass(x, cache, records)

    of_all = functools.partial(jax.lax.all_gather, axis_name=batch_axis, tiled=True)
    cache = None if cache is None else _with_small_parts(cache, of_all)
    return Pass(of_all(x), cache, of_all(records, axis=1))


def _with_small_parts(cache: KVCache, change: Callable[[Any], Any]) -> KVCache:
    """Changes what is [B, ...]. Between passes, every device has that whole."""
    return dataclasses.replace(
        cache, lengths=change(cache.lengths), _history=change(cache._history)
    )


def through_layers(
    options: Options,
    model: Decoder,
    batch: Batch,
    cache: KVCache | None = None,
    attend: Attend | None = None,
    per_layer: object = None,
) -> Pass:
    """On a mesh, the arguments are this device's pieces, and the hidden states its share."""
    axis = _rows_axis(model, options.mode)
    x = embedded(model, batch, axis)  # [B, T, hidden]
    if batch.segment_ids is not None:  # The rows were padded so that the shares are equal.
        length = x.shape[1] * shares.count(axis)
        batch = batch._replace(segment_ids=pad_to(batch.segment_ids, 1, length))

    switch = model.config.rope.switch
    if cache is not None and switch is not None:
        start = 0 * batch.counts if options.mode == "start" else cache.lengths
        totals = start + batch.counts if batch.totals is None else batch.totals
        batch = batch._replace(totals=totals)
        cache, is_valid = long_rope.noted(cache, switch, batch.tokens, start, batch.counts, totals)
        x = jnp.where(is_valid[:, None, None], x, jnp.nan)

    def around(body: layers.Body) -> layers.Body:
        return recomputed(body, model.config, x.shape) if options.recompute else body

    body = functools.partial(_one_layer, options, model, batch, attend)
    stream, records = layers.scan(
        model.config, model.layers, body, Stream(x, cache), per_layer, around
    )
    return Pass(*stream, records)


def embedded(model: Decoder, batch: Batch, axis: str | None) -> jax.Array:
    is_real = jnp.arange(batch.tokens.shape[1]) < batch.counts[:, None]
    tokens = shares.own(jnp.where(is_real, batch.tokens, 0), axis)
    # An id outside the vocabulary, which a traced call cannot refuse, becomes NaN.
    x = model.embed_tokens[...].at[tokens].get(mode="fill", wrap_negative_indices=False)
    if model.config.family.scales_embeddings:
        x *= jnp.asarray(math.sqrt(model.config.hidden_size), x.dtype)
    return scaled(x, model.config.embedding_multiplier or 1)


def _one_layer(
    options: Options,
    model: Decoder,
    batch: Batch,
    attend: Attend | None,
    stream: Stream,
    scanned: layers.Scanned,
) -> tuple[Stream, object]:
    """The stream after a layer, and what that layer reports."""
    number, layer, given = scanned
    if model._is_rounding:
        layer = layer.multiplying_in(jnp.bfloat16)
    run = functools.partial(
        layer,
        stream,
        number,
        model.layers,
        seq_lengths=batch.counts,
        q_offset=0 if options.mode == "start" else None,
        total_lengths=batch.totals,
        segment_ids=batch.segment_ids,
        decode=options.mode == "decode",
    )

    if attend is not None:
        axis = _rows_axis(model, options.mode)
        replacement = Replacement(attend, given, layer.self_attn, axis, batch.tokens.shape[1])
        return _with_sown("record", layer, functools.partial(run, attend_with=replacement))

    run = functools.partial(
        run, **limit_keywords(model, given), prompt_lengths=batch.ends, lookahead=options.lookahead
    )
    return _with_sown("density", layer, run) if options.densities else (run(), None)


def limit_keywords(model: Decoder, limits: jax.Array | None) -> dict[str, jax.Array]:
    """For a layer's attention, from its slice [1, N] of `limits_by_head`."""
    if limits is None:
        return {}
    return {"head_budgets" if has_budgets(model.attention) else "head_thetas": limits[0]}


def _with_sown(name: str, layer: Layers, run: functools.partial[Stream]) -> tuple[Stream, object]:
    """Runs the layer, and takes what its attention sowed."""
    captured = nnx.capture(lambda _: run(), nnx.Intermediate)
    stream, sown = captured(layer.self_attn)
    (value,) = nnx.to_pure_dict(sown)[name]  # One for each call.
    return stream, value


def limits_by_head(model: Decoder, limit: ArrayLike | None = None) -> jax.Array | None:
    """[L, 1, N], or None if the module's config says all."""
    if model.attention is None or (limit is None and not isinstance(model.attention, Calibration)):
        return None
    return limits_of(model, limit)


def _rows_axis(model: Decoder, mode: Mode) -> str | None:
    """In decoding, every device has all the rows."""
    return None if mode == "decode" else parallel.sequence_axis(model.mesh)


def specs_of(model: Decoder) -> Decoder:
    """With a `PartitionSpec` in place of each array. Only the projections are split."""
    return jax.tree.map(
        lambda part: part.specs() if isinstance(part, Linear) else _WHOLE,
        model,
        is_leaf=lambda part: isinstance(part, Linear),
    )


def _as_pytree(attend: Attend) -> Attend:
    """So that it can be an argument of `shard_map`, with any arrays that it holds."""
    return attend if isinstance(attend, jax.tree_util.Partial) else jax.tree_util.Partial(attend)


def _is_one_host() -> bool:
    return jax.process_count() == 1
