"""The result of selection, as data."""

import dataclasses

import jax
import jax.numpy as jnp

from anchor_jax.core import bits
from anchor_jax.core.mask import Mask
from anchor_jax.pallas_kernels import sampling


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Stripes:
    """The candidate keys that each group of each query head keeps. Made by `select_stripes`.

        stripes = select_stripes(query, key)
        stripes.density.mean(), stripes.mask()[0, head, group], stripes.weights()[0, head, group]

    It is a pytree, so it passes through `jit`. For each group and key, it takes four bits under a
    budget, and one under a theta.
    """

    _planes: jax.Array  # uint32 [B, N, G, planes, ceil(S / 32)]: see `sampling.py`.
    _mask: Mask
    _step: int = dataclasses.field(metadata={"static": True})
    _queries: int = dataclasses.field(metadata={"static": True})
    _keys: int = dataclasses.field(metadata={"static": True})

    def mask(self) -> jax.Array:
        """bool [B, N, groups, S], from the first query's group. Sink and window are not set."""
        return bits.unpack(bits.union(self._planes), self._keys)

    def weights(self) -> jax.Array:
        """float32, like `mask`: how many keys each stripe stands for, and 0 for any other key."""
        return weights_of(self._planes, self._keys)

    @property
    def density(self) -> jax.Array:
        """float32 [B, N]: attended pairs over visible pairs, with sink and window.

        Every real row counts, so left padding that is given as a segment does too.
        """
        return self._mask.density(self._step, bits.count(bits.union(self._planes)))


def weights_of(planes: jax.Array, keys: int) -> jax.Array:
    """uint32 [..., planes, W] to float32 [..., keys]."""
    codes = bits.numbers_at(planes, jnp.arange(keys))
    return jnp.where(codes > 0, jnp.exp(sampling.log_weights(codes)), 0)
