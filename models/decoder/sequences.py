"""A batch of whole sequences as a caller lays it out, with padding and segments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from anchor_jax.core.mask import Integers, run_starts
from anchor_jax.pallas_kernels.blocks import pad_to


class Sequences(NamedTuple):
    """The arguments of `Llama.loss`. Each is [B, T]."""

    tokens: Integers
    mask: Integers
    segment_ids: Integers | None
    weights: Integers | None

    @property
    def is_real(self) -> Integers:
        return self.mask != 0

    def with_empty_rows(self, batch_size: int) -> "Sequences":
        return jax.tree.map(lambda x: pad_to(x, 0, batch_size), self)

    def padded_on_right(self) -> "Sequences":
        """With each sequence's real tokens moved to the front."""
        order = jnp.argsort(~self.is_real, axis=1, stable=True)
        return jax.tree.map(lambda x: jnp.take_along_axis(x, order, 1), self)

    def put_back(self, x: jax.Array) -> jax.Array:
        """Rows [B, T, width] of the layout `padded_on_right`, in this one. Padding gets zeros."""
        places = jnp.cumsum(self.is_real, 1) - 1
        moved = jnp.take_along_axis(x, places[..., None], 1, mode="clip")
        return jnp.where(self.is_real[..., None], moved, 0)

    def positions(self) -> jax.Array:
        """[B, T], once padded on the right: each token's place in its segment. Padding has 0."""
        places = jnp.arange(self.tokens.shape[1])[None]
        if (ids := self.segment_ids) is not None:
            places = places - run_starts(jnp.asarray(ids[:, 1:] == ids[:, :-1]))
        return jnp.where(self.is_real, places, 0)
