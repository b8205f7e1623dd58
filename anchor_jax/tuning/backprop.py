"""Backpropagation: Adam on the adapters, over packed rows."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import optax

from anchor_jax.core.geometry import ceil_div
from anchor_jax.models import Llama, parallel
from anchor_jax.models.runtime.compiling import ModelJit
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.models.weights.tuned import State
from anchor_jax.system import progress
from anchor_jax.tuning import data, objective, packing
from anchor_jax.tuning.data import Batch, Example
from anchor_jax.tuning.method import Progress, finite
from anchor_jax.tuning.packing import Packed, Row
from anchor_jax.tuning.parts import merge
from anchor_jax.tuning.settings import Settings

_TOKENS_IN_PASS = 8192  # On a device, unless one row is longer. It bounds the memory.
_WARM_UP = 0.05  # Of the steps.
# What `suited` aims at.
_TOKENS_IN_STEP = 2048
_EPOCHS = 3
_LEAST_STEPS = 20


class Backprop:
    """A `Method`. A step's rows go through the model in passes, whose gradients are summed."""

    def __init__(self, settings: Settings, examples: Sequence[Example]) -> None:
        self._settings = settings
        self._rows = _Rows(examples, settings.row_length, settings.seed)
        self._batch_size = min(settings.batch_size, len(self._rows.all))

    def describe(self) -> str:
        rows = self._rows.all
        held = f" of {self._rows.length:,} tokens" if self._rows.are_packed else ", one each"
        epochs = self._settings.steps * self._batch_size / len(rows)
        return (
            f"The records fill {len(rows):,} rows{held}. A step takes {self._batch_size}, "
            f"so {self._settings.steps:,} steps are {epochs:.3g} epochs."
        )

    def first_state(self, tuned: Weights) -> State:
        zeros = optax.tree_utils.tree_zeros_like(tuned)
        return _named("mean", zeros) | _named("mean_square", zeros)

    def try_out(self, tuned: Weights, frozen: Llama) -> float:
        longest = sorted(self._rows.all, key=lambda row: -row[0].length)[: self._batch_size]
        first = next(self._rows.passes(longest, self._batch_size, frozen))
        loss, gradient = _gradient(frozen, _on_every_device(tuned, frozen), first)
        if math.isfinite(loss):
            finite(float(_norm(gradient)), "before tuning", "the gradient")
        return float(loss)

    def steps(
        self, tuned: Weights, state: State, frozen: Llama, start: int
    ) -> Iterator[Progress[Sequence[Row]]]:
        settings = self._settings
        tuned, state = _on_every_device((tuned, state), frozen)
        rows = packing.shuffled(self._rows.all, settings.seed, start * self._batch_size)
        batches = itertools.batched(rows, self._batch_size)
        for number, batch in zip(range(start, settings.steps), batches, strict=False):
            loss, gradient = self._mean_gradient(tuned, frozen, batch)
            when = f"in step {number + 1}"
            finite(loss, when)
            rate = learning_rate(settings, number)
            tuned, state, norm = _update(tuned, state, gradient, number, rate, settings.clip)
            finite(float(norm), when, "the gradient")
            yield Progress(number + 1, loss, batch, tuned, state)

    def loss(self, tuned: Weights, frozen: Llama, batch: Sequence[Row]) -> float:
        passes = self._rows.passes(batch, self._batch_size, frozen)
        return _total_over(merge(tuned, frozen), passes) / _targets_in(batch)

    def mean_loss(self, model: Llama, examples: Sequence[Example]) -> float:
        length = max(self._rows.length, *map(packing.tokens_in, examples))
        rows = _Rows(examples, length, seed=0)
        passes = list(rows.passes(rows.all, self._batch_size, model))
        return _total_over(model, progress.bar(passes, "Evaluating")) / _targets_in(rows.all)

    def _mean_gradient(
        self, tuned: Weights, frozen: Llama, batch: Sequence[Row]
    ) -> tuple[float, Weights]:
        """The loss and its gradient. Every target counts alike, whichever pass it is in."""
        passes = self._rows.passes(batch, self._batch_size, frozen)
        total = functools.reduce(_add, (_gradient(frozen, tuned, x) for x in passes))
        loss, gradient = _on_every_device(_divide(total, _targets_in(batch)), frozen)
        return float(loss), gradient


def suited(settings: Settings, examples: Sequence[Example], given: Collection[str]) -> Settings:
    """With a batch size and a number of steps that suit the data, unless they were `given`.

    The ones in `settings` are the most that it chooses.
    """
    rows = _Rows(examples, settings.row_length, settings.seed)
    batch_size = settings.batch_size
    if rows.are_packed and "batch_size" not in given:
        batch_size = min(ceil_div(_TOKENS_IN_STEP, settings.row_length), batch_size)
    steps = settings.steps
    if "steps" not in given:
        steps = min(max(ceil_div(_EPOCHS * len(rows.all), batch_size), _LEAST_STEPS), steps)
    return dataclasses.replace(settings, batch_size=batch_size, steps=steps)


