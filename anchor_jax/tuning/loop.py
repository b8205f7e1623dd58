"""QuZO over a data set. Step i depends only on the weights, the settings and i."""

from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from anchor_jax.core.geometry import ceil_div
from anchor_jax.models import Llama
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.models.weights.tuned import State
from anchor_jax.tuning import data, guided, objective, parts
from anchor_jax.tuning.data import Batch, Example
from anchor_jax.tuning.method import Progress, finite
from anchor_jax.tuning.quzo import make_step
from anchor_jax.tuning.settings import Settings

# From the weights, the step's number, its key and its batch, to the next weights and the loss.
type Step = Callable[[Weights, int, jax.Array, Batch], tuple[Weights, jax.Array]]

_NO_STEP = 2**32 - 1  # Numbers the randomness that comes before the steps.


class Quzo:
    """A `Method` with no state. Each example has a row to itself."""

    def __init__(self, settings: Settings, examples: Sequence[Example]) -> None:
        self._settings = settings
        self._examples = examples

    def describe(self) -> str:
        count = len(self._examples)
        size = min(self._settings.batch_size, count)
        epochs = self._settings.steps / ceil_div(count, size)
        return (
            f"The records fill {count:,} rows, one each. A step takes {size}, "
            f"so {self._settings.steps:,} steps are {epochs:.3g} epochs. "
            f"The estimator is {self._settings.estimator!r}."
        )

    def first_state(self, tuned: Weights) -> State:
        return {}

    def try_out(self, tuned: Weights, frozen: Llama) -> float:
        longest = sorted(self._examples, key=lambda x: x.length)[-self._settings.batch_size :]
        return self.loss(tuned, frozen, data.stacked(longest, len(longest)))

    def steps(
        self, tuned: Weights, state: State, frozen: Llama, start: int
    ) -> Iterator[Progress[Batch]]:
        return steps(tuned, frozen, self._examples, self._settings, start)

    def loss(self, tuned: Weights, frozen: Llama, batch: Batch) -> float:
        return float(objective.loss(tuned, frozen, batch))

    def mean_loss(self, model: Llama, examples: Sequence[Example]) -> float:
        return objective.mean_loss(model, examples, self._settings.batch_size)


def steps(
    tuned: Weights, frozen: Llama, examples: Sequence[Example], settings: Settings, start: int = 0
) -> Iterator[Progress[Batch]]:
    _, steps_key = parts.streams(settings.seed)
    if settings.estimator == "guided":
        tuned = guided.started(tuned, frozen, jax.random.fold_in(steps_key, _NO_STEP))
        step = _guided_step(tuned, frozen, examples, settings)
    else:
        step = _paper_step(frozen, settings)
    batches = data.shuffled(examples, settings.batch_size, settings.seed, start)
    for number, batch in zip(range(start, settings.steps), batches, strict=False):
        tuned, loss = step(tuned, number, jax.random.fold_in(steps_key, number), batch)
        yield Progress(number + 1, finite(float(loss), f"in step {number + 1}"), batch, tuned, {})


def _paper_step(frozen: Llama, settings: Settings) -> Step:
    step = make_step(
        objective.loss if settings.free_stripes else objective.holding_loss,
        hold=not settings.free_stripes,
        eps=settings.eps,
        queries=settings.queries,
        perturbation_bits=settings.perturbation_bits,
        clip=settings.clip,
    )
    return lambda tuned, number, key, batch: step(
        tuned, key, settings.learning_rate(number), frozen, batch
    )


def _guided_step(
    tuned: Weights, frozen: Llama, examples: Sequence[Example], settings: Settings
) -> Step:
    def random(number: int) -> np.random.RandomState:
        return np.random.RandomState([settings.seed, number, 0])  # Not an epoch's stream.

    bases = guided.sampled_guide(tuned, frozen, examples, settings.batch_size, random(_NO_STEP))
    count = guided.rows_to_tap(examples)
    return lambda tuned, number, key, batch: guided.step(
        tuned,
        key,
        settings.learning_rate(number),
        frozen,
        bases,
        guided.with_rows(batch, count, random(number)),
        eps=settings.eps,
        bits=settings.perturbation_bits,
    )
