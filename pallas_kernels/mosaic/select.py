"""The selection kernel: estimates, probes, union and draw in one pass, and each key's code out."""

import dataclasses

import jax
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels import sampling
from anchor_jax.pallas_kernels.blocks import WORD
from anchor_jax.pallas_kernels.mosaic.options import Options
from anchor_jax.pallas_kernels.mosaic.sweep import Sweep


def select_keys(
    key: jax.Array,
    origin: jax.Array,
    weights: jax.Array,
    thresholds: jax.Array,
    stops: jax.Array,
    lows: jax.Array | None = None,
    offsets: jax.Array | None = None,
    seeds: jax.Array | None = None,
    *,
    cap: float | None = None,
    options: Options,
) -> jax.Array:
    """See `Sweep` for the arguments.

    Returns uint32 [B, K, lists, planes, ceil(S / 32)]. Outside a list's candidates it is anything.
    """
    return _planes(
        Sweep(key, origin, weights, thresholds, stops, lows, offsets, seeds, cap, options)
    )


def _planes(sweep: Sweep) -> jax.Array:
    """Probes that shared memory has no room for take a further sweep."""
    terms = sweep.most_terms
    if sweep.weights.shape[2] > terms:
        tests = terms - sweep.powers + 1
        first = _with_tests(sweep, slice(terms), slice(tests))
        rest = _with_tests(sweep, slice(terms, None), slice(tests, None))
        return sampling.likelier(_planes(first), _planes(rest))
    octets = sweep.run()[:, :, : 4 * pl.cdiv(sweep.key.shape[1], WORD)].swapaxes(2, 3)
    return sampling.planes_of(octets, 1 if sweep.seeds is None else sampling.PLANES)


def _with_tests(sweep: Sweep, terms: slice, tests: slice) -> Sweep:
    return dataclasses.replace(
        sweep,
        weights=sweep.weights[:, :, terms],
        thresholds=sweep.thresholds[:, :, tests],
        offsets=None if sweep.offsets is None else sweep.offsets[:, :, tests],
    )