def learning_rate(settings: Settings, step: int) -> float:
    """Rises in a line while Adam's averages are young, and falls in a line to zero."""
    rising = math.ceil(_WARM_UP * settings.steps)
    falling = settings.steps - rising + 1
    return settings.lr * min((step + 1) / rising, (settings.steps - step) / falling)


class _Rows:
    """A data set's rows. Choices need the loss of `objective`, which takes one example a row."""

    def __init__(self, examples: Sequence[Example], length: int, seed: int) -> None:
        self.length = length
        self.are_packed = not any(x.choices for x in examples)
        if self.are_packed:
            self.all = packing.packed(examples, length, seed)
        else:
            self.all = [[x] for x in examples]
        self._are_shared = len(self.all) < len(examples)

    def passes(
        self, rows: Sequence[Row], batch_size: int, model: Llama
    ) -> Iterator[Packed | Batch]:
        """All of one size, which divides `batch_size` as nearly as the devices allow."""
        devices = parallel.replicas(model.mesh)
        most = devices * max(_TOKENS_IN_PASS // self.length, 1)
        size = devices * ceil_div(batch_size, devices * ceil_div(batch_size, most))
        for some in itertools.batched(rows, size):
            if self.are_packed:
                batch = packing.stacked(some, size, self.length)
                # Segments take memory, even if every row has only one.
                yield batch if self._are_shared else batch._replace(segment_ids=None)
            else:
                yield data.stacked([example for (example,) in some], size)


def _targets_in(rows: Sequence[Row]) -> int:
    return sum(x.terms for row in rows for x in row)


def _total_over(model: Llama, passes: Iterable[Packed | Batch]) -> float:
    return sum(float(_total(model, x)) for x in passes)


@ModelJit
def _total(model: Llama, batch: Packed | Batch) -> jax.Array:
    """The sum of the targets' losses. The gradient of their mean could underflow in float16."""
    if isinstance(batch, Batch):
        return objective.completion_losses(model, batch).sum()
    mean = model.loss(
        batch.tokens, batch.mask, segment_ids=batch.segment_ids, weights=batch.weights
    )
    return mean * batch.weights.sum()


@ModelJit
def _gradient(frozen: Llama, tuned: Weights, batch: Packed | Batch) -> tuple[jax.Array, Weights]:
    return jax.value_and_grad(lambda tuned: _total(merge(tuned, frozen), batch))(tuned)


@jax.jit
def _add[Tree](first: Tree, second: Tree) -> Tree:
    return jax.tree.map(jnp.add, first, second)


@jax.jit
def _divide[Tree](tree: Tree, count: int) -> Tree:
    return jax.tree.map(lambda x: x / count, tree)


@jax.jit
def _norm(gradient: Weights) -> jax.Array:
    return jnp.sqrt(sum(jnp.square(x).sum() for x in gradient.values()))


@jax.jit
def _update(
    tuned: Weights, state: State, gradient: Weights, step: int, rate: float, clip: float
) -> tuple[Weights, State, jax.Array]:
    """The weights and the state after a step, and the norm of the gradient before clipping."""
    gradient = _times_units(gradient)
    clipped, _ = optax.clip_by_global_norm(clip).update(gradient, optax.EmptyState())
    adam = optax.ScaleByAdamState(
        count=jnp.asarray(step, jnp.int32),
        mu={name: state[f"mean.{name}"] for name in tuned},
        nu={name: state[f"mean_square.{name}"] for name in tuned},
    )
    direction, adam = optax.scale_by_adam().update(clipped, adam)
    moved = {name: tuned[name] - rate * x for name, x in _times_units(direction).items()}
    return moved, _named("mean", adam.mu) | _named("mean_square", adam.nu), _norm(gradient)


def _times_units(adapters: Weights) -> Weights:
    """The optimizer works on `lora_a / sqrt(inputs)`, which is PEFT's A, so its rates are PEFT's.

    By the chain rule, one factor takes a gradient into those units, and a move back out of them.
    """
    return {
        name: x * math.sqrt(x.shape[-1]) if name.endswith(".lora_a") else x
        for name, x in adapters.items()
    }


def _named(kind: str, averages: Weights) -> State:
    return {f"{kind}.{name}": x for name, x in averages.items()}


def _on_every_device[Tree](tree: Tree, frozen: Llama) -> Tree:
    """New, loaded and updated adapters are then placed alike, and share one compiled program."""
    return jax.device_put(tree, parallel.sharding(frozen.mesh, jax.P()))
