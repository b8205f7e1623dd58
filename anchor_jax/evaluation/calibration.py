"""`calibrate`: a budget for each head, where a key saved costs the predictions the least.

1. `sensitivity.py`: how much the predictions move with each head's output.
2. `curves.py`: each head's density and error at several budgets, with the error weighed by that.
3. `frontier.py`: each head takes the budget that minimises `error + price * density`, at one price
   for all. Every price gives a plan.
4. Here: prefill with a plan, and correct the price until the goal is met.

Unlike a theta, a budget keeps its KL on a longer prompt.
"""

import dataclasses
import math

import numpy as np

from anchor_jax.evaluation import arguments, curves, divergence, sensitivity
from anchor_jax.evaluation.arguments import Tokens
from anchor_jax.evaluation.divergence import Divergence
from anchor_jax.evaluation.frontier import NEAR, Frontier
from anchor_jax.evaluation.function_subject import Logits
from anchor_jax.evaluation.subject import Layout, Subject
from anchor_jax.models import Calibration, Llama, LlamaConfig
from anchor_jax.models.calibration import Setting, config_of, made_for
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import AnchorConfig, by_budget
from anchor_jax.system import progress

_PROBES = 4  # Under either rule, unless the setting says otherwise.


class Checked(Divergence):
    """A plan's prefill of one text."""

    tokens: int
    density: float


@dataclasses.dataclass(frozen=True)
class Calibrated:
    calibration: Calibration
    fitted: Checked
    held_out: Checked | None


def calibrate(
    model: Logits | Llama,
    tokens: Tokens,
    *,
    density: float | None = None,
    max_kl: float | None = None,
    held_out: Tokens | None = None,
    attention: Setting = arguments.UNLESS_ITS_OWN,
) -> Calibration:
    """Finds a budget for each head, as `anchor-jax calibrate` does. Give `density` or `max_kl`.

        plan = calibrate(logits, tokens, density=0.25)
        out = logits(tokens, plan.attend)

        llama = llama.with_attention(calibrate(llama, tokens, density=0.25))

    Args:
        model: A function `logits(tokens, attend)` or a `Llama`, as in `measure`. A function is also
            differentiated: on 512 tokens, or on all of them if it takes no other length.
        tokens: Ids [T] or [B, T], as long as the prompts will be, and at least 1,024.
        density: Of a prefill of `tokens`. If no plan comes within 1% of it, the nearest is
            returned, and its density is printed.
        max_kl: The most KL from dense attention, in nats, on `tokens` and on `held_out`.
        held_out: Another text, which the heads' budgets are not fitted to.
        attention: Gives the rule, the step and the probes, and its own limit is not used. If none
            is given, a `Llama`'s own does.

    Returns:
        The plan. A function takes its `attend`, and a `Llama` the plan itself.
    """
    return run(model, tokens, density, max_kl, held_out, attention).calibration


def check_model(config: LlamaConfig) -> None:
    if not config.global_layers:
        raise ValueError(
            f"every layer of this {config.model_type} model has a sliding window, which is exact, "
            "so there is nothing to calibrate"
        )


def check_request(layout: Layout, step: int, density: float | None, max_kl: float | None) -> None:
    _check_goal(density, max_kl)
    least = max(2 * step, 8) * BLOCK
    if layout.longest < least:
        raise ValueError(
            f"calibrating needs at least {least:,} tokens, got {layout.longest:,}: "
            "on fewer, there is next to nothing to drop"
        )
    if layout.mask.start.any():
        raise ValueError(
            f"calibrating needs whole prompts, got q_offset={layout.mask.start.tolist()}"
        )
    if not layout.global_layers or not len(curves.tried_starts(layout, step)):
        raise ValueError(
            "there is nothing to calibrate: every layer has a sliding window, which is exact, or "
            "every segment is too short to drop a key"
        )
    floor = curves.least_density(layout, step)
    if density is not None and not floor < density <= 1:
        exact = ", the window and the last block" if layout.dense_rows else " and the window"
        raise ValueError(
            f"the density must be above {floor:.3f} and at most 1, got {density}: at "
            f"{layout.longest:,} tokens the sink{exact} take that much. More tokens or a smaller "
            "step lower it."
        )


def _check_goal(density: float | None, max_kl: float | None) -> None:
    if (density is None) == (max_kl is None):
        raise ValueError("give a density or a maximum KL, and not both")
    for name, goal in (("density", density), ("max_kl", max_kl)):
        if goal is not None and np.asarray(goal).dtype.kind not in "iuf":
            raise TypeError(f"{name} must be a number, got {goal!r}")
    if max_kl is not None and not 0 < max_kl < math.inf:
        raise ValueError(f"the maximum KL must be above 0, got {max_kl}")


