"""The `xla` backend's sweep over the keys of one KV head, a chunk at a time."""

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

_CHUNK = 2048  # Keys in one step.


class Keys(NamedTuple):
    powers: jax.Array  # [chunks, 2, chunk, D]: the keys less their origin, and the squares of that.

    @classmethod
    def of(cls, centred: jax.Array, dtype: DTypeLike) -> "Keys":
        """From float32 [S, D], for keys that came in `dtype`."""
        length, head_dim = centred.shape
        chunk = min(_CHUNK, ceil_div(length, WORD) * WORD)
        chunks = pad_to(centred, 0, length + -length % chunk).reshape(-1, chunk, head_dim)
        return cls(jnp.stack([chunks, jnp.square(chunks)], 1).astype(operand_dtype(dtype)))

    def sweep(self, low: jax.Array, high: jax.Array, tests: Tests) -> jax.Array:
        """The codes [groups, H, planes, W] of the candidates, which are `[low, high)` [groups]."""
        chunks, _, chunk, head_dim = self.powers.shape
        groups, _, _, heads = tests.thresholds.shape

        # XLA fuses and vectorises a chain over leading axes, but not a reduction over inner ones.
        def blocks_first(x: jax.Array) -> jax.Array:
            """[groups, blocks, n, ...] to [n, blocks, groups, ...]."""
            return x.swapaxes(0, 2)

        weights = blocks_first(tests.weights).astype(self.powers.dtype)
        of_keys = jnp.concatenate([weights[:1], weights[tests.powers :]])
        thresholds = blocks_first(tests.thresholds)[..., None]

        def products(weights: jax.Array, features: jax.Array) -> jax.Array:
            """[..., D] and [chunk, D] to [..., chunk]."""
            flat = jnp.einsum(
                "rd,cd->rc",
                weights.reshape(-1, head_dim),
                features,
                precision=precision_for(features.dtype),
                preferred_element_type=jnp.float32,
            )
            return flat.reshape(*weights.shape[:-1], chunk)

        def margins_in(number: jax.Array) -> jax.Array:
            """[groups, heads, chunk]."""
            estimates = list(products(of_keys, self.powers[number, 0]))  # For each test.
            if tests.powers == 2:
                estimates[0] += products(weights[1], self.powers[number, 1])
            if tests.offsets is not None:
                offsets = blocks_first(tests.offsets)[..., None]
                estimates = [
                    tests.scoring.capped(x + y) for x, y in zip(estimates, offsets, strict=True)
                ]
            margins = (x - y for x, y in zip(estimates, thresholds, strict=True))
            return functools.reduce(jnp.maximum, (block for test in margins for block in test))

        def one_chunk(number: jax.Array, octets: jax.Array) -> jax.Array:
            margins, ids = margins_in(number), number * chunk + jnp.arange(chunk)
            if tests.seeds is None:
                codes = jnp.where(margins < 0, 0, 1)  # A NaN keeps its key.
            else:
                codes = sampling.sampled_codes(margins, ids, tests.seeds[:, None, None])
            placed = lax.optimization_barrier(sampling.by_byte(codes) << (ids & 7))
            return octets.at[:, :, number].set(placed.reshape(groups, heads, -1, 8).sum(-1))

        first, stop = hull(low, high)
        octets = jnp.zeros((groups, heads, chunks, chunk // 8), jnp.int32)
        octets = lax.fori_loop(first // chunk, -(-stop // chunk), one_chunk, octets)
        planes = 1 if tests.seeds is None else sampling.PLANES
        return sampling.planes_of(lax.collapse(octets, 2, 4), planes)
