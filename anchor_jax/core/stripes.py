"""The result of selection, as data."""

import dataclasses

import jax

from anchor_jax.core import bits
from anchor_jax.core.mask import Mask


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Stripes:
    """The candidate keys that each group of each query head keeps. Made by `select_stripes`.

        stripes = select_stripes(query, key)
        stripes.density.mean(), stripes.mask()[0, head, group]

    It is a pytree, so it passes through `jit`. It takes one bit for each group and key.
    """

    _words: jax.Array  # uint32 [B, N, groups, ceil(S / 32)]
    _mask: Mask
    _step: int = dataclasses.field(metadata={"static": True})
    _queries: int = dataclasses.field(metadata={"static": True})
    _keys: int = dataclasses.field(metadata={"static": True})
    _summaries: bool = dataclasses.field(metadata={"static": True})

    def mask(self) -> jax.Array:
        """bool [B, N, groups, S], from the first query's group. Sink and window are not set."""
        return bits.unpack(self._words, self._keys)

    @property
    def density(self) -> jax.Array:
        """float32 [B, N]: attended pairs over visible pairs, with sink, window and summaries."""
        return self._mask.density(self._step, bits.count(self._words), self._summaries)
