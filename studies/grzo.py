"""GRZO (arXiv 2606.02857) on the adapters, with QuZO's two roundings, for `studies.sentiment`.

Each example has its own perturbation: a shared one, with random signs on each matrix's rows and
columns. This holds a copy of the adapters for each example, so it says nothing of GRZO's memory.
"""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.models import Llama
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.tuning import data, merge, objective, parts
from anchor_jax.tuning.data import Batch, Example
from anchor_jax.tuning.method import Progress
from anchor_jax.tuning.noise import TRIAL, UPDATE, perturbation
from anchor_jax.tuning.settings import Settings


def steps(
    tuned: Weights, frozen: Llama, examples: Sequence[Example], settings: Settings
) -> Iterator[Progress[Batch]]:
    batches = data.shuffled(examples, settings.batch_size, settings.seed)
    _, steps_key = parts.streams(settings.seed)
    for number, batch in zip(range(settings.steps), batches, strict=False):
        key = jax.random.fold_in(steps_key, number)
        tuned, loss = _step(settings, tuned, key, settings.learning_rate(number), frozen, batch)
        yield Progress(number + 1, float(loss), batch, tuned, {})


@functools.partial(jax.jit, static_argnums=0)
def _step(
    settings: Settings, tuned: Weights, key: jax.Array, rate: float, frozen: Llama, batch: Batch
) -> tuple[Weights, jax.Array]:
    count = len(batch.tokens)
    keys = dict(zip(tuned, jax.random.split(key, (len(tuned), 3)), strict=True))

    def directions(name: str, copy: int) -> jax.Array:
        """[B, L, rows, columns]"""
        shared_key, rows_key, columns_key = keys[name]
        layers, rows, columns = shape = tuned[name].shape
        return (
            perturbation(shared_key, shape, settings.perturbation_bits, copy)
            * jax.random.rademacher(rows_key, (count, layers, rows, 1))
            * jax.random.rademacher(columns_key, (count, layers, 1, columns))
        )

    def own_loss(weights: Weights, example: Batch) -> jax.Array:
        alone = jax.tree.map(lambda x: x[None], example)
        return objective.completion_losses(merge(weights, frozen), alone)[0]

    def losses(size: jax.Array) -> jax.Array:
        near = {name: x + size * directions(name, TRIAL) for name, x in tuned.items()}
        return jax.vmap(own_loss)(near, batch)

    above, below = lax.map(losses, jnp.array([settings.eps, -settings.eps]))
    rises = above - below  # [B]
    moves = -rate * rises / (rises.std() + 1e-12) / count
    moved = {
        name: x + jnp.tensordot(moves, directions(name, UPDATE), 1) for name, x in tuned.items()
    }
    return moved, (above + below).sum() / (2 * objective.terms(batch).sum())
