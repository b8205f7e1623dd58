"""The *guide*: a sample of what each projection usually reads, to find what is new in an input.

A row's input is mostly what all rows have in common. An update along it would move them all, and
so each example would undo the last. Along its *novelty*, the part that the sample does not span,
the update moves that row and those like it.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from anchor_jax.models.decoder.taps import ByModule

# A direction is kept whole if the sample has far less in it than this share of a row's energy.
_RIDGE = 0.3
# Rounding the basis blurs a novelty that has under this share of its input's energy.
_LEAST_NEW = 1e-3


def guide_of(samples: Iterable[dict[str, np.ndarray]]) -> ByModule:
    """float16 [L, rows, inputs], from batches of a sample's inputs, each [L, rows, inputs]."""
    batches = list(samples)
    guide = {}
    for name in batches[0]:
        by_layer = zip(*(batch[name] for batch in batches), strict=True)
        guide[name] = jnp.asarray(np.stack([_basis(np.concatenate(x)) for x in by_layer]))
    return guide


def _basis(sample: np.ndarray) -> np.ndarray:
    """Rows that span `sample` [rows, inputs], and are orthonormal but for the ridge."""
    sample = sample.astype(np.float64)
    if not np.isfinite(sample).all():
        raise FloatingPointError("the model's activations are not finite")
    gram = sample @ sample.T
    # The median, since a few rows, such as a text's first, are far larger than the others.
    energies = gram.diagonal()[gram.diagonal() > 0]
    ridge = _RIDGE * np.median(energies) if len(energies) else 1.0
    lower = np.linalg.cholesky(gram + ridge * np.eye(len(gram)))
    return np.linalg.solve(lower, sample).astype(np.float16)


def novelties(basis: jax.Array, inputs: jax.Array) -> jax.Array:
    """float32 [rows, inputs], for one layer. Each has a product of 1 with its own input."""
    basis = basis.astype(jnp.float32)
    inputs = inputs.astype(jnp.float32)
    known = jnp.matmul(inputs, basis.T, precision=lax.Precision.HIGHEST)
    new = inputs - jnp.matmul(known, basis, precision=lax.Precision.HIGHEST)
    least = _LEAST_NEW * jnp.square(inputs).sum(-1, keepdims=True)
    overlap = jnp.maximum((new * inputs).sum(-1, keepdims=True), least)
    return new / jnp.where(overlap > 0, overlap, 1)
