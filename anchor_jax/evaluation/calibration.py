"""Finds a budget for each head: where a key saved costs the model's predictions the least.

A head's error is weighed by how much the predictions move with its output. Each head then takes
the budget that minimises `error + price * density`, at one price for all. Unlike a
theta, a budget keeps its KL on a longer prompt.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from anchor_jax.core.mask import Mask
from anchor_jax.evaluation import fidelity
from anchor_jax.models import Calibration, Llama, LlamaConfig
from anchor_jax.models.calibration import config_of, made_for
from anchor_jax.models.decoder.forward import forward, logits_of
from anchor_jax.models.decoder.strategy import Strategy
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.compiling import PrefillJit
from anchor_jax.op.attention import attend
from anchor_jax.op.dense import dense_attention
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import AnchorConfig, by_budget
from anchor_jax.system import progress

# Budgets, as nats below 1. Those between the measured ones are interpolated.
_MEASURED = np.array([-1.5, 0, 1, 1.75, 2.5, 3.25, 4, 4.75, 5.5, 7, 9, 16], np.float32)
_NATS = np.arange(-1.5, 16.1, 0.125)
_BUDGETS = np.array([float(f"{x:.2g}") for x in np.exp(-_NATS)])
_PROBES = 4  # Under either rule, unless the model's setting says otherwise.
_GROUPS = 4  # That the errors are measured on, evenly spread up to the last.
_WINDOW, _WINDOWS = 512, 2  # The texts that the sensitivities are measured on.
# A head's worst rows are rare, so one text flatters some heads. Each is charged this share of the
# mean head's error as well.
_CAUTION = 0.1


@dataclasses.dataclass(frozen=True)
class Calibrated:
    calibration: Calibration
    fitted: dict[str, Any]  # The density and the KL on the text that it was fitted to.
    held_out: dict[str, Any] | None


def calibrate(
    model: Llama,
    tokens: ArrayLike | list[int],
    *,
    density: float | None = None,
    max_kl: float | None = None,
    held_out: ArrayLike | list[int] | None = None,
) -> Calibration:
    """What `anchor-jax calibrate` does. Give `density` or `max_kl`.

        model = model.with_attention(calibrate(model, tokenizer.encode(text), density=0.25))

    Args:
        model: Its setting gives the rule and the step.
        tokens: [T], as long as the prompts will be.
        density: Of a prefill of `tokens`.
        max_kl: The most KL from dense attention, in nats, on `tokens` and on `held_out`.
        held_out: Another text, which the heads' budgets are not fitted to.
    """
    return run(model, tokens, density, max_kl, held_out).calibration


def check_request(length: int, step: int, density: float | None, max_kl: float | None) -> None:
    if (density is None) == (max_kl is None):
        raise ValueError("give a density or a maximum KL, and not both")
    if max_kl is not None and not 0 < max_kl < math.inf:
        raise ValueError(f"the maximum KL must be above 0, got {max_kl}")
    if length < (least := max(2 * step, 8) * BLOCK):
        raise ValueError(
            f"calibrating needs at least {least:,} tokens, got {length:,}: "
            "on fewer, there is next to nothing to drop"
        )
    floor = float(_density_of(length, step, np.zeros((1, 1)))[0])
    if density is not None and not floor < density <= 1:
        raise ValueError(
            f"the density must be above {floor:.3f} and at most 1, got {density}: at {length:,} "
            "tokens the sink, the window and the last block take that much. More tokens or a "
            "smaller step lower it."
        )


def check_model(config: LlamaConfig) -> None:
    if not config.global_layers:
        raise ValueError(
            f"every layer of this {config.model_type} model has a sliding window, which is exact, "
            "so there is nothing to calibrate"
        )


def run(
    model: Llama, tokens: Any, density: float | None, max_kl: float | None, held_out: Any
) -> Calibrated:
    base = config_of(model.attention or AnchorConfig())
    probes = _PROBES if base.probes is None else base.probes
    config = by_budget(dataclasses.replace(base, probes=probes))
    texts = [_checked(model, x) for x in (tokens, held_out) if x is not None]
    length = len(texts[0])
    check_request(length, config.step, density, max_kl)
    check_model(model.config)
    layers = model.config.global_layers

    def plan(budgets: np.ndarray) -> Calibration:
        return made_for(model.config, budgets, config, length)

    dense = model.with_attention(None)
    with progress.stage("Measuring how much each head matters"):
        sensitivity = _sensitivity(dense, texts[0]).block_until_ready()
    with progress.stage(f"Trying {len(_MEASURED)} budgets in each head, on {length:,} tokens"):
        hidden, (kept, errors) = jax.device_get(_try_budgets(dense, texts[0], sensitivity, config))
    choices = _Choices.of(kept[layers], errors[layers], length, config.step)
    # Sliding layers do not read their budgets.
    budgets = np.full((len(choices.budgets), len(kept), kept.shape[2]), _BUDGETS[-1])
    budgets[:, layers] = choices.budgets
    choices = dataclasses.replace(choices, budgets=budgets)
    references = [hidden]
    for text in texts[1:]:
        with progress.stage("Prefilling the held-out text, dense"):
            references.append(fidelity.whole_prefill(dense, text)[0].block_until_ready())
    # Budgets are traced, so every try shares one compile.
    trying = model.with_attention(plan(choices.budgets[0]))

    @functools.cache
    def measure(choice: int, text: int) -> dict[str, Any]:
        with progress.stage(f"Checking a plan on the {('fitted', 'held-out')[text]} text"):
            hidden, found = fidelity.whole_prefill(trying, texts[text], choices.budgets[choice])[:2]
            scores = fidelity.compare(model, texts[text], hidden, references[text])
        progress.note(f"density {found.mean():.3f}, KL {scores['kl']:.2g}")
        return {"tokens": len(texts[text]), "density": float(found.mean()), **scores}

    if density is not None:
        chosen = _reach(density, choices.densities, lambda i: measure(i, 0)["density"])
    else:
        assert max_kl is not None
        chosen = _within(max_kl, choices.errors, lambda *x: measure(*x)["kl"], len(texts))
    held = measure(chosen, 1) if len(texts) > 1 else None
    return Calibrated(plan(choices.budgets[chosen]), measure(chosen, 0), held)


@dataclasses.dataclass(frozen=True)
class _Choices:
    """The best plan at each price, from the sparsest to the densest, and what is expected of it."""

    budgets: np.ndarray  # [plans, layers, N]
    densities: np.ndarray
    errors: np.ndarray  # In about the units of KL.

    @classmethod
    def of(cls, kept: np.ndarray, errors: np.ndarray, length: int, step: int) -> "_Choices":
        """From [layers, 1, N, measured budgets, sampled groups]."""
        if not np.isfinite(errors).all():
            raise FloatingPointError("the model's activations are not finite; try float32")
        layers, _, heads = kept.shape[:3]
        starts = _sampled_starts(length, step)
        shares = (kept / (starts - 2 * BLOCK)).reshape(-1, len(starts))
        densities = _density_of(length, step, shares, starts).reshape(layers * heads, -1)
        errors = errors.mean(-1, np.float64).reshape(densities.shape) + 1e-30

        def finer(curves: np.ndarray) -> np.ndarray:
            return np.array([np.interp(_NATS, _MEASURED, curve) for curve in curves])

        densities, errors = finer(densities), np.exp(finer(np.log(errors)))
        errors += _CAUTION * errors.mean(0)
        prices = errors.mean(0).max() * np.geomspace(1e4, 1e-10, 1400)
        best = np.array([(errors + price * densities).argmin(1) for price in prices])
        best = np.vstack([best, np.full_like(best[0], len(_NATS) - 1)])
        each = np.arange(layers * heads)
        return cls(
            _BUDGETS[best].reshape(-1, layers, heads),
            densities[each, best].mean(1),
            errors[each, best].sum(1),
        )


def _reach(density: float, expected: np.ndarray, measure: Callable[[int], float]) -> int:
    """The plan whose density is within 1% of `density`, or the nearest of three tries."""
    aim, misses = density, {}
    for _ in range(3):
        choice = int(np.abs(expected - aim).argmin())
        misses[choice] = miss = measure(choice) - density
        if abs(miss) < 0.01 * density:
            return choice
        aim = expected[choice] - miss
    choice = min(misses, key=lambda i: abs(misses[i]))
    progress.note(f"The nearest plan to density {density} has {density + misses[choice]:.3f}.")
    return choice


def _within(
    max_kl: float, expected: np.ndarray, measure: Callable[[int, int], float], texts: int
) -> int:
    """A plan that was measured to meet `max_kl` on every text, and by under a fifth if it can."""
    failed, passed, aim = -1, len(expected), 0.9 * max_kl
    for tries in range(10):
        if passed - failed < 2 or (tries >= 4 and passed < len(expected)):
            break
        choice = int(np.clip((expected > aim).sum(), failed + 1, passed - 1))
        kl = measure(choice, texts - 1)  # The held-out text is the likelier to fail.
        if kl <= max_kl:
            kl = max(measure(choice, text) for text in range(texts))
        failed, passed = (failed, choice) if kl <= max_kl else (choice, passed)
        if 0.8 * max_kl <= kl <= max_kl:
            break
        aim = expected[choice] * 0.9 * max_kl / max(kl, 1e-30) / 2 ** max(tries - 2, 0)
    if passed == len(expected):
        raise ValueError(f"no plan reached KL {max_kl:g}, which rounding may exceed; ask for more")
    return passed


def _checked(model: Llama, tokens: Any) -> np.ndarray:
    if np.ndim(tokens) != 1:
        raise ValueError(f"tokens must be one text's ids, [T], got shape {np.shape(tokens)}")
    prompts.check_fits(model.config, len(tokens))
    return prompts.aligned(model.config, [tokens], None)[0][0]


def _sampled_starts(length: int, step: int) -> np.ndarray:
    """Of whole groups that have candidates."""
    size = step * BLOCK
    starts = np.ceil(np.arange(1, _GROUPS + 1) * (length // size) / _GROUPS - 1).astype(int) * size
    return np.unique(starts[starts > 2 * BLOCK])


def _density_of(length: int, step: int, shares: np.ndarray, starts: Any = (0,)) -> np.ndarray:
    """Of prefills that keep `shares` [n, len(starts)] of those groups' candidates: [n]."""
    mask = Mask.causal(np.array([length], np.int32))
    everywhere = np.arange(0, length, step * BLOCK)
    kept = np.array([np.interp(everywhere, starts, x) for x in shares])
    kept *= np.maximum(everywhere - 2 * BLOCK, 0)
    return np.asarray(mask.density(step, jnp.asarray(kept[None]), mask.stop - BLOCK))[0]


