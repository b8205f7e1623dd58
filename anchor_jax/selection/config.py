"""Which keys to keep."""

import dataclasses
import math
import numbers
from typing import Literal

import jax

from anchor_jax.selection.rule import RULES

MAX_STEP = 32
MAX_PROBES = 8


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class AnchorConfig:
    """How stripes are selected.

        AnchorConfig()                 # a budget of 0.015
        AnchorConfig(budget=0.01)      # keep more keys, and lose less
        AnchorConfig(theta=12.0)       # drop keys 12 nats below the anchor
        AnchorConfig.paper()

    Attributes:
        rule: How a key's score is estimated. "mean" is the paper's; "variance" also counts how far
            a block's queries spread, and loses much less.
        theta: Drop a key whose estimate is more than this many nats below the anchor in every
            block of the group. Larger keeps more, and `inf` is dense attention.
        budget: Keep every key whose estimated weight, relative to the anchor, is over
            `budget / 40`, and a sample of the fainter ones, weighted to stand for them all.
            Smaller keeps more. Give `theta` or `budget`, not both. With neither, the variance rule
            has a budget of 0.015 and the mean rule a theta of 12.
        step: Blocks of 128 queries that share one set of stripes, from 1 to 32.
        probes: Rows of each block, from 0 to 8, that score every candidate exactly and keep what
            they alone need. None is 4 under the variance rule's budget, and otherwise 0.
    """

    rule: Literal["variance", "mean"] = "variance"
    theta: float | None = None
    budget: float | None = None
    step: int = 4
    probes: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.rule, str) or self.rule not in RULES:
            raise ValueError(f"rule must be 'variance' or 'mean', got {self.rule!r}")
        if not (_is(self.step, numbers.Integral) and 1 <= self.step <= MAX_STEP):
            raise ValueError(f"step must be an integer from 1 to {MAX_STEP}, got {self.step!r}")
        if self.theta is not None and self.budget is not None:
            raise ValueError(
                f"give theta or budget, not both; got theta={self.theta}, budget={self.budget}"
            )
        if self.theta is not None and (not _is(self.theta, numbers.Real) or math.isnan(self.theta)):
            raise ValueError(f"theta must be a number of nats, such as 10.0, got {self.theta!r}")
        if self.budget is not None and not (_is(self.budget, numbers.Real) and 0 < self.budget < 1):
            raise ValueError(
                f"budget must be above 0 and below 1, such as 0.01, got {self.budget!r}; "
                "theta=inf keeps every key"
            )
        probes = 0 if self.probes is None else self.probes
        if not (_is(probes, numbers.Integral) and 0 <= probes <= MAX_PROBES):
            raise ValueError(f"probes must be an integer from 0 to {MAX_PROBES}, got {probes!r}")
        # NumPy scalars would carry their own dtypes into the kernels.
        for name, kind in (("step", int), ("theta", float), ("budget", float), ("probes", int)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, kind(getattr(self, name)))

    def __repr__(self) -> str:
        """With the limit that applies, also where it is the default."""
        name = "theta" if with_defaults(self).budget is None else "budget"
        fields = f"rule={self.rule!r}, {name}={limit_of(self)!r}, step={self.step}"
        fields += f", probes={self.probes}" * (self.probes is not None)
        return f"AnchorConfig({fields})"

    @classmethod
    def paper(cls) -> "AnchorConfig":
        """The setting of the AnchorAttention paper."""
        return cls(rule="mean", theta=12.0, step=16)


def with_defaults(config: AnchorConfig) -> AnchorConfig:
    """The same setting, with exactly one of `theta` and `budget` given."""
    if not isinstance(config, AnchorConfig):
        raise TypeError(f"config must be an AnchorConfig, got {config!r}")
    if config.theta is None and config.budget is None:
        rule = RULES[config.rule]
        return dataclasses.replace(config, theta=rule.default_theta, budget=rule.default_budget)
    return config


def probes_of(config: AnchorConfig) -> int:
    if config.probes is not None:
        return config.probes
    return RULES[config.rule].budget_probes if with_defaults(config).budget else 0


def by_budget(config: AnchorConfig) -> AnchorConfig:
    """The setting under which a budget for each head is given. Its own budget is not used."""
    config = dataclasses.replace(config, theta=None, budget=0.5)
    return dataclasses.replace(config, probes=probes_of(config))


def at_nats(config: AnchorConfig, nats: float) -> AnchorConfig:
    """Theta `nats`, or a budget of `exp(-nats)`, whichever the config has. More keeps more."""
    if config.budget is None:
        return dataclasses.replace(config, theta=nats)
    return dataclasses.replace(config, budget=math.exp(-nats))


def limit_of(config: AnchorConfig) -> float:
    """The theta or the budget."""
    config = with_defaults(config)
    return config.budget or config.theta or 0.0


def as_flags(config: AnchorConfig) -> str:
    limit = f"--theta {config.theta:g}" if config.budget is None else f"--budget {config.budget:g}"
    more = f" --probes {config.probes}" * (config.probes is not None)
    return f"--rule {config.rule} {limit} --step {config.step}{more}"


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
