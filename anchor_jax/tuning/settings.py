"""What decides a run's weights, apart from its model and its data."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Named as the flags of `anchor-jax tune`. The defaults are those of QuZO on labels."""

    method: str = "quzo"
    estimator: str = "guided"
    full: bool = False
    rank: int = 8
    steps: int = 300
    batch_size: int = 8
    row_length: int = 8192
    lr: float = 1e-2
    eps: float = 0.05
    clip: float = 5.0
    queries: int = 1
    perturbation_bits: int | None = 4
    free_stripes: bool = False
    seed: int = 0

    def learning_rate(self, step: int) -> float:
        """QuZO's. It falls in a line to zero, which averages out the noise of the last steps."""
        return self.lr * (1 - step / self.steps)

    def used(self) -> dict[str, object]:
        """Those that its method reads."""
        unused = UNUSED.get(self.method) or UNUSED.get(self.estimator, ())
        return {name: x for name, x in vars(self).items() if name not in unused}


# The settings that a method, or one of QuZO's estimators, has no use for.
UNUSED: dict[str, tuple[str, ...]] = {
    "guided": ("full", "clip", "queries", "free_stripes"),
    "backprop": ("estimator", "full", "eps", "queries", "perturbation_bits", "free_stripes"),
}

GUIDED = Settings()
PAPER = Settings(estimator="paper", eps=2e-3)
FULL = Settings(estimator="paper", full=True, lr=1e-6, eps=1e-3)
BACKPROP = Settings(method="backprop", lr=1e-3, clip=1.0)

# A run resumes under the defaults that it began with, so a folder's version fixes them for good.
IMPLIED_IN_VERSION_1: dict[str, Any] = {"method": "quzo", "estimator": "paper"}  # Not stored.
_LORA_1 = Settings(
    rank=8,
    steps=300,
    batch_size=8,
    lr=1e-2,
    eps=2e-3,
    clip=5.0,
    queries=1,
    perturbation_bits=4,
    **IMPLIED_IN_VERSION_1,
)
_FULL_1 = dataclasses.replace(_LORA_1, full=True, lr=1e-6, eps=1e-3)


def with_defaults(given: Mapping[str, Any], version: int, has_choices: bool) -> Settings:
    """The `given` settings, of a run whose folder has that version.

    Args:
        has_choices: Whether every training example has them, as the guided estimator needs.
    """
    estimator = given.get("estimator")
    if estimator == "guided" and not has_choices:
        raise ValueError(
            "--estimator guided needs completions that are labels, or choices in every record; "
            "use --estimator paper or --method backprop"
        )
    if given.get("method") == "backprop":
        usual = BACKPROP
    elif version == 1:
        usual = _FULL_1 if given.get("full") else _LORA_1
    elif has_choices and estimator != "paper" and not any(map(given.get, UNUSED["guided"])):
        usual = GUIDED
    else:
        usual = FULL if given.get("full") else PAPER
    return dataclasses.replace(usual, **given)
