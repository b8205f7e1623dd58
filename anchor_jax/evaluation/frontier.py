"""Calibration, steps 3 and 4: the best plan at each price, and the search among those plans."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

from anchor_jax.evaluation.curves import Curves
from anchor_jax.evaluation.subject import Layout

_GRAIN = 0.125  # In nats, of the budgets that a head may get. The curves are interpolated there.
# A head's worst rows are rare, so one text flatters some heads. Each is charged this share of the
# mean head's error as well.
_CAUTION = 0.1
_WIDEST_GAP = 0.005  # In density, from one plan to the next.
NEAR = 0.01  # A miss in density that is worth three tries and no more.


@dataclasses.dataclass(frozen=True)
class Frontier:
    """Plans from the sparsest to the densest, and what the curves expect of each."""

    budgets: np.ndarray  # [plans, L, N]
    densities: np.ndarray  # [plans]
    errors: np.ndarray  # [plans], in about the units of KL.

    @classmethod
    def of(cls, curves: Curves, layout: Layout) -> "Frontier":
        nats = np.arange(float(curves.nats[0]), float(curves.nats[-1]) + _GRAIN / 2, _GRAIN)
        choices = np.array([float(f"{x:.2g}") for x in np.exp(-nats)])  # The budgets, as saved.

        def interpolated(tried: np.ndarray) -> np.ndarray:
            by_head = tried.reshape(-1, len(curves.nats))
            return np.array([np.interp(nats, curves.nats, curve) for curve in by_head])

        # From here on, a head is one of any global layer.
        densities = interpolated(curves.densities)  # [heads, choices]
        errors = np.exp(interpolated(np.log(curves.errors + 1e-30)))
        errors += _CAUTION * errors.mean(0)
        heads = np.arange(len(errors))

        # A pick is an index into `choices` for each head.
        prices = errors.mean(0).max() * np.geomspace(1e4, 1e-10, 1400)
        at_prices = [(errors + price * densities).argmin(1) for price in prices]
        densest = np.full(len(heads), len(choices) - 1)
        picks = _without_gaps([*at_prices, densest], lambda pick: densities[heads, pick].mean())

        # Sliding layers do not read their budgets.
        budgets = np.full((len(picks), *layout.layers_and_heads), choices[-1])
        budgets[:, layout.global_layers] = choices[picks].reshape(-1, *curves.errors.shape[:2])
        return cls(budgets, densities[heads, picks].mean(1), errors[heads, picks].sum(1))

    def reach(self, density: float, density_of: Callable[[np.ndarray], float]) -> np.ndarray:
        """The budgets whose measured density is within 1% of `density`, or the nearest tried."""
        aim = density
        misses: dict[int, float] = {}  # By plan.
        for tries in range(1, 7):
            plan = int(np.abs(self.densities - aim).argmin())
            misses[plan] = density_of(self.budgets[plan]) - density
            nearest = min(misses, key=lambda tried: abs(misses[tried]))
            if abs(misses[nearest]) < max(0.01 * density, NEAR if tries >= 3 else 0):
                break
            aim = self.densities[plan] - misses[plan]
            if tries >= 3 and min(misses.values()) < 0 < max(misses.values()):
                # The curves are far off here, so go between the plans on either side.
                rising = sorted(misses, key=lambda tried: misses[tried])
                aim = float(np.interp(0, sorted(misses.values()), self.densities[rising]))
        return self.budgets[nearest]

    def within(self, max_kl: float, kl_of: Callable[[np.ndarray], float]) -> np.ndarray:
        """Budgets that were measured to meet `max_kl`, and by under a fifth if any are found."""
        failed = -1
        passed = none = len(self.errors)
        aim = 0.9 * max_kl
        for tries in range(10):
            if passed - failed < 2 or (tries >= 4 and passed != none):
                break
            plan = int(np.clip((self.errors > aim).sum(), failed + 1, passed - 1))
            kl = kl_of(self.budgets[plan])
            if kl <= max_kl:
                passed = plan
            else:
                failed = plan
            if 0.8 * max_kl <= kl <= max_kl:
                break
            # Correct the curves by what was measured. Later tries aim lower and lower.
            aim = self.errors[plan] * 0.9 * max_kl / max(kl, 1e-30) / 2 ** max(tries - 2, 0)
        if passed == none:
            raise ValueError(
                f"no plan reached KL {max_kl:g}, which rounding may exceed; ask for more"
            )
        return self.budgets[passed]


def _without_gaps(picks: list[np.ndarray], density_of: Callable[[np.ndarray], float]) -> np.ndarray:
    """[plans, heads]. With few heads, one price can move the density far, so steps go between."""
    filled = picks[:1]
    for before, after in itertools.pairwise(picks):
        if density_of(after) - density_of(before) > _WIDEST_GAP:
            steps = np.abs(after - before).max()
            filled += list(np.linspace(before, after, steps + 1)[1:-1].round().astype(int))
        filled.append(after)
    return np.array(filled)
