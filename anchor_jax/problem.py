"""What a backend is asked, and what it answers."""

import dataclasses
from typing import NamedTuple

import jax

from anchor_jax.geometry import Span


class Inputs(NamedTuple):
    """Checked arrays. Without `value` the task is selection; with `words` it is attention alone."""

    query: jax.Array
    key: jax.Array
    value: jax.Array | None
    span: Span
    limit: jax.Array  # float32 [B]: theta, or the budget. An array, so a search compiles once.
    words: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is known when tracing."""

    rule: str
    step: int
    by_budget: bool
    scale: float
    groups: int  # Enough to cover the query array, from its first row's group.


class Attended(NamedTuple):
    out: jax.Array  # [B, T, N, D]
    lse: jax.Array  # float32 [B, T, N]
    kept: jax.Array  # int32 [B, N, groups]: how many stripes


type Answer = Attended | jax.Array  # Selection answers with the words of `Stripes`.
