"""Selection, written once. A backend supplies the anchors, and sweeps the keys past the tests."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from anchor_jax.core.scoring import Scoring
from anchor_jax.pallas_kernels import sampling
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import AnchorConfig, probes_of, with_defaults
from anchor_jax.selection.estimate import Blocks
from anchor_jax.selection.rule import RULES, Rule

# Under a budget, a block keeps every key whose estimated weight, relative to its anchor, is over
# `budget / _BLOCK_DIVISOR`; and a probe every key whose weight is over `budget / _PROBE_DIVISOR`.
_BLOCK_DIVISOR = 40.0
_PROBE_DIVISOR = 3.2
# One group's estimates are a noisy guide to what the next one wants. Its sample is then best spread
# more evenly: a chance of `p` becomes `(p / exp(_NEXT_GROUP_NATS)) ** _NEXT_GROUP_POWER`.
_NEXT_GROUP_NATS = 1.0
_NEXT_GROUP_POWER = 0.5


@dataclasses.dataclass(frozen=True)
class Selection:
    """What is known of it when tracing."""

    rule: Rule
    is_sampled: bool  # Under a budget, keys below the threshold are sampled, and not dropped.
    probes: int
    is_for_next_group: bool = False  # See `op/lookahead.py`.

    @classmethod
    def of(cls, config: AnchorConfig) -> "Selection":
        return cls(RULES[config.rule], with_defaults(config).budget is not None, probes_of(config))

    @property
    def planes(self) -> int:
        """The bits of a key's code."""
        return sampling.PLANES if self.is_sampled else 1


class Tests(NamedTuple):
    """What a sweep holds every key to. See `estimate.py` for a test, and `sampling.py` for a code.

    A block has its pooled test first, and then one for each probe. A key's *margin* is its largest
    `estimate - threshold` over all the tests of a group.
    """

    # float32 [..., blocks, terms, H, D]: one for each power of the key, then one for each probe.
    weights: jax.Array
    thresholds: jax.Array  # float32 [..., blocks, 1 + probes, H]
    offsets: jax.Array | None  # Like the thresholds, under a soft cap.
    seeds: jax.Array | None  # int32 [...], of each group's draws. None draws nothing.
    scoring: Scoring  # For its soft cap.

    @property
    def powers(self) -> int:
        """The terms of the pooled test: 2 if it has one for the keys' squares, or else 1."""
        return self.weights.shape[-3] - (self.thresholds.shape[-2] - 1)

    def lowered(self, nats: float) -> "Tests":
        """With every margin lower by `nats`."""
        return self._replace(thresholds=self.thresholds + nats)

    def scaled(self, factor: float) -> "Tests":
        """With every margin multiplied by `factor`."""
        cap = self.scoring.cap
        return self._replace(
            weights=self.weights * factor,
            thresholds=self.thresholds * factor,
            offsets=None if self.offsets is None else self.offsets * factor,
            scoring=dataclasses.replace(self.scoring, cap=cap and cap * factor),
        )


def tests_for(
    selection: Selection,
    blocks: Blocks,
    anchors: jax.Array,
    candidates: tuple[jax.Array, jax.Array],
    limit: jax.Array,
    sink_logits: jax.Array | None,
) -> Tests:
    """Those of some groups. `...` runs over the groups, and H over the heads that share keys.

    Args:
        blocks: [..., blocks].
        anchors: [..., blocks, 128, H], without the sink logits.
        candidates: Each group's `low` and `high`, [...].
        limit, sink_logits: Each head's theta or budget, and its logit. They broadcast to [..., H].
    """
    rule = selection.rule
    limit = limit[..., None, None, :]  # For every block and test.
    if sink_logits is not None:
        anchors = rule.with_sink_logits(anchors, sink_logits[..., None, None, :])

    if selection.is_sampled:
        theta = jnp.log(_BLOCK_DIVISOR / limit)
        probe_theta = jnp.log(_PROBE_DIVISOR / limit)
        seeds = sampling.seeds_for(*candidates)
    else:
        theta = limit
        probe_theta = limit - math.log(BLOCK)  # What its 1/128 of the block would keep.
        seeds = None

    tests = [(blocks.pooled(rule, anchors, is_sampled=selection.is_sampled), theta)]
    if selection.probes:
        tests.append((blocks.probes(anchors, selection.probes), probe_theta))
    weights = jnp.concatenate([test.weights for test, _ in tests], -3)
    thresholds = jnp.concatenate([test.thresholds(nats) for test, nats in tests], -2)
    offsets = [test.offset for test, _ in tests if test.offset is not None]
    joined = Tests(
        weights,
        thresholds,
        jnp.concatenate(offsets, -2) if offsets else None,
        seeds,
        blocks.scoring,
    )
    if selection.is_sampled and selection.is_for_next_group:
        return joined.lowered(_NEXT_GROUP_NATS).scaled(_NEXT_GROUP_POWER)
    return joined
