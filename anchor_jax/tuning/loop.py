"""Steps over a data set. Step i depends only on the weights, the settings and i."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from anchor_jax.models import Llama
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.tuning import data, objective, parts
from anchor_jax.tuning.data import Batch, Example
from anchor_jax.tuning.quzo import make_step
from anchor_jax.tuning.settings import Settings


class Progress(NamedTuple):
    done: int
    loss: float  # Of this step's batch, before its update.
    batch: Batch
    tuned: Weights  # The next step consumes these.


def steps(
    tuned: Weights, frozen: Llama, examples: Sequence[Example], settings: Settings, start: int = 0
) -> Iterator[Progress]:
    step = make_step(
        objective.loss if settings.free_stripes else objective.holding_loss,
        hold=not settings.free_stripes,
        eps=settings.eps,
        queries=settings.queries,
        perturbation_bits=settings.perturbation_bits,
        clip=settings.clip,
    )
    batches = data.shuffled(examples, settings.batch_size, settings.seed, start)
    _, steps_key = parts.streams(settings.seed)
    for number, batch in zip(range(start, settings.steps), batches, strict=False):
        key = jax.random.fold_in(steps_key, number)
        tuned, loss = step(tuned, key, settings.learning_rate(number), frozen, batch)
        yield Progress(number + 1, finite(float(loss), f"in step {number + 1}"), batch, tuned)


def finite(loss: float, when: str) -> float:
    if not math.isfinite(loss):
        raise FloatingPointError(f"the loss is {loss} {when}")
    return loss
