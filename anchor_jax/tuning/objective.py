"""The loss over completions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from anchor_jax import anchor_attention
from anchor_jax.core.mask import Mask
from anchor_jax.models import Llama
from anchor_jax.models.calibration import Setting, config_of
from anchor_jax.models.decoder.forward import forward, logits_of
from anchor_jax.models.decoder.strategy import Strategy, limits_of
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.op.attention import select
from anchor_jax.pallas_kernels.blocks import BLOCK, pad_to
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

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, given: Any) -> Any:
        (folded, limit), implementation = given, model.implementation
        shared: Any = {"key_value_seq_lengths": mask.stop, "implementation": implementation}
        shared["local_window_size"] = mask.sliding_window
        stripes = select(
            query, key, mask, config_of(setting), limit, None, implementation, lookahead=False
        )
        if folded is None:
            folded = _folded(stripes._planes)
        else:  # Then the selection is dead code, and is not compiled.
            stripes = dataclasses.replace(
                stripes, _planes=_unfolded(folded, stripes._planes.shape[2])
            )
        return anchor_attention(query, key, value, stripes=stripes, **shared), folded

    strategy = Strategy(attend, (held, limits_of(model)))
    hidden, _, used = forward(model, batch.tokens, batch.counts, strategy=strategy)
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
    """Each row's negative log-likelihood [B], in nats."""
    model = model.with_attention(_sparsity(model, batch))
    return _losses_of(model, forward(model, batch.tokens, batch.counts).hidden, batch)


def _sparsity(model: Llama, batch: Batch) -> Setting | None:
    """One group has no candidates, so dense attention is the same, and does not pad to a group."""
    setting = model.attention
    return setting if setting and batch.tokens.shape[1] > config_of(setting).step * BLOCK else None


def _losses_of(model: Llama, hidden: jax.Array, batch: Batch) -> jax.Array:
    """Logits are made a few rows at a time, and only where there are targets."""
    targets = batch.targets
    size = min(max(targets.size // 16, 8), 256)
    hidden = lax.collapse(hidden, 0, 2)
    wanted = pad_to(targets.ravel() + 1, 0, -(-targets.size // size) * size) - 1
    order = jnp.argsort(wanted < 0, stable=True)

    def losses(rows: jax.Array) -> jax.Array:
        logits = logits_of(model, hidden[rows])
        chosen = logits[jnp.arange(size), wanted[rows]]
        total = jax.nn.logsumexp(logits, -1)
        if batch.choices.size:
            choices = jnp.asarray(batch.choices)[rows // targets.shape[1]]
            offered = jnp.take_along_axis(logits, choices, 1)
            is_free = choices[:, :1] < 0
            among = jax.nn.logsumexp(offered, -1, where=(choices >= 0) | is_free)
            total = jnp.where(is_free[:, 0], total, among)
        return jnp.where(wanted[rows] >= 0, total - chosen, 0)

    @jax.checkpoint
    def chunk(rows: jax.Array) -> jax.Array:
        return lax.cond(wanted[rows[0]] >= 0, losses, lambda _: jnp.zeros(size, jnp.float32), rows)

    found = lax.map(chunk, order.reshape(-1, size)).ravel()
    return found[jnp.argsort(order)][: targets.size].reshape(targets.shape).sum(1)


def mean_loss(model: Llama, examples: Sequence[Example], batch_size: int) -> float:
    """Over every completion token of `examples`."""
    size, total = min(batch_size, len(examples)), 0.0
    for indices in progress.bar(data.by_length(examples, size), "Evaluating"):
        batch = data.stacked([examples[index] for index in indices], size)
        total += float(np.sum(completion_losses(model, batch), dtype=np.float32))
    return total / sum(len(example.completion) for example in examples)
