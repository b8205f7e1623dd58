"""From what `eval` is asked for to checked jobs, and from their scores to pictures."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from anchor_jax.evaluation import cases, comparison, decision, haystacks, pictures, retrieval, texts
from anchor_jax.evaluation.fidelity import Judge
from anchor_jax.evaluation.store import Store
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.calibration import Calibration, Setting, config_of
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.runtime import prompts
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import AnchorConfig, as_flags
from anchor_jax.system import plotting

DEFAULT_TOKENS = 4096

type Job = Callable[[Llama, Store], dict[str, Any]]  # Checked, and ready for the weights.


class Request(NamedTuple):
    """After the first, these are the command's flags."""

    setting: Setting
    tasks: list[str]
    data: str | None
    max_kl: float | None
    compare: list[float] | None
    file: str | None
    tokens: list[int] | None
    cases: int | None
    max_new_tokens: int
    metric: str | None
    raw: bool
    trust_data: bool
    template_variables: dict[str, Any] | None
    plots: Path | None


def plan(
    asked: Request, text: texts.Text, config: LlamaConfig, tokenizer: Tokenizer
) -> dict[tuple[str, int | None], Job]:
    """Reads and checks every input before the weights are loaded."""
    context, step = config.max_position_embeddings, config_of(asked.setting).step

    def answering(name: str, given: list[cases.Case]) -> Job:
        return lambda model, store: retrieval.score(name, given, model, tokenizer, store)

    if asked.data is not None:
        records = cases.read(
            asked.data,
            tokenizer,
            context,
            asked.max_new_tokens,
            asked.raw,
            asked.trust_data,
            asked.template_variables,
        )
        records = [dataclasses.replace(x, metric=asked.metric or x.metric) for x in records]
        for record in records:
            record.score("")  # Fails now if it needs a package that is missing.
        return {("data", None): answering(Path(asked.data).name, records[: asked.cases])}

    lengths = sorted(set(asked.tokens or [min(DEFAULT_TOKENS, context)]))
    prompts.check_fits(config, lengths[-1])
    if asked.max_kl is not None or asked.compare is not None:
        if len(lengths) > 1:
            raise ValueError("--max-kl and --compare take one length")
        # A setting for the user's text is found on all of it, unless they say otherwise.
        count = None if asked.max_kl and asked.file and not asked.tokens else lengths[0]
        tokens = texts.first_tokens(text, tokenizer, config, count)
        if asked.max_kl is not None:
            if isinstance(asked.setting, Calibration):
                raise ValueError("for a calibration within a KL, use anchor-jax calibrate --max-kl")
            if len(tokens) < (least := 4 * step * BLOCK):
                raise ValueError(
                    f"--max-kl needs at least {least:,} tokens, got {len(tokens):,}: "
                    "on fewer, there is so little to drop that any setting would pass"
                )
            return {("search", None): functools.partial(_search, tokens, asked.max_kl)}
        comparison.check(config, len(tokens))
        if any(density > 1 for density in asked.compare or ()):
            raise ValueError(f"--compare takes densities of at most 1, got {asked.compare}")
        return {("comparison", None): functools.partial(_compare, tokens, asked)}

    jobs: dict[tuple[str, int | None], Job] = {}
    for name in asked.tasks:
        for length in lengths:
            if name == "fidelity":
                tokens = texts.first_tokens(text, tokenizer, config, length)
                jobs[name, len(tokens)] = functools.partial(_fidelity, tokens)
            else:
                built = haystacks.build(
                    name,
                    tokenizer,
                    text.content,
                    length,
                    asked.cases,
                    asked.raw,
                    step,
                    asked.template_variables,
                )
                jobs[name, length] = answering(f"{name} at {length:,}", built)
    return jobs


def _fidelity(tokens: Any, model: Llama, store: Store) -> dict[str, Any]:
    return Judge(model, tokens, store).fully()


def _search(tokens: Any, max_kl: float, model: Llama, store: Store) -> dict[str, Any]:
    config, scores = Judge(model, tokens, store).sparsest(max_kl)
    return {
        "tokens": len(tokens),
        "flags": as_flags(config),
        "python": repr(config).replace("'", '"'),
        "config": dataclasses.asdict(config),
        **scores,
    }


def _compare(tokens: Any, asked: Request, model: Llama, store: Store) -> dict[str, Any]:
    saved = comparison.activations(model, tokens, store)
    if asked.plots:
        pictures.attention_map(saved, asked.setting, asked.plots / "attention-map.png")
    densities = asked.compare or [0.3, 0.4, 0.55]
    return {
        "tokens": len(tokens),
        **comparison.run(Judge(model, tokens, store), saved, densities, store),
    }


def decide(
    asked: Request,
    planned: dict[tuple[str, int | None], Job],
    scores: dict[str, Any],
    model: Llama,
    store: Store,
) -> dict[str, Any] | None:
    """On the longest text that a KL was measured on, if any was."""
    measured = [job for (name, _), job in planned.items() if name in ("fidelity", "search")]
    if not measured:
        return None
    tokens = measured[-1].args[0]  # type: ignore[attr-defined]
    if "search" in scores:
        model = model.with_attention(AnchorConfig(**scores["search"]["config"]))
    return decision.decide(model, tokens, scores, asked.max_kl, store)


def draw(scores: dict[str, Any], model: str, setting: str, folder: Path) -> None:
    model, setting = map(plotting.as_text, (model, setting))
    if "fidelity" in scores:
        length, longest = list(scores["fidelity"].items())[-1]
        title = f"{model}, {length} tokens, {setting}"
        pictures.density_by_head(longest, title, folder / "density-by-head.png")
        pictures.error_by_head(longest, title, folder / "error-by-head.png")
        title = f"{model}, {setting}"
        pictures.error_by_position(scores["fidelity"], title, folder / "error-by-position.png")
    if "needle" in scores:
        pictures.needle_grid(scores["needle"], f"{model}, {setting}", folder / "needle-grid.png")
    if result := scores.get("comparison"):
        pictures.against_density(
            result, f"{model}, {result['tokens']} tokens", setting, folder / "methods.png"
        )
