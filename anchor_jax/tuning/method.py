"""What a run asks of a way to tune."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from anchor_jax.models import Llama
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.models.weights.tuned import State
from anchor_jax.tuning.data import Example


class Progress[Batch](NamedTuple):
    done: int
    loss: float  # Of this step's batch, before its update.
    batch: Batch
    tuned: Weights  # The next step may consume these.
    state: State


class Method[Batch](Protocol):
    """It is made from the settings and the training examples."""

    def describe(self) -> str:
        """The run's steps, in a sentence."""

    def first_state(self, tuned: Weights) -> State:
        """What a checkpoint must hold beside the weights, as it is before the first step."""

    def try_out(self, tuned: Weights, frozen: Llama) -> float:
        """Takes about as much memory as the largest step, changes nothing, and returns a loss."""

    def steps(
        self, tuned: Weights, state: State, frozen: Llama, start: int
    ) -> Iterator[Progress[Batch]]:
        """Those from `start` on. Each depends only on its number, the weights and the state."""

    def loss(self, tuned: Weights, frozen: Llama, batch: Batch) -> float:
        """Of a step's batch."""

    def mean_loss(self, model: Llama, examples: Sequence[Example]) -> float:
        """Of held-out examples without choices."""


def finite(value: float, when: str, what: str = "the loss") -> float:
    if not math.isfinite(value):
        raise FloatingPointError(f"{what} is {value} {when}")
    return value
