"""The loss of whole sequences, and their logits. No cache is kept, and both have gradients.

A value that `runtime/inputs.py` would refuse, had it not been traced, gives NaN here.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from anchor_jax.models import parallel
from anchor_jax.models.decoder import forward
from anchor_jax.models.decoder.logprobs import NO_TARGET, logprobs_of
from anchor_jax.models.decoder.model import Decoder
from anchor_jax.models.decoder.sequences import Sequences
from anchor_jax.nn import shares

# Of a device's pieces of the model, of the sequences and of the heads' limits.
type _OnOneDevice = Callable[[Decoder, Sequences, jax.Array | None], jax.Array]


def mean_loss(model: Decoder, sequences: Sequences) -> jax.Array:
    """A float32 scalar: the weighted mean over all the batch's targets, or 0 if it has none."""
    return _on_mesh(_loss_on_one_device, model, sequences, jax.P())


def all_logits(model: Decoder, sequences: Sequences, lookahead: bool) -> jax.Array:
    """float32 [B, T, V]. They are split as the batch is, if it divides."""
    batch_size = len(sequences.tokens)
    by_sequence = jax.P(parallel.data_axis(model.mesh))
    on_one_device = functools.partial(_logits_on_one_device, lookahead)
    logits = _on_mesh(on_one_device, model, sequences, by_sequence)
    if len(logits) == batch_size:
        return logits
    return parallel.placed(logits, model.mesh, jax.P())[:batch_size]


def _on_mesh(
    function: _OnOneDevice, model: Decoder, sequences: Sequences, out_spec: jax.P
) -> jax.Array:
    """Empty sequences fill the batch up, so that it divides."""
    mesh = model.mesh
    batch_size = len(sequences.tokens)
    if missing := -batch_size % parallel.replicas(mesh):
        sequences = parallel.placed(sequences, mesh, jax.P()).with_empty_rows(batch_size + missing)
    by_sequence = jax.P(parallel.data_axis(mesh))
    by_head = jax.P(None, None, parallel.axis_of(mesh))
    run = parallel.on_shards(
        function, mesh, (forward.specs_of(model), by_sequence, by_head), out_spec
    )
    return run(model, sequences, forward.limits_by_head(model))


def _logits_on_one_device(
    lookahead: bool, model: Decoder, sequences: Sequences, limits: jax.Array | None
) -> jax.Array:
    moved = sequences.padded_on_right()
    share = _hidden_share(model, moved, limits, lookahead)
    hidden = shares.joined(share, parallel.sequence_axis(model.mesh), moved.tokens.shape[1])
    hidden = _spoilt(sequences.put_back(hidden), _has_valid_layout(model, moved)[:, None, None])
    return forward.logits_of(model, hidden)


def _loss_on_one_device(
    model: Decoder, sequences: Sequences, limits: jax.Array | None
) -> jax.Array:
    mesh = model.mesh
    moved = sequences.padded_on_right()
    given = jnp.ones(moved.tokens.shape, jnp.float32) if moved.weights is None else moved.weights
    is_valid = (moved.tokens >= 0) & (moved.tokens < model.config.vocab_size)
    is_valid &= (given >= 0) & (given < jnp.inf)
    is_valid = (is_valid | ~moved.is_real).all() & _has_valid_layout(model, moved).all()

    # From each token to the row that predicts it. What wraps around is a first token, of weight 0.
    weights = jnp.roll(jnp.where(moved.positions() > 0, given, 0), -1, 1)
    targets = jnp.roll(jnp.asarray(moved.tokens), -1, 1)

    # The devices that split the heads hold the same rows and the whole head, so each takes a share.
    rows_axis = parallel.sequence_axis(mesh)
    heads_axis = parallel.axis_of(mesh)
    hidden = shares.own(_hidden_share(model, moved, limits, lookahead=False), heads_axis)
    weights, targets = (
        shares.own(shares.own(x, rows_axis), heads_axis) for x in (weights, targets)
    )
    logprobs = logprobs_of(model, hidden, jnp.where(weights > 0, targets, NO_TARGET))

    sums = (_spoilt((weights * -logprobs).sum(), is_valid), weights.sum())
    axes = tuple(filter(None, (parallel.data_axis(mesh), rows_axis, heads_axis)))
    weighed, total = jax.lax.psum(sums, axes)
    return weighed / jnp.where(total > 0, total, 1)


def _hidden_share(
    model: Decoder, moved: Sequences, limits: jax.Array | None, lookahead: bool
) -> jax.Array:
    """[B, T, hidden], for sequences that are padded on the right; or this device's share of T."""
    counts = moved.is_real.sum(1, dtype=jnp.int32)
    batch = forward.Batch._make((moved.tokens, counts, None, None, moved.segment_ids))
    options = forward.Options(lookahead=lookahead, recompute=True)
    return forward.through_layers(options, model, batch, per_layer=limits).hidden


def _has_valid_layout(model: Decoder, moved: Sequences) -> jax.Array:
    """bool [B]: the mask is all 0 and 1, and every segment fits the context."""
    fits = moved.positions() < model.config.max_position_embeddings
    return (fits & ((moved.mask == 0) | (moved.mask == 1))).all(1)


def _spoilt(x: jax.Array, is_valid: jax.Array) -> jax.Array:
    """NaN where it is not valid. As a factor, that reaches the gradients too."""
    return x * jnp.where(is_valid, 1, jnp.nan).astype(x.dtype)
