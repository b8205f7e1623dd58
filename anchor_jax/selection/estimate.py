"""The selection rules, as linear tests: one for each block and key, and one for each probe and key.

A test fails key `k` if `sum_p weights[p] . (k - origin)**(p + 1) < level - theta`. Any origin
gives the same answer in exact arithmetic. One near the keys keeps a large key bias, as Qwen2 has,
from cancelling in the squares. Under a soft cap, the sum gets an offset and is capped first.

In the shapes here, H counts query heads that share their keys.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.core.scoring import Scoring
from anchor_jax.pallas_kernels.blocks import BLOCK, pad_to
from anchor_jax.selection.rule import Rule

# On real text, the variance term already overstates a block's mass by about this many nats.
_ALLOWANCE = 0.5
# A block's scores for a key have longer tails than its queries' variance says, and a key that one
# row alone needs lies in them. So sampling counts that variance this many times.
_TAILS = 1.5
_DEVIATIONS = 3.0  # How far above a row's mean candidate its best one is taken to lie.


class Moments(NamedTuple):
    """Of a group's candidates. Each is float32 [..., D]."""

    origin: jax.Array
    centre: jax.Array  # Their mean, less the origin.
    variance: jax.Array


def moments_of(key: jax.Array, segments: jax.Array | None = None) -> Moments:
    """[..., S, K, D] to [..., S // 128 + 1, K, D]: index i is of the candidates up to block i.

    They are those of the segment that the block ends in. The origin is the mean of the block that
    holds the first of them. Every group that has candidates has that block, so neither padding, nor
    a later token, nor another segment can move it.
    """
    blocks = key.shape[-3] // BLOCK + 1
    whole = pad_to(key, key.ndim - 3, blocks * BLOCK).astype(jnp.float32)
    whole = whole.reshape(*key.shape[:-3], blocks, BLOCK, *key.shape[-2:])
    ids = jnp.arange(blocks * BLOCK).reshape(blocks, BLOCK, 1, 1)
    low: jax.Array | int  # The first candidate, for each block: [..., blocks, 1, 1].
    if segments is None:
        low = BLOCK
        origin = key[..., BLOCK : 2 * BLOCK, :, :].astype(jnp.float32).sum(-3, keepdims=True)
    else:
        low = jnp.take(segments, ids[:, -1], -1, mode="clip") + BLOCK
        origin = jnp.take_along_axis(_block_sums(whole), low // BLOCK, -3, mode="clip")
    origin = jnp.where(jnp.isfinite(origin), origin / BLOCK, 0)
    centred = whole - origin[..., None, :, :]
    if segments is not None:
        centred = jnp.where(ids >= jnp.expand_dims(low, -1), centred, 0)

    def means(x: jax.Array) -> jax.Array:
        """Over the candidates up to each block."""
        axis = key.ndim - 3
        sums = _block_sums(x)
        if segments is None:
            sums = jnp.cumsum(jnp.where(ids[:, 0] >= low, sums, 0), axis)
        else:
            sums = lax.associative_scan(_joined, _Run(jnp.asarray(low), sums), axis=axis).sums
        return sums / jnp.maximum(ids[:, -1] + 1 - low, 1)

    centre = means(centred)
    variance = jnp.maximum(means(jnp.square(centred)) - jnp.square(centre), 0)
    return Moments(jnp.broadcast_to(origin, centre.shape), centre, variance)


class _Run(NamedTuple):
    """Sums over some blocks, back to the start of the last one's segment."""

    low: jax.Array  # That segment's first candidate.
    sums: jax.Array


def _joined(earlier: _Run, later: _Run) -> _Run:
    is_one_segment = earlier.low == later.low
    return _Run(later.low, jnp.where(is_one_segment, earlier.sums + later.sums, later.sums))


def _block_sums(x: jax.Array) -> jax.Array:
    """[..., blocks, 128, K, D] to [..., blocks, K, D]."""

    # For a plain sum, XLA's GPU compiler would first write all of `x` out, transposed.
    def by_pooling(x: jax.Array) -> jax.Array:
        rows = lax.collapse(x, x.ndim - 4, x.ndim - 2)
        one_block = (*[1] * (rows.ndim - 3), BLOCK, 1, 1)
        return lax.reduce_window(rows, 0.0, lax.add, one_block, one_block, "VALID")

    return lax.platform_dependent(x, cpu=lambda x: x.sum(-3), default=by_pooling)


def last_block_of(high: jax.Array) -> jax.Array:
    """Which of `moments_of`'s are for the candidates that end at `high`."""
    return high // BLOCK - 1


def centred(key: jax.Array, moments: Moments) -> jax.Array:
    """float32: each key less its block's origin."""
    wide = key.astype(jnp.float32)
    blocks = jnp.arange(key.shape[-3]) // BLOCK
    return wide - jnp.take(moments.origin, blocks, -3)


class Test(NamedTuple):
    """A block's pooled test, which has a term for each power; or its probes', with one each."""

    weights: jax.Array  # [..., terms, H, D]
    level: jax.Array  # [..., tests, H]. Infinite where there is no row to have a say.
    offset: jax.Array | None  # Like the level. With no cap, the level has taken it in.

    def thresholds(self, theta: jax.Array) -> jax.Array:
        """`level - theta`, except that what has no say has none even at an infinite theta."""
        return jnp.where(self.level == jnp.inf, jnp.inf, self.level - theta)


class Statistics(NamedTuple):
    """Of a block's scaled queries. The first two are over its rows that have a say."""

    mean: jax.Array  # [..., H, D]
    variance: jax.Array  # [..., H, D]
    centre_scores: jax.Array  # [..., 128, H]: each row's for the mean candidate, before any cap.
    # [..., 128, H]: the variance, over the candidates, of a row's score less its block's.
    spread: jax.Array


class Blocks(NamedTuple):
    """Blocks of queries, with what they know of their candidates."""

    statistics: Statistics
    # From some rows' places in their block, [..., n, H], to those rows, scaled: [..., n, H, D].
    rows_at: Callable[[jax.Array], jax.Array]
    has_say: jax.Array  # bool [..., 128]
    keys: Moments  # Each broadcasts to [..., H, D].
    scoring: Scoring

    @classmethod
    def of(cls, rows: jax.Array, has_say: jax.Array, keys: Moments, scoring: Scoring) -> "Blocks":
        """From their scaled rows, float32 [..., 128, H, D]."""
        mean = _average(rows, has_say)
        squares = jnp.square(rows - mean[..., None, :, :])
        centre = keys.origin + keys.centre
        statistics = Statistics(
            mean,
            variance=_average(squares, has_say),
            centre_scores=(rows * centre[..., None, :, :]).sum(-1),
            spread=(squares * keys.variance[..., None, :, :]).sum(-1),
        )

        def rows_at(places: jax.Array) -> jax.Array:
            return jnp.take_along_axis(rows, places[..., None], -3, mode="promise_in_bounds")

        return cls(statistics, rows_at, has_say, keys, scoring)

    def pooled(self, rule: Rule, anchors: jax.Array, is_sampled: bool = False) -> Test:
        """One test a block, from its rows' `anchors` [..., 128, H].

        The mean anchor hides rows whose own is far lower, though they lose the most. So for
        sampling, the level falls to that of the rows' mean mass, where it is clearly below.
        """
        mean = self.statistics.mean  # [..., H, D]
        origin, centre, _ = self.keys
        level = self._average(anchors[..., None])[..., 0]  # [..., H]
        offsets = [(mean * origin).sum(-1)]  # The parts of an estimate that no key changes.
        weights = mean[..., None, :, :]  # [..., terms, H, D]
        if rule.counts_spread:
            variance = self.statistics.variance
            variance = variance * _TAILS if is_sampled else variance
            # `variance . (k - centre)**2 / 2`, multiplied out by the powers of `k`.
            weights = jnp.stack([mean - variance * centre, variance / 2], -3)
            offsets.append((variance * jnp.square(centre)).sum(-1) / 2)
        if is_sampled and rule.counts_spread:
            reach = jnp.where(self.has_say[..., None], self._reach(anchors), -jnp.inf)
            top = reach.max(-2, keepdims=True)
            below = (reach - top)[..., None]
            gap = jnp.log(self._average(jnp.exp(below))) - self._average(below)
            level -= jnp.maximum(gap[..., 0] - _ALLOWANCE, 0)
        level = jnp.where(self.has_say.any(-1)[..., None], level, jnp.inf)
        return self._test(weights, level[..., None, :], [x[..., None, :] for x in offsets])

    def probes(self, anchors: jax.Array, count: int) -> Test:
        """Exact tests for the rows that are likeliest to want a key that their block does not."""
        risk = self._reach(anchors) + _DEVIATIONS * jnp.sqrt(self.statistics.spread)
        risk = jnp.where(self.has_say[..., None], risk, -jnp.inf)
        # [..., count, H]. `chosen` holds rows' places in their block.
        risk, chosen = (x.swapaxes(-1, -2) for x in lax.top_k(risk.swapaxes(-1, -2), count))
        rows = self.rows_at(chosen)
        level = jnp.take_along_axis(anchors, chosen, -2, mode="promise_in_bounds")
        is_unused = risk == -jnp.inf
        rows = jnp.where(is_unused[..., None], 0, rows)
        offset = (rows * self.keys.origin[..., None, :, :]).sum(-1)
        return self._test(rows, jnp.where(is_unused, jnp.inf, level), [offset])

    def _test(self, weights: jax.Array, level: jax.Array, offsets: list[jax.Array]) -> Test:
        if self.scoring.cap is not None:
            return Test(weights, level, functools.reduce(jnp.add, offsets))
        folded = functools.reduce(jnp.subtract, offsets, level)
        return Test(weights, jnp.where(level == jnp.inf, jnp.inf, folded), None)

    def _reach(self, anchors: jax.Array) -> jax.Array:
        """Each row's score for the mean candidate, less its anchor."""
        return self.scoring.capped(self.statistics.centre_scores) - anchors

    def _average(self, x: jax.Array) -> jax.Array:
        return _average(x, self.has_say)


def _average(x: jax.Array, has_say: jax.Array) -> jax.Array:
    """[..., 128, H, D] to [..., H, D]."""
    per_row = 1 / jnp.maximum(has_say.sum(-1), 1).astype(jnp.float32)
    return jnp.where(has_say[..., None, None], x, 0).sum(-3) * per_row[..., None, None]