def _sensitivity(model: Llama, tokens: np.ndarray) -> jax.Array:
    """[layers, 1, N, D]: the KL for each squared unit of error in a head's output."""
    firsts = np.linspace(0, len(tokens) - _WINDOW, _WINDOWS).astype(int)
    found = [_fisher(model, tokens[i : i + _WINDOW], jax.random.key(i)) for i in firsts]
    return jnp.stack(found).mean(0) / 2


@jax.jit
def _fisher(model: Llama, tokens: jax.Array, key: jax.Array) -> jax.Array:
    """The mean squared gradient of the log-probability of labels that the model itself draws."""

    def nudged(query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, nudge: Any) -> Any:
        wide = (x.astype(jnp.float32) for x in (query, key, value))
        out = jax.nn.dot_product_attention(
            *wide, is_causal=True, local_window_size=mask.sliding_window
        )
        out += nudge.swapaxes(1, 2)
        return out.astype(query.dtype), None

    def log_probability(nudges: jax.Array) -> jax.Array:
        counts, strategy = jnp.array([len(tokens)]), Strategy(nudged, nudges)
        hidden = forward(model, tokens[None], counts, strategy=strategy, recompute=True).hidden
        logits = jax.nn.log_softmax(logits_of(model, hidden[0]))
        labels = jax.random.categorical(key, lax.stop_gradient(logits))
        return logits[jnp.arange(len(tokens)), labels].sum()

    config = model.config
    shape = (config.num_hidden_layers, 1, config.num_attention_heads, len(tokens), config.head_dim)
    # The first rows are the sink, which no error reaches.
    return jnp.square(jax.grad(log_probability)(jnp.zeros(shape, jnp.float32))[..., 64:, :]).mean(3)


