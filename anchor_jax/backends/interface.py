"""What the op needs of a backend."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from anchor_jax.backends import backward, xla_few_rows
from anchor_jax.backends.target import Target
from anchor_jax.backends.tasks import (
    Answer,
    Attend,
    Attended,
    Backward,
    FewRows,
    Gradients,
    Plan,
    Select,
    Task,
)
from anchor_jax.core.online_softmax import Softmax
from anchor_jax.core.scoring import Scoring


class Shape(NamedTuple):
    """What the best tiling of a call depends on."""

    dtype: DTypeLike
    head_dim: int
    step: int
    keys: int


class Backend(abc.ABC):
    """Only `select` and `attend` must be written. A backend is hashable, and holds no arrays."""

    # GPU kernels are tried in a child process before their first use, and a CPU interprets them.
    has_kernels = False
    has_gradient_kernels = False  # They get a verdict of their own.
    # Host callbacks must be seen while tracing, so such a backend cannot wait for lowering.
    has_callbacks = False

    @abc.abstractmethod
    def select(self, task: Select, plan: Plan) -> jax.Array:
        """uint32 [B, N, plan.groups, planes, ceil(S / 32)]: each key's code. See `sampling.py`."""

    @abc.abstractmethod
    def attend(self, task: Attend, plan: Plan) -> Attended:
        """Rows that are not real come out as zeros."""

    def gradients(self, task: Backward, plan: Plan) -> Gradients:
        """In any float dtype. Zeros for what is not real."""
        return backward.gradients(task, plan)

    def attend_few(self, task: FewRows, scoring: Scoring) -> Softmax:
        """Unfinished, over [B, T, N], and with no sink logits. Rows not real hold anything."""
        return xla_few_rows.attend(task, scoring)

    def objection(self, dtype: DTypeLike, head_dim: int, target: Target | None) -> str | None:
        """Why it cannot serve such arrays, as the rest of a sentence. The target may be unknown."""
        return None

    def candidates(self, shape: Shape, target: Target) -> Sequence[tuple[int, ...]]:
        """The tilings that the sweep should time. The first is the default for this shape."""
        return ()

    def configured(self, target: Target, **options: Any) -> "Backend":
        """Ready for `target`. The options are `tiling` and, if it has kernels, `interpret`."""
        return self

    def anchors(self, task: Select, plan: Plan) -> jax.Array | None:
        """The first stage alone, for the benchmark: one whole sequence's anchors, in any shape."""
        return None

    def answer(self, task: Task, plan: Plan) -> Answer:
        """Where every call of the op arrives."""
        if isinstance(task, Backward):
            found = self.gradients(task, plan)
            # Those of keys and values may yet be summed over devices.
            return Gradients(
                found.query.astype(task.query.dtype),
                found.key.astype("float32"),
                found.value.astype("float32"),
            )
        return self.select(task, plan) if isinstance(task, Select) else self.attend(task, plan)
