"""`calibrate`: a budget for each head, where a key saved costs the predictions the least.

1. `sensitivity.py`: how much the predictions move with each head's output.
2. `curves.py`: each head's density and error at several budgets, with the error weighed by that.
3. `frontier.py`: each head takes the budget that minimises `error + price * density`, at one price
   for all. Every price gives a plan.
4. Here: prefill with a plan, and correct the price until the goal is met.

Unlike a theta, a budget keeps its KL on a longer prompt.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from anchor_jax.evaluation import arguments, curves, divergence, sensitivity
from anchor_jax.evaluation.arguments import Tokens
from anchor_jax.evaluation.divergence import Divergence
from anchor_jax.evaluation.frontier import Frontier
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
    logits: Logits | Llama,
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

        model = model.with_attention(calibrate(model, tokens, density=0.25))  # A Llama.

    Args:
        logits: A function of `(tokens, attend)` or a `Llama`, as in `measure`. A function is also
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
    return run(logits, tokens, density, max_kl, held_out, attention).calibration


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


class _Text(NamedTuple):
    name: str
    tokens: np.ndarray  # [B, T]
    layout: Layout


def run(
    logits: Logits | Llama,
    tokens: Tokens,
    density: float | None,
    max_kl: float | None,
    held_out: Tokens | None,
    attention: Setting = arguments.UNLESS_ITS_OWN,
) -> Calibrated:
    """`calibrate`, with what it measured of the plan."""
    _check_goal(density, max_kl)
    config = _by_budget_with_probes(arguments.setting_of(logits, attention))
    subject = arguments.subject_of(logits, tokens)
    texts = [_text_of(subject, "fitted", arguments.checked_tokens("tokens", tokens))]
    if held_out is not None:
        texts.append(_text_of(subject, "held-out", arguments.checked_tokens("held_out", held_out)))
    _, ids, layout = texts[0]
    if isinstance(logits, Llama):
        check_model(logits.config)
    check_request(layout, config.step, density, max_kl)

    with progress.stage("Measuring how much each head matters"):
        sensitivities = sensitivity.sensitivities(subject, ids, layout)
    with progress.stage(
        f"Trying {len(curves.TRIED_NATS)} budgets in each head, on {layout.longest:,} tokens"
    ):
        dense, found = curves.try_budgets(subject, ids, layout, config, sensitivities)
    frontier = Frontier.of(found, layout)
    dense_outputs = [dense]
    for text in texts[1:]:
        with progress.stage(f"Prefilling the {text.name} text, dense"):
            dense_outputs.append(subject.dense(text.tokens))

    @functools.cache
    def check(plan: int, text: int) -> Checked:
        return _check(subject, texts[text], dense_outputs[text], config, frontier.budgets[plan])

    def worst_kl(plan: int) -> float:
        assert max_kl is not None
        kl = check(plan, len(texts) - 1)["kl"]  # The held-out text is the likelier to fail.
        return kl if kl > max_kl else max(kl, check(plan, 0)["kl"])

    if max_kl is None:
        assert density is not None
        chosen = frontier.reach(density, lambda plan: check(plan, 0)["density"])
    else:
        chosen = frontier.within(max_kl, worst_kl)
    calibration = made_for(layout.shape, frontier.budgets[chosen], config, layout.longest)
    return Calibrated(calibration, check(chosen, 0), None if held_out is None else check(chosen, 1))


def _by_budget_with_probes(setting: Setting) -> AnchorConfig:
    config = config_of(setting)
    probes = _PROBES if config.probes is None else config.probes
    return by_budget(dataclasses.replace(config, probes=probes))


def _text_of(subject: Subject, name: str, tokens: np.ndarray) -> _Text:
    return _Text(name, tokens, subject.layout(tokens))


def _check(
    subject: Subject, text: _Text, dense: np.ndarray, config: AnchorConfig, budgets: np.ndarray
) -> Checked:
    """The budgets [L, N] are traced, so every plan shares one compile."""
    name, tokens, layout = text
    with progress.stage(f"Checking a plan on the {name} text"):
        sparse, density = subject.sparse(tokens, layout, config, budgets.astype(np.float32))
        scores = divergence.between(subject.head, tokens, layout.lengths, sparse, dense)
    progress.note(f"density {density:.3f}, KL {scores['kl']:.2g}")
    return {"tokens": layout.longest, "density": density, **scores}
