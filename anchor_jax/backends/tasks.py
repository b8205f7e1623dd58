"""What a backend is asked, and what it answers. The arrays have been checked.

In every task, query is [B, T, N, D], and key and value are [B, S, K, D]. *Planes* are the stripes
as bits, uint32 [B, N, G, planes, ceil(S / 32)]: see `pallas_kernels/sampling.py`.
"""

import dataclasses
from typing import NamedTuple

import jax

from anchor_jax.core.mask import Mask
from anchor_jax.core.scoring import Scoring
from anchor_jax.selection.select import Selection


class Select(NamedTuple):
    """Find the stripes. The answer is the planes of `Stripes`."""

    query: jax.Array
    key: jax.Array
    mask: Mask
    limit: jax.Array  # float32 [B, N]: each head's theta, or its budget.
    sink_logits: jax.Array | None = None  # float32 [B, N]. They raise the anchors.


class SelectAndAttend(NamedTuple):
    """Find the stripes and attend to them, in one pass. This is what a prefill asks."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    mask: Mask
    limit: jax.Array  # As in `Select`.
    sink_logits: jax.Array | None = None  # For the anchors alone: the op adds them to the output.


class AttendOnStripes(NamedTuple):
    """Attend to the sink, the window and the stripes that are given."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    mask: Mask
    # Those of `Stripes`, or one group's that serve for all. Only the candidates' bits are read.
    planes: jax.Array


class Backward(NamedTuple):
    """Find the gradients of `AttendOnStripes`. Rows that are not real may hold anything."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    mask: Mask
    planes: jax.Array
    lse: jax.Array  # float32 [B, T, N], from the forward pass.
    d_out: jax.Array  # [B, T, N, D]
    delta: jax.Array  # float32 [B, T, N]: `out . d_out - d_lse`.


type Attend = SelectAndAttend | AttendOnStripes
type Task = Select | Attend | Backward


class FewRows(NamedTuple):
    """Dense attention over one layer of a cache, or over one device's share of its keys."""

    query: jax.Array  # [B, T, N, D]
    keys: jax.Array  # [L, B, S, K, D]. From a sequence's `mask.stop` on, they may be NaN.
    values: jax.Array
    mask: Mask
    layer: jax.Array | int
    offset: jax.Array | int = 0  # The position of the first key.


class Attended(NamedTuple):
    out: jax.Array  # [B, T, N, D]
    lse: jax.Array  # float32 [B, T, N]
    kept: jax.Array  # int32 [B, N, G]: how many stripes each group has.


class Gradients(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array


type Answer = Attended | Gradients | jax.Array


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is known when tracing."""

    selection: Selection
    step: int  # Blocks in a group.
    scoring: Scoring  # With no sink logits.
    groups: int  # Enough to cover the query array, from its first row's group.
    starts_at_zero: bool = False  # Whether every sequence's first row is known to be at 0.
