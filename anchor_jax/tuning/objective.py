"""The loss over completions.

A free completion's tokens compete with the whole vocabulary. One with choices competes, at each
fork, with the tokens that go on with another choice.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from anchor_jax import anchor_attention
from anchor_jax.core import folding
from anchor_jax.core.mask import Integers, Mask
from anchor_jax.core.online_softmax import precision_for
from anchor_jax.models import Llama
from anchor_jax.models.calibration import Setting, config_of
from anchor_jax.models.decoder.forward import Pass, forward
from anchor_jax.models.decoder.logprobs import NO_TARGET, logprobs_of
from anchor_jax.models.decoder.model import limits_of
from anchor_jax.models.decoder.strategy import Strategy
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.op.sparse import select
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.system import progress
from anchor_jax.tuning import data
from anchor_jax.tuning.data import Batch, Example
from anchor_jax.tuning.parts import merge


class Scores(NamedTuple):
    loss: float
    accuracy: float | None  # Of greedy decoding, over the examples that have choices.


def loss(tuned: Weights, frozen: Llama, batch: Batch) -> jax.Array:
    """The mean over the free completions' tokens, and over the completions that have choices."""
    return completion_losses(merge(tuned, frozen), batch).sum() / terms(batch).sum()


def holding_loss(
    tuned: Weights, held: jax.Array | None, frozen: Llama, batch: Batch
) -> tuple[jax.Array, jax.Array | None]:
    """`loss` on the `held` stripes, or on its own if None; and those that it used, folded."""
    losses, used = holding_losses(merge(tuned, frozen), held, batch)
    return losses.sum() / terms(batch).sum(), used


def terms(batch: Batch) -> jax.Array:
    """How many terms of the mean each sequence has [B]: one for each free token, or one in all."""
    has_choices = jnp.any(batch.offers >= 0, 1)
    return jnp.where(has_choices, 1, jnp.sum(batch.targets >= 0, 1))


def holding_losses(
    model: Llama, held: jax.Array | None, batch: Batch
) -> tuple[jax.Array, jax.Array | None]:
    """`completion_losses` [B], with the stripes as in `holding_loss`."""
    if (setting := sparsity(model, batch.tokens)) is None:
        return completion_losses(model, batch), None

    implementation = model.implementation

    def attend(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        mask: Mask,
        given: tuple[jax.Array | None, jax.Array],
    ) -> tuple[jax.Array, jax.Array]:
        folded, limit = given  # This layer's held stripes, and its limits [1, N].
        stripes = select(
            query, key, mask, config_of(setting), limit, None, implementation, lookahead=False
        )
        if folded is None:
            folded = folding.folded(stripes._planes)
        else:  # Then the selection is dead code, and is not compiled.
            stripes = dataclasses.replace(
                stripes, _planes=folding.unfolded(folded, stripes._planes.shape[2])
            )
        out = anchor_attention(
            query,
            key,
            value,
            stripes=stripes,
            key_value_seq_lengths=mask.stop,
            local_window_size=mask.sliding_window,
            implementation=implementation,
        )
        return out, folded

    strategy = Strategy(attend, (held, limits_of(model)))
    hidden, _, used = forward_on(model, batch, strategy)
    return row_losses(model, hidden, batch).sum(1), used


class _Judged(NamedTuple):
    losses: jax.Array  # float32 [B, T], of the token that each row predicts.
    is_right: jax.Array  # [B]: it has choices, and its own token is the likeliest at each fork.


def completion_losses(model: Llama, batch: Batch) -> jax.Array:
    """Each sequence's negative log-likelihood [B], in nats."""
    return _run_and_judged(model, batch).losses.sum(1)


def row_losses(model: Llama, hidden: jax.Array, batch: Batch) -> jax.Array:
    """float32 [B, T], from a pass's hidden states. A row that predicts nothing has 0."""
    return _judged(model, hidden, batch).losses


@jax.jit
def _run_and_judged(model: Llama, batch: Batch) -> _Judged:
    model = model.with_attention(sparsity(model, batch.tokens))
    return _judged(model, forward_on(model, batch).hidden, batch)


def forward_on(model: Llama, batch: Batch, strategy: Strategy | None = None) -> Pass:
    tokens = jnp.asarray(batch.tokens)
    return forward(model, tokens, jnp.asarray(batch.counts), strategy=strategy, recompute=True)


def sparsity(model: Llama, tokens: Integers) -> Setting | None:
    """One group has no candidates, so dense attention is the same, and does not pad to a group."""
    setting = model.attention
    return setting if setting and tokens.shape[1] > config_of(setting).step * BLOCK else None


def _judged(model: Llama, hidden: jax.Array, batch: Batch) -> _Judged:
    """From hidden states [B, T, hidden]. Only free completions need the whole head."""
    targets = jnp.asarray(batch.targets)
    if not batch.offers.size:
        return _Judged(-logprobs_of(model, hidden, targets), jnp.zeros(len(targets), bool))
    losses, is_right = _among_offers(model, hidden, batch)
    if batch.is_free is not None:
        free_targets = jnp.where(batch.is_free[:, None], targets, NO_TARGET)
        losses -= logprobs_of(model, hidden, free_targets)
    return _Judged(losses, is_right)


def _among_offers(model: Llama, hidden: jax.Array, batch: Batch) -> _Judged:
    """A softmax at each fork. Arrays are [B, offers], unless they say otherwise."""
    count, length = batch.targets.shape
    offers = jnp.asarray(batch.offers)
    is_real = offers >= 0
    fork = (jnp.arange(count)[:, None], batch.offer_rows)  # An index into [B, T].
    is_true = is_real & (offers == jnp.asarray(batch.targets)[fork])

    rows = model.norm(hidden[fork])  # [B, offers, hidden]
    head_rows = model._head[offers].astype(rows.dtype)  # [B, offers, hidden]
    logits = model._logits_gain * jnp.einsum(
        "boh,boh->bo",
        rows,
        head_rows,
        precision=precision_for(rows.dtype),
        preferred_element_type=jnp.float32,
    )

    # The padding's row is -1, so it gathers in one more row, past those of the real forks.
    by_row = jnp.zeros((count, length + 1), jnp.float32)
    peaks = (by_row - jnp.inf).at[fork].max(lax.stop_gradient(logits))[fork]
    totals = by_row.at[fork].add(jnp.exp(logits - peaks))[fork]
    losses = by_row.at[fork].add(jnp.where(is_true, jnp.log(totals) - (logits - peaks), 0))
    is_right = is_real.any(1) & (is_true == (is_real & (logits == peaks))).all(1)
    return _Judged(losses[:, :length], is_right)


def evaluate(model: Llama, examples: Sequence[Example], batch_size: int) -> Scores:
    """`loss` over all of them. One whose answer is none of its choices is only counted wrong."""
    scored = [example for example in examples if example.completion]
    size = min(batch_size, len(scored))
    total = 0.0
    right = 0
    for indices in progress.bar(data.by_length(scored, size), "Evaluating"):
        batch = data.stacked([scored[index] for index in indices], size)
        judged = jax.device_get(_run_and_judged(model, batch))
        total += float(np.sum(judged.losses, dtype=np.float32))
        right += int(np.sum(judged.is_right))
    count = sum(example.terms for example in scored)
    with_choices = sum(bool(example.choices) for example in examples)
    return Scores(total / count, right / with_choices if with_choices else None)


def mean_loss(model: Llama, examples: Sequence[Example], batch_size: int) -> float:
    return evaluate(model, examples, batch_size).loss