@PrefillJit
def _try_budgets(
    model: Llama, tokens: jax.Array, sensitivity: jax.Array, config: AnchorConfig
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """A dense pass's hidden states; and each head's stripes and error, by budget and group."""
    size, starts = config.step * BLOCK, _sampled_starts(len(tokens), config.step)
    implementation: Any = model.implementation

    def tried(query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, weights: Any) -> Any:
        out = dense_attention(query, key, value, mask, implementation)

        def one(start: jax.Array, budget: jax.Array) -> tuple[jax.Array, jax.Array]:
            rows, want = (lax.dynamic_slice_in_dim(x, start, size, 1) for x in (query, out))
            group = dataclasses.replace(mask, start=start[None], stop=start[None] + size)
            got = attend(
                rows,
                key,
                value,
                group,
                config,
                implementation=implementation,
                limit=budget,
                lookahead=True,
            )
            error = jnp.square(got.out.astype(jnp.float32) - want).mean(1)
            return got.kept[..., 0], (error * weights).sum(-1)

        grid = np.meshgrid(starts.astype(np.int32), np.exp(-_MEASURED))
        found = lax.map(lambda x: one(*x), [x.ravel() for x in grid])
        return out, [jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:], *grid[0].shape) for x in found]

    counts = jnp.array([len(tokens)])
    done = forward(model, tokens[None], counts, strategy=Strategy(tried, sensitivity))
    return done.hidden[0], done.records
