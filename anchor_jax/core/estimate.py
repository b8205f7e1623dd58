"""The selection rules, as linear tests: one for each block and key, and one for each probe and key.

A test drops key `k` if `sum_p weights[p] . (k - origin)**(p + 1) < level - theta`. Any origin
gives the same answer in exact arithmetic. One near the keys keeps a large key bias, as Qwen2 has,
from cancelling in the squares.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.pallas_kernels.blocks import BLOCK

# On real text, the variance term already overstates a block's mass by about this many nats.
_ALLOWANCE = 0.5
_DEVIATIONS = 3.0  # How far above a row's mean candidate its best one is taken to lie.


class Moments(NamedTuple):
    """Of a group's candidates. Each is float32 [..., D]."""

    origin: jax.Array
    centre: jax.Array  # Their mean, less the origin.
    variance: jax.Array


def moments_of(key: jax.Array) -> Moments:
    """[..., S, K, D] to [..., S // 128 + 1, K, D]: entry i is of the first i blocks of candidates.

    The origin is the mean of the first such block. Every group that has candidates has it, so
    neither padding nor a later token can move it.
    """
    origin = key[..., BLOCK : 2 * BLOCK, :, :].astype(jnp.float32).sum(-3, keepdims=True) / BLOCK
    origin = jnp.where(jnp.isfinite(origin), origin, 0)
    blocks = key.shape[-3] // BLOCK
    whole = key[..., : blocks * BLOCK, :, :].astype(jnp.float32) - origin

    def means(x: jax.Array) -> jax.Array:
        sums = x.reshape(*key.shape[:-3], blocks, BLOCK, *key.shape[-2:]).sum(-3)
        sums = jnp.where(
            jnp.arange(blocks)[:, None, None] > 0, sums, 0
        )  # The sink is no candidate.
        sums = jnp.cumsum(jnp.concatenate([sums, jnp.zeros_like(origin)], -3), -3)
        return sums / (BLOCK * jnp.maximum(jnp.arange(blocks + 1), 1))[:, None, None]

    centre = means(whole)
    variance = jnp.maximum(means(jnp.square(whole)) - jnp.square(centre), 0)
    return Moments(jnp.broadcast_to(origin, centre.shape), centre, variance)


class Test(NamedTuple):
    weights: jax.Array  # [powers, ..., H, D]
    level: jax.Array  # [..., H]. Infinite where there is no row to have a say.

    def thresholds(self, theta: jax.Array) -> jax.Array:
        """`level - theta`, except that what has no say has none even at an infinite theta."""
        return jnp.where(self.level == jnp.inf, jnp.inf, self.level - theta)


class Blocks(NamedTuple):
    """Blocks of queries, with what they know of their candidates."""

    rows: jax.Array  # Scaled, float32 [..., 128, H, D].
    has_say: jax.Array  # bool [..., 128]
    keys: Moments  # Each broadcasts to [..., H, D].

    @property
    def mean(self) -> jax.Array:
        return self._average(self.rows)

    def pooled(self, rule: str, anchors: jax.Array, for_mass: bool = False) -> Test:
        """One test a block, from its rows' `anchors` [..., 128, H].

        The mean anchor hides rows whose own is far lower, though they lose the most. `for_mass`
        lowers the level to that of the rows' mean mass, where it is clearly below.
        """
        mean, (origin, centre, _) = self.mean, self.keys
        level = self._average(anchors[..., None])[..., 0] - (mean * origin).sum(-1)
        if rule == "mean":
            weights = mean[None]
        else:
            variance = self._average(jnp.square(self.rows - mean[..., None, :, :]))
            weights = jnp.stack([mean - variance * centre, variance / 2])
            level -= (variance * jnp.square(centre)).sum(-1) / 2
        if for_mass:
            reach = jnp.where(self.has_say[..., None], self._reach(anchors), -jnp.inf)
            top = reach.max(-2, keepdims=True)
            below = (reach - top)[..., None]
            gap = jnp.log(self._average(jnp.exp(below))) - self._average(below)
            level -= jnp.maximum(gap[..., 0] - _ALLOWANCE, 0)
        return Test(weights, jnp.where(self.has_say.any(-1)[..., None], level, jnp.inf))

    def probes(self, anchors: jax.Array, count: int) -> Test:
        """Exact tests for the rows that are likeliest to want a key that their block does not.

        They take the place of the 128 rows: the level is [..., count, H].
        """
        risk = self._reach(anchors) + _DEVIATIONS * jnp.sqrt(self.spread)
        risk = jnp.where(self.has_say[..., None], risk, -jnp.inf)
        risk, chosen = (x.swapaxes(-1, -2) for x in lax.top_k(risk.swapaxes(-1, -2), count))
        rows = jnp.take_along_axis(self.rows, chosen[..., None], -3, mode="promise_in_bounds")
        level = jnp.take_along_axis(anchors, chosen, -2, mode="promise_in_bounds")
        level -= (rows * self.keys.origin[..., None, :, :]).sum(-1)
        is_unused = risk == -jnp.inf
        return Test(
            jnp.where(is_unused[..., None], 0, rows)[None], jnp.where(is_unused, jnp.inf, level)
        )

    @property
    def spread(self) -> jax.Array:
        """[..., 128, H]: the variance, over the candidates, of a row's score less its block's."""
        away = self.rows - self.mean[..., None, :, :]
        return (jnp.square(away) * self.keys.variance[..., None, :, :]).sum(-1)

    def _reach(self, anchors: jax.Array) -> jax.Array:
        """Each row's score for the mean candidate, less its anchor."""
        centre = self.keys.origin + self.keys.centre
        return (self.rows * centre[..., None, :, :]).sum(-1) - anchors

    def _average(self, x: jax.Array) -> jax.Array:
        share = 1 / jnp.maximum(self.has_say.sum(-1), 1).astype(jnp.float32)
        return jnp.where(self.has_say[..., None, None], x, 0).sum(-3) * share[..., None, None]


def probe_theta(limit: jax.Array, by_budget: bool) -> jax.Array:
    """A probe keeps a key that outweighs the budget; or that its 1/128 of the block would keep."""
    return -jnp.log(limit) if by_budget else limit - math.log(BLOCK)
