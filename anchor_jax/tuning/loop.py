"""QuZO over a data set. Step i depends only on the weights, the settings and i."""

from collections.abc import Iterator, Sequence

import jax

from anchor_jax.core.geometry import ceil_div
from anchor_jax.models import Llama
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.models.weights.tuned import State
from anchor_jax.tuning import data, objective, parts
from anchor_jax.tuning.data import Batch, Example
from anchor_jax.tuning.method import Progress, finite
from anchor_jax.tuning.quzo import make_step
from anchor_jax.tuning.settings import Settings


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
            f"so {self._settings.steps:,} steps are {epochs:.3g} epochs."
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
        yield Progress(number + 1, finite(float(loss), f"in step {number + 1}"), batch, tuned, {})
