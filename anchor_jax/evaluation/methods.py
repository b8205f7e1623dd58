"""Sparse attention methods as masks, for comparison only. They are our reimplementations.

Each gives every (query, key) pair a priority, and keeps the pairs at or above a cut. So one cut,
shared by all heads, is the method's knob, and any density can be asked of any method. Every method
keeps the diagonal block.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from anchor_jax.core.online_softmax import scores_of
from anchor_jax.core.scoring import Scoring
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.estimate import Blocks, Moments
from anchor_jax.selection.rule import RULES

STEP = 4
GROUP = STEP * BLOCK
_SLASHES_PER_COLUMN = 4
_SLASH_TILE, _FIRST_COLUMNS, _NEAREST_DIAGONALS = 64, 30, 100
_FLEX_TAU, _FLEX_LEAST_BLOCKS = 0.1, 4  # As in its README: a minimum budget of 512 tokens.
_STRIDE = 8


@dataclasses.dataclass(frozen=True)
class Strip:
    """One group of one head. The head's length is a multiple of the group's."""

    query: jax.Array  # The whole head's, scaled: float32 [T, D].
    key: jax.Array
    start: int

    @property
    def stop(self) -> int:
        return self.start + GROUP

    @property
    def rows(self) -> jax.Array:
        return jnp.arange(self.start, self.stop)[:, None]

    @property
    def columns(self) -> jax.Array:
        return jnp.arange(self.stop)

    @functools.cached_property
    def scores(self) -> jax.Array:
        scores = scores_of(self.query[self.start : self.stop], self.key[: self.stop])
        return jnp.where(self.columns <= self.rows, scores, -jnp.inf)

    @functools.cached_property
    def weights(self) -> jax.Array:
        return jax.nn.softmax(self.scores)

    def priorities(self, method: "Method") -> jax.Array:
        """[GROUP, stop], and -inf above the diagonal."""
        is_diagonal = self.columns // BLOCK == self.rows // BLOCK
        ranked = jnp.where(is_diagonal, jnp.inf, jnp.maximum(method(self), -1e30))
        return jnp.where(self.columns <= self.rows, ranked, -jnp.inf)


type Method = Callable[[Strip], jax.Array]


def strips(query: jax.Array, key: jax.Array) -> Iterator[Strip]:
    query, key = query.astype(jnp.float32) / query.shape[1] ** 0.5, key.astype(jnp.float32)
    return (Strip(query, key, start) for start in range(0, len(query), GROUP))


def anchor(strip: Strip, rule: str, anchored: bool = True, in_blocks: bool = False) -> jax.Array:
    """AnchorAttention: the priority is `estimate - anchor`, so the cut is `-theta`."""
    is_exact = (strip.columns < BLOCK) | (strip.columns >= strip.start - BLOCK)
    if strip.start <= 2 * BLOCK:
        return jnp.full(strip.stop, jnp.inf)
    exact = jnp.concatenate([strip.scores[:, :BLOCK], strip.scores[:, strip.start - BLOCK :]], 1)
    anchors = exact.max(1) if rule == "mean" else jax.nn.logsumexp(exact, 1)
    centre = strip.key[BLOCK : strip.start - BLOCK].mean(0)
    weights, level, _ = Blocks.of(
        strip.query[strip.start : strip.stop].reshape(STEP, BLOCK, 1, -1),
        jnp.ones((STEP, BLOCK), bool),
        Moments(centre[None], *jnp.zeros((2, 1, len(centre)))),
        Scoring(1.0),  # The query is scaled already.
    ).pooled(RULES[rule], anchors.reshape(STEP, BLOCK, 1) * anchored)
    keys = strip.key[: strip.stop] - centre
    powers = enumerate(jnp.unstack(weights[:, :, 0], axis=1), 1)
    margins = sum(scores_of(w, keys**power) for power, w in powers) - level[:, 0]
    if in_blocks:
        margins = jax.nn.logsumexp(margins.reshape(STEP, -1, BLOCK), 2).repeat(BLOCK, 1)
    return jnp.where(is_exact, jnp.inf, margins.max(0))


def streaming(strip: Strip) -> jax.Array:
    """StreamingLLM: a sink of 128 keys, and the nearest keys."""
    return jnp.where(strip.columns < BLOCK, jnp.inf, strip.columns - strip.rows)


def vertical_slash(strip: Strip) -> jax.Array:
    """MInference: the columns and diagonals that the last 64 queries weigh most.

    The first 30 columns and the nearest 100 diagonals always stay. Each 64 rows cover a diagonal
    with a square of 64 keys.
    """
    columns, diagonals = (
        _ranks(x.at[:always].set(jnp.inf)).astype(jnp.float32).at[:always].set(-jnp.inf)
        for x, always in zip(_lines(strip, 64), (_FIRST_COLUMNS, _NEAREST_DIAGONALS), strict=True)
    )
    # Entry i is the best of the 64 diagonals up to i, which are those whose squares reach a key
    # that lies i before the last of the 64 rows.
    behind = [(_SLASH_TILE - 1, 0)]
    covered = jax.lax.reduce_window(diagonals, jnp.inf, jax.lax.min, (_SLASH_TILE,), (1,), behind)
    last_rows = strip.rows[_SLASH_TILE - 1 :: _SLASH_TILE]
    by_slash = covered[jnp.maximum(last_rows - strip.columns, 0)].repeat(_SLASH_TILE, 0)
    return -jnp.minimum(columns[: strip.stop] * _SLASHES_PER_COLUMN, by_slash)


def flex_prefill(strip: Strip) -> jax.Array:
    """FlexPrefill: blocks, up to a share gamma of the estimated mass. The cut is `1 - gamma`.

    A head counts the single columns, and diagonals, that hold that share of its last block's
    attention, and takes as many blocks of them as those would fill. If its pooled estimate predicts
    that attention, it takes the minimum of them, and selects by the estimate instead.
    """
    count = len(strip.key) // BLOCK
    queries, keys = (x.reshape(count, BLOCK, -1).mean(1) for x in (strip.query, strip.key))
    pooled = jax.nn.softmax(scores_of(queries, keys), where=jnp.tri(count, dtype=bool))
    lines = _lines(strip, BLOCK)
    true = lines[0].reshape(count, BLOCK).sum(1)
    middle = (pooled[-1] + true) / 2
    divergence = sum(jax.scipy.special.rel_entr(x, middle).sum() for x in (pooled[-1], true)) / 2
    is_predicted = divergence < _FLEX_TAU**2

    def by_block(shares: jax.Array) -> jax.Array:
        ranks = _ranks(shares.reshape(count, BLOCK).sum(1).at[0].set(jnp.inf))
        left = jnp.cumsum(jnp.sort(shares))[::-1]  # After the largest i shares.
        earned = jnp.where(is_predicted, -jnp.inf, left[ranks * BLOCK - 1])
        return jnp.where(ranks < _FLEX_LEAST_BLOCKS, jnp.inf, earned)

    columns, diagonals = map(by_block, lines)
    apart = jnp.maximum(jnp.arange(count)[:, None] - jnp.arange(count), 0)
    by_estimate = (_tail(pooled.ravel()).reshape(count, count) - pooled) / count
    ranked = jnp.maximum(columns, diagonals[apart])
    ranked = jnp.maximum(ranked, jnp.where(is_predicted, by_estimate, -jnp.inf))
    mine = ranked[strip.start // BLOCK : strip.stop // BLOCK, : strip.stop // BLOCK]
    return mine.repeat(BLOCK, 0).repeat(BLOCK, 1)


def x_attention(strip: Strip) -> jax.Array:
    """XAttention: blocks, by a softmax of the mean scores on the antidiagonals of 8 x 8 squares.

    Each block of queries takes its first block, its own, and then the heaviest, until they hold a
    share of that softmax. The cut is what they may leave.
    """
    squares = strip.query[strip.start : strip.stop].reshape(GROUP // _STRIDE, _STRIDE, -1)
    keys = strip.key[: strip.stop].reshape(strip.stop // _STRIDE, -1)
    scores = scores_of(squares[:, ::-1].reshape(len(squares), -1), keys) / _STRIDE
    weights = jax.nn.softmax(scores, where=strip.columns[::_STRIDE] <= strip.rows[::_STRIDE])
    side = BLOCK // _STRIDE
    shares = weights.reshape(STEP, side, -1, side).sum(3).mean(1)
    blocks = strip.columns[::BLOCK]
    is_forced = (blocks == 0) | (blocks == strip.rows[::BLOCK])
    ranked = jnp.where(is_forced, jnp.inf, jax.vmap(_tail)(jnp.where(is_forced, 0, shares)))
    return ranked.repeat(BLOCK, 0).repeat(BLOCK, 1)


def best(strip: Strip, width: int) -> jax.Array:
    """The tiles of 128 queries by `width` keys that truly hold the most attention."""
    mass = strip.weights.reshape(STEP, BLOCK, -1).mean(1).reshape(STEP, -1, width).mean(2)
    return mass.repeat(BLOCK, 0).repeat(width, 1)


def _lines(strip: Strip, last: int) -> tuple[jax.Array, jax.Array]:
    """The mean attention of the head's last queries, by key and by distance."""
    positions = jnp.arange(len(strip.key))
    back = positions[-last:, None] - positions
    weights = jax.nn.softmax(scores_of(strip.query[-last:], strip.key), where=back >= 0)
    by_distance = jnp.where(back >= 0, jnp.take_along_axis(weights, jnp.maximum(back, 0), 1), 0)
    return weights.mean(0), by_distance.mean(0)


def _ranks(x: jax.Array) -> jax.Array:
    """0 for the largest."""
    return jnp.argsort(jnp.argsort(-x))


def _tail(shares: jax.Array) -> jax.Array:
    """Each share, plus all the smaller ones."""
    order = jnp.argsort(shares)
    return jnp.zeros_like(shares).at[order].set(jnp.cumsum(shares[order]))


METHODS: dict[str, Method] = {
    "variance rule": functools.partial(anchor, rule="variance"),
    "mean rule": functools.partial(anchor, rule="mean"),
    "mean rule, no anchor": functools.partial(anchor, rule="mean", anchored=False),
    "variance rule, in blocks": functools.partial(anchor, rule="variance", in_blocks=True),
    "StreamingLLM": streaming,
    "vertical-slash": vertical_slash,
    "FlexPrefill": flex_prefill,
    "XAttention": x_attention,
    "best stripes": functools.partial(best, width=1),
    "best blocks": functools.partial(best, width=BLOCK),
}
