"""The loss over completions."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from anchor_jax import anchor_attention
from anchor_jax.core.mask import Mask
from anchor_jax.models import Llama
from anchor_jax.models.calibration import Setting, config_of
from anchor_jax.models.decoder.forward import Pass, forward, logits_of
from anchor_jax.models.decoder.model import limits_of
from anchor_jax.models.decoder.strategy import Strategy
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.op.sparse import select
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.system import progress
from anchor_jax.tuning import data
from anchor_jax.tuning.data import Batch, Example
from anchor_jax.tuning.parts import merge


def loss(tuned: Weights, frozen: Llama, batch: Batch) -> jax.Array:
    """The mean over the completions' tokens."""
    return completion_losses(merge(tuned, frozen), batch).sum() / (batch.targets >= 0).sum()


def holding_loss(
    tuned: Weights, held: jax.Array | None, frozen: Llama, batch: Batch
) -> tuple[jax.Array, jax.Array | None]:
    """`loss` on the `held` stripes, or on its own if None; and those that it used, folded."""
    model = merge(tuned, frozen)
    if (setting := _sparsity(model, batch)) is None:
        return loss(tuned, frozen, batch), None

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
            folded = _folded(stripes._planes)
        else:  # Then the selection is dead code, and is not compiled.
            stripes = dataclasses.replace(
                stripes, _planes=_unfolded(folded, stripes._planes.shape[2])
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
    return _losses_of(model, hidden, batch).sum() / (batch.targets >= 0).sum(), used


def _folded(planes: jax.Array) -> jax.Array:
    """[B, N, groups, planes, W] in half as many groups, for sequences that start at 0.

    Group g has no candidate past its own start, so the g-th from the end fits behind it, backwards.
    """
    return (planes | jnp.flip(planes, (2, 4)))[:, :, : (planes.shape[2] + 1) // 2]


def _unfolded(folded: jax.Array, groups: int) -> jax.Array:
    """Past its candidates, where no backend looks, a group keeps its partner's bits."""
    return jnp.concatenate([folded, jnp.flip(folded[:, :, : groups // 2], (2, 4))], 2)


@jax.jit
def completion_losses(model: Llama, batch: Batch) -> jax.Array:
    """Each sequence's negative log-likelihood [B], in nats."""
    model = model.with_attention(_sparsity(model, batch))
    return _losses_of(model, forward_on(model, batch).hidden, batch)


def forward_on(model: Llama, batch: Batch, strategy: Strategy | None = None) -> Pass:
    return forward(model, jnp.asarray(batch.tokens), jnp.asarray(batch.counts), strategy=strategy)


def _sparsity(model: Llama, batch: Batch) -> Setting | None:
    """One group has no candidates, so dense attention is the same, and does not pad to a group."""
    setting = model.attention
    return setting if setting and batch.tokens.shape[1] > config_of(setting).step * BLOCK else None


def _losses_of(model: Llama, hidden: jax.Array, batch: Batch) -> jax.Array:
    """From [B, T, hidden] to [B]. Logits are made a tile at a time, where there are targets."""
    count, length = batch.targets.shape
    tile = min(max(count * length // 16, 8), 256)

    # From here on a row is an index into all the sequences, end to end.
    hidden = lax.collapse(hidden, 0, 2)  # [B * T, hidden]
    targets = jnp.pad(batch.targets.ravel(), (0, -count * length % tile), constant_values=-1)
    order = jnp.argsort(targets < 0, stable=True)  # The rows that have a target come first.

    def losses(rows: jax.Array) -> jax.Array:
        logits = logits_of(model, hidden[rows])  # [tile, V]
        chosen = logits[jnp.arange(tile), targets[rows]]
        total = jax.nn.logsumexp(logits, -1)
        if batch.choices.size:
            choices = jnp.asarray(batch.choices)[rows // length]  # [tile, choices]
            offered = jnp.take_along_axis(logits, choices, 1)
            is_free = choices[:, :1] < 0  # Of a sequence with no choices.
            among = jax.nn.logsumexp(offered, -1, where=(choices >= 0) | is_free)
            total = jnp.where(is_free[:, 0], total, among)
        return jnp.where(targets[rows] >= 0, total - chosen, 0)

    @jax.checkpoint
    def losses_if_any(rows: jax.Array) -> jax.Array:
        has_targets = targets[rows[0]] >= 0
        return lax.cond(has_targets, losses, lambda _: jnp.zeros(tile, jnp.float32), rows)

    in_order = lax.map(losses_if_any, order.reshape(-1, tile)).ravel()
    by_row = in_order[jnp.argsort(order)][: count * length]
    return by_row.reshape(count, length).sum(1)


def mean_loss(model: Llama, examples: Sequence[Example], batch_size: int) -> float:
    """Over every completion token of `examples`."""
    size = min(batch_size, len(examples))
    total = 0.0
    for indices in progress.bar(data.by_length(examples, size), "Evaluating"):
        batch = data.stacked([examples[index] for index in indices], size)
        total += float(np.sum(completion_losses(model, batch), dtype=np.float32))
    return total / sum(len(example.completion) for example in examples)
