"""What a backend is asked, and what it answers. The arrays have been checked."""

import dataclasses
from typing import NamedTuple

import jax

from anchor_jax.core.mask import Mask


class Select(NamedTuple):
    """Find the stripes. The answer is the words of `Stripes`."""

    query: jax.Array
    key: jax.Array
    mask: Mask
    limit: jax.Array  # float32 [B, N]: each head's theta, or its budget.


class SelectAndAttend(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    mask: Mask
    limit: jax.Array


class AttendOnStripes(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    mask: Mask
    words: jax.Array


type Attend = SelectAndAttend | AttendOnStripes
type Task = Select | Attend


class Attended(NamedTuple):
    out: jax.Array  # [B, T, N, D]
    lse: jax.Array  # float32 [B, T, N]
    kept: jax.Array  # int32 [B, N, groups]: how many stripes


type Answer = Attended | jax.Array


@dataclasses.dataclass(frozen=True)
class Scoring:
    """How a query and a key make a score."""

    scale: float


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is known when tracing."""

    rule: str
    step: int
    by_budget: bool
    scoring: Scoring
    groups: int  # Enough to cover the query array, from its first row's group.
    probes: int
    summaries: bool

    @property
    def weighs_rows(self) -> bool:
        """Whether the level must follow the rows' mass. See `Blocks.pooled`."""
        return self.by_budget and self.rule == "variance"