def run(
    model: Logits | Llama,
    tokens: Tokens,
    density: float | None,
    max_kl: float | None,
    held_out: Tokens | None,
    attention: Setting = arguments.UNLESS_ITS_OWN,
) -> Calibrated:
    """`calibrate`, with what it measured of the plan."""
    _check_goal(density, max_kl)
    config = _by_budget_with_probes(arguments.setting_of(model, attention))
    subject = arguments.subject_of(model, tokens)
    fitted = _Text("fitted", subject, config, arguments.checked_tokens("tokens", tokens))
    other = None
    if held_out is not None:
        other = _Text("held-out", subject, config, arguments.checked_tokens("held_out", held_out))
    if isinstance(model, Llama):
        check_model(model.config)
    check_request(fitted.layout, config.step, density, max_kl)

    with progress.stage("Measuring how much each head matters"):
        sensitivities = sensitivity.sensitivities(subject, fitted.tokens, fitted.layout)
    if max_kl is None:
        assert density is not None
        budgets = _at_density(density, fitted, sensitivities)
    else:
        budgets = _within_kl(max_kl, fitted, other, sensitivities)
    return Calibrated(
        calibration=made_for(fitted.layout.shape, budgets, config, fitted.layout.longest),
        fitted=fitted.check(budgets),
        held_out=other.check(budgets) if other else None,
    )


def _by_budget_with_probes(setting: Setting) -> AnchorConfig:
    config = config_of(setting)
    probes = _PROBES if config.probes is None else config.probes
    return by_budget(dataclasses.replace(config, probes=probes))


class _Text:
    """The subject on one batch of tokens. No pass over it is run twice."""

    def __init__(
        self, name: str, subject: Subject, config: AnchorConfig, tokens: np.ndarray
    ) -> None:
        self.tokens = tokens  # [B, T]
        self.layout = subject.layout(tokens)
        self._name = name
        self._subject = subject
        self._config = config
        self._dense: np.ndarray | None = None  # The outputs of a dense pass.
        self._checked: dict[bytes, Checked] = {}

    def try_budgets(self, sensitivities: np.ndarray, nats: np.ndarray) -> curves.Curves:
        length = self.layout.longest
        with progress.stage(f"Trying {len(nats)} budgets in each head, on {length:,} tokens"):
            self._dense, found = curves.try_budgets(
                self._subject, self.tokens, self.layout, self._config, sensitivities, nats
            )
        return found

    def check(self, budgets: np.ndarray) -> Checked:
        """The budgets [L, N] are traced, so every plan shares one compile."""
        if (known := self._checked.get(budgets.tobytes())) is not None:
            return known
        subject, tokens, layout = self._subject, self.tokens, self.layout
        if self._dense is None:
            with progress.stage(f"Prefilling the {self._name} text, dense"):
                self._dense = subject.dense(tokens)
        with progress.stage(f"Checking a plan on the {self._name} text"):
            limits = budgets.astype(np.float32)
            sparse, density = subject.sparse(tokens, layout, self._config, limits)
            scores = divergence.between(subject.head, tokens, layout.lengths, sparse, self._dense)
        progress.note(f"density {density:.3f}, KL {scores['kl']:.2g}")
        found: Checked = {"tokens": layout.longest, "density": density, **scores}
        self._checked[budgets.tobytes()] = found
        return found


def _at_density(density: float, fitted: _Text, sensitivities: np.ndarray) -> np.ndarray:
    """The budgets [L, N]."""

    def density_of(budgets: np.ndarray) -> float:
        return fitted.check(budgets)["density"]

    usual = fitted.try_budgets(sensitivities, curves.USUAL_NATS)
    budgets = Frontier.of(usual, fitted.layout).reach(density, density_of)
    if density_of(budgets) > density + NEAR:
        loose = fitted.try_budgets(sensitivities, curves.LOOSE_NATS)
        looser = Frontier.of(loose.joined(usual), fitted.layout).reach(density, density_of)
        budgets = min(budgets, looser, key=lambda tried: abs(density_of(tried) - density))
    if abs(density_of(budgets) - density) >= 0.01 * density:
        progress.note(f"The nearest plan to density {density} has {density_of(budgets):.3f}.")
    return budgets


def _within_kl(
    max_kl: float, fitted: _Text, held_out: _Text | None, sensitivities: np.ndarray
) -> np.ndarray:
    """The budgets [L, N]."""

    def worst_kl(budgets: np.ndarray) -> float:
        kl = (held_out or fitted).check(budgets)["kl"]  # The held-out text is likelier to fail.
        return kl if kl > max_kl else max(kl, fitted.check(budgets)["kl"])

    usual = fitted.try_budgets(sensitivities, curves.USUAL_NATS)
    return Frontier.of(usual, fitted.layout).within(max_kl, worst_kl)
