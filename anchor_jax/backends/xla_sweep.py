"""The `xla` backend's sweep: it holds the keys of one KV head to the tests, a tile at a time.

G counts the groups of a round, H the query heads of the KV head, and C the keys of a tile.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.mask import hull
from anchor_jax.core.online_softmax import operand_dtype, precision_for
from anchor_jax.pallas_kernels import sampling
from anchor_jax.pallas_kernels.blocks import WORD, pad_to
from anchor_jax.selection.select import Tests

_TILE = 2048  # Keys.


class Keys(NamedTuple):
    powers: jax.Array  # [tiles, 2, C, D]: the keys less their origin, and the squares of that.

    @classmethod
    def of(cls, centred: jax.Array, dtype: DTypeLike) -> "Keys":
        """From float32 [S, D], for keys that came in `dtype`."""
        length, head_dim = centred.shape
        width = min(_TILE, ceil_div(length, WORD) * WORD)
        tiles = pad_to(centred, 0, ceil_div(length, width) * width).reshape(-1, width, head_dim)
        return cls(jnp.stack([tiles, jnp.square(tiles)], 1).astype(operand_dtype(dtype)))

    def sweep(self, low: jax.Array, high: jax.Array, tests: Tests) -> jax.Array:
        """The keys' codes, [G, H, planes, W]. They are right for the candidates, `[low, high)`."""
        tiles, _, width, _ = self.powers.shape
        groups, _, _, heads = tests.thresholds.shape

        weights = _tests_first(tests.weights).astype(self.powers.dtype)  # [terms, blocks, G, H, D]
        # Each test's term for the keys themselves. Only the pooled one has a term for the squares.
        linear = jnp.concatenate([weights[:1], weights[tests.powers :]])
        thresholds = _tests_first(tests.thresholds)[..., None]  # [tests, blocks, G, H, 1]

        def margins_in(tile: jax.Array) -> jax.Array:
            """[G, H, C]: the largest `estimate - threshold` over a group's blocks and tests."""
            estimates = list(_products(linear, self.powers[tile, 0]))  # Each [blocks, G, H, C].
            if tests.powers == 2:
                estimates[0] += _products(weights[1], self.powers[tile, 1])
            if tests.offsets is not None:
                offsets = _tests_first(tests.offsets)[..., None]
                estimates = [
                    tests.scoring.capped(estimate + offset)
                    for estimate, offset in zip(estimates, offsets, strict=True)
                ]
            margins = (x - threshold for x, threshold in zip(estimates, thresholds, strict=True))
            return functools.reduce(jnp.maximum, (block for test in margins for block in test))

        def one_tile(tile: jax.Array, octets: jax.Array) -> jax.Array:
            margins = margins_in(tile)
            ids = tile * width + jnp.arange(width)
            if tests.seeds is None:
                codes = jnp.where(margins < 0, 0, 1)  # A NaN keeps its key.
            else:
                codes = sampling.sampled_codes(margins, ids, tests.seeds[:, None, None])
            # An *octet* holds the codes of eight keys: a byte for each plane, a bit for each key.
            placed = lax.optimization_barrier(sampling.by_byte(codes) << (ids & 7))
            return octets.at[:, :, tile].set(placed.reshape(groups, heads, -1, 8).sum(-1))

        first_key, stop_key = hull(low, high)
        octets = jnp.zeros((groups, heads, tiles, width // 8), jnp.int32)
        octets = lax.fori_loop(first_key // width, -(-stop_key // width), one_tile, octets)
        planes = 1 if tests.seeds is None else sampling.PLANES
        return sampling.planes_of(lax.collapse(octets, 2, 4), planes)


def _tests_first(x: jax.Array) -> jax.Array:
    """[G, blocks, n, ...] to [n, blocks, G, ...].

    XLA fuses and vectorises a chain over leading axes, but not a reduction over inner ones.
    """
    return x.swapaxes(0, 2)


def _products(weights: jax.Array, features: jax.Array) -> jax.Array:
    """[..., D] and [C, D] to float32 [..., C]."""
    width, head_dim = features.shape
    flat = jnp.einsum(
        "rd,cd->rc",
        weights.reshape(-1, head_dim),
        features,
        precision=precision_for(features.dtype),
        preferred_element_type=jnp.float32,
    )
    return flat.reshape(*weights.shape[:-1], width)
