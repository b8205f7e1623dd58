"""Calibration, steps 3 and 4: the best plan at each price, and the search among those plans."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

from anchor_jax.evaluation.curves import TRIED_NATS, Curves
from anchor_jax.evaluation.subject import Layout
from anchor_jax.system import progress

# The budgets that a head may get. Those between the tried ones are interpolated.
_NATS = np.arange(-1.5, 16.1, 0.125)
_BUDGETS = np.array([float(f"{x:.2g}") for x in np.exp(-_NATS)])
# A head's worst rows are rare, so one text flatters some heads. Each is charged this share of the
# mean head's error as well.
_CAUTION = 0.1
_WIDEST_GAP = 0.005  # In density, from one plan to the next.
_NEAR = 0.01  # A miss in density that is not worth more than three tries.


@dataclasses.dataclass(frozen=True)
class Frontier:
    """Plans from the sparsest to the densest, and what the curves expect of each."""

    budgets: np.ndarray  # [plans, L, N]
    densities: np.ndarray  # [plans]
    errors: np.ndarray  # [plans], in about the units of KL.

    @classmethod
    def of(cls, curves: Curves, layout: Layout) -> "Frontier":
        # From here on, a head is one of any global layer: [heads, len(_NATS)].
        densities = _interpolated(curves.densities)
        errors = np.exp(_interpolated(np.log(curves.errors + 1e-30)))
        errors += _CAUTION * errors.mean(0)
        heads = np.arange(len(errors))

        # A pick is an index into `_NATS` for each head.
        prices = errors.mean(0).max() * np.geomspace(1e4, 1e-10, 1400)
        at_prices = [(errors + price * densities).argmin(1) for price in prices]
        densest = np.full(len(heads), len(_NATS) - 1)
        picks = _without_gaps([*at_prices, densest], lambda pick: densities[heads, pick].mean())

        # Sliding layers do not read their budgets.
        budgets = np.full((len(picks), *layout.layers_and_heads), _BUDGETS[-1])
        budgets[:, layout.global_layers] = _BUDGETS[picks].reshape(-1, *curves.errors.shape[:2])
        return cls(budgets, densities[heads, picks].mean(1), errors[heads, picks].sum(1))

    def reach(self, density: float, density_of: Callable[[int], float]) -> int:
        """The plan whose measured density is within 1% of `density`, or the nearest one tried."""
        aim = density
        misses: dict[int, float] = {}
        for tries in range(1, 7):
            plan = int(np.abs(self.densities - aim).argmin())
            misses[plan] = density_of(plan) - density
            nearest = min(misses, key=lambda tried: abs(misses[tried]))
            if abs(misses[nearest]) < 0.01 * density:
                return nearest
            if tries >= 3 and abs(misses[nearest]) < _NEAR:
                break
            aim = self.densities[plan] - misses[plan] / max(tries - 2, 1)
        progress.note(f"The nearest plan to density {density} has {density + misses[nearest]:.3f}.")
        return nearest

    def within(self, max_kl: float, kl_of: Callable[[int], float]) -> int:
        """A plan that was measured to meet `max_kl`, and by under a fifth if one can be found."""
        failed = -1
        passed = none = len(self.errors)
        aim = 0.9 * max_kl
        for tries in range(10):
            if passed - failed < 2 or (tries >= 4 and passed != none):
                break
            plan = int(np.clip((self.errors > aim).sum(), failed + 1, passed - 1))
            kl = kl_of(plan)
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
        return passed


def _interpolated(curves: np.ndarray) -> np.ndarray:
    """From [global layers, N, tried budgets] to [heads, len(_NATS)]."""
    by_head = curves.reshape(-1, len(TRIED_NATS))
    return np.array([np.interp(_NATS, TRIED_NATS, curve) for curve in by_head])


def _without_gaps(picks: list[np.ndarray], density_of: Callable[[np.ndarray], float]) -> np.ndarray:
    """[plans, heads]. With few heads, one price can move the density far, so steps go between."""
    filled = picks[:1]
    for before, after in itertools.pairwise(picks):
        if density_of(after) - density_of(before) > _WIDEST_GAP:
            steps = np.abs(after - before).max()
            filled += list(np.linspace(before, after, steps + 1)[1:-1].round().astype(int))
        filled.append(after)
    return np.array(filled)
