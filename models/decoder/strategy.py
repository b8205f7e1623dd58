"""Replacing every layer's attention, for studies and evaluation. A prefill never does."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx

from anchor_jax.core.mask import Integers, Mask
from anchor_jax.nn import AnchorAttention, shares

type Attend = Callable[[jax.Array, jax.Array, jax.Array, Mask, Any], tuple[jax.Array, object]]


class Strategy(NamedTuple):
    """Replaces every layer's attention.

    `attend(query, key, value, mask, given)` gets the rotated query and key, and its layer's slice
    of `per_layer`. It returns the output and any records. Both of those have the heads as axis 1.
    Arrays that every layer needs go in a `jax.tree_util.Partial`. On a mesh that splits the
    tokens, every device gets all the rows.
    """

    attend: Attend
    per_layer: object = None


@dataclasses.dataclass(frozen=True)
class Replacement:
    """A strategy as one layer's `attend_with`. It sows the records on that layer's module."""

    attend: Attend
    given: object  # The layer's slice of `per_layer`.
    module: AnchorAttention
    axis: str | None  # The mesh's axis that splits the rows.
    length: int  # T, without the padding that makes the shares equal.

    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        *,
        q_offset: Integers,
        key_value_seq_lengths: Integers,
        local_window_size: int | None = None,
    ) -> jax.Array:
        mask = Mask(q_offset, key_value_seq_lengths, None, local_window_size)
        query = shares.joined(query, self.axis, self.length)
        if self.axis is not None and mask.starts_at_zero:  # Then the keys are the rows' own.
            key = key[:, : self.length]
            value = value[:, : self.length]
        out, record = self.attend(query, key, value, mask, self.given)
        self.module.sow(nnx.Intermediate, "record", record)
        return shares.own(out, self.axis)
