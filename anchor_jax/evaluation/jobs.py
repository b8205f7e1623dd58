"""What `anchor-jax eval` does: from a request to checked work, to its results, to pictures."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anchor_jax.evaluation import (
    cases,
    comparison,
    decision,
    haystacks,
    pictures,
    report,
    retrieval,
    texts,
)
from anchor_jax.evaluation.cases import Case
from anchor_jax.evaluation.comparison import Comparison
from anchor_jax.evaluation.judge import Judge, Scores
from anchor_jax.evaluation.report import Report
from anchor_jax.evaluation.retrieval import Retrieval
from anchor_jax.evaluation.store import Store
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.calibration import Calibration, Setting, config_of
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.runtime import prompts
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import AnchorConfig, as_flags
from anchor_jax.system import plotting

DEFAULT_TOKENS = 4096
_COMPARED_DENSITIES = [0.3, 0.4, 0.55]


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
    template_variables: Mapping[str, object] | None
    plots: Path | None


@dataclasses.dataclass(frozen=True)
class Work:
    """Checked inputs, ready for the weights. A request has the first two, or one of the others."""

    fidelity: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # Tokens, by length.
    haystacks: dict[tuple[str, int], list[Case]] = dataclasses.field(default_factory=dict)
    data: list[Case] | None = None
    search: np.ndarray | None = None  # The tokens of --max-kl.
    comparison: np.ndarray | None = None  # Those of --compare.


class Search(NamedTuple):
    """The sparsest setting that met --max-kl."""

    tokens: int
    config: AnchorConfig
    scores: Scores

    @property
    def as_python(self) -> str:
        return repr(self.config).replace("'", '"')


@dataclasses.dataclass
class Results:
    """One for each part of the `Work`."""

    fidelity: dict[int, Report] = dataclasses.field(default_factory=dict)
    haystacks: dict[str, dict[int, Retrieval]] = dataclasses.field(default_factory=dict)
    data: Retrieval | None = None
    search: Search | None = None
    comparison: Comparison | None = None

    def answered(self) -> dict[str, Retrieval]:
        """The haystacks' results, by names such as "needle at 4,096"."""
        return {
            f"{task} at {length:,}": result
            for task in haystacks.TASKS
            for length, result in self.haystacks.get(task, {}).items()
        }

    def as_json(self) -> dict[str, object]:
        parts: dict[str, object] = {
            "fidelity": {str(length): report.as_json(x) for length, x in self.fidelity.items()},
            **{
                task: {str(length): x for length, x in by_length.items()}
                for task, by_length in self.haystacks.items()
            },
            "data": self.data,
            "comparison": self.comparison,
        }
        if self.search is not None:
            parts["search"] = {
                "tokens": self.search.tokens,
                "flags": as_flags(self.search.config),
                "python": self.search.as_python,
                "config": dataclasses.asdict(self.search.config),
                **self.search.scores,
            }
        return {name: part for name, part in parts.items() if part}


def plan(asked: Request, text: texts.Text, config: LlamaConfig, tokenizer: Tokenizer) -> Work:
    """Reads and checks every input before the weights are loaded."""
    context = config.max_position_embeddings
    if asked.data is not None:
        return Work(data=_read_cases(asked.data, asked, tokenizer, context))

    lengths = sorted(set(asked.tokens or [min(DEFAULT_TOKENS, context)]))
    prompts.check_fits(config, lengths[-1])
    if len(lengths) > 1 and (asked.max_kl is not None or asked.compare is not None):
        raise ValueError("--max-kl and --compare take one length")
    if asked.max_kl is not None:
        # A setting for the user's text is found on all of it, unless they say otherwise.
        count = None if asked.file and not asked.tokens else lengths[0]
        tokens = texts.first_tokens(text, tokenizer, config, count)
        _check_search(asked.setting, len(tokens))
        return Work(search=tokens)
    if asked.compare is not None:
        tokens = texts.first_tokens(text, tokenizer, config, lengths[0])
        comparison.check(config, len(tokens))
        if any(density > 1 for density in asked.compare):
            raise ValueError(f"--compare takes densities of at most 1, got {asked.compare}")
        return Work(comparison=tokens)

    work = Work()
    step = config_of(asked.setting).step
    for task in asked.tasks:
        for length in lengths:
            if task == "fidelity":
                tokens = texts.first_tokens(text, tokenizer, config, length)
                work.fidelity[len(tokens)] = tokens
            else:
                work.haystacks[task, length] = haystacks.build(
                    task,
                    tokenizer,
                    text.content,
                    length,
                    asked.cases,
                    asked.raw,
                    step,
                    asked.template_variables,
                )
    return work


def _read_cases(path: str, asked: Request, tokenizer: Tokenizer, context: int) -> list[Case]:
    read = cases.read(
        path,
        tokenizer,
        context,
        asked.max_new_tokens,
        asked.raw,
        asked.trust_data,
        asked.template_variables,
    )
    read = [dataclasses.replace(case, metric=asked.metric or case.metric) for case in read]
    for case in read:
        case.score("")  # Fails now if it needs a package that is missing.
    return read[: asked.cases]


def _check_search(setting: Setting, length: int) -> None:
    if isinstance(setting, Calibration):
        raise ValueError("for a calibration within a KL, use anchor-jax calibrate --max-kl")
    if length < (least := 4 * setting.step * BLOCK):
        raise ValueError(
            f"--max-kl needs at least {least:,} tokens, got {length:,}: "
            "on fewer, there is so little to drop that any setting would pass"
        )


def run(asked: Request, work: Work, model: Llama, tokenizer: Tokenizer, store: Store) -> Results:
    results = Results()
    for length, tokens in work.fidelity.items():
        results.fidelity[length] = Judge(model, tokens, store).fully()
    for (task, length), built in work.haystacks.items():
        result = retrieval.score(f"{task} at {length:,}", built, model, tokenizer, store)
        results.haystacks.setdefault(task, {})[length] = result
    if work.data is not None and asked.data is not None:
        results.data = retrieval.score(Path(asked.data).name, work.data, model, tokenizer, store)
    if work.search is not None and asked.max_kl is not None:
        config, scores = Judge(model, work.search, store).sparsest(asked.max_kl)
        results.search = Search(len(work.search), config, scores)
    if work.comparison is not None:
        saved = comparison.activations(model, work.comparison, store)
        if asked.plots:
            pictures.attention_map(saved, asked.setting, asked.plots / "attention-map.png")
        judge = Judge(model, work.comparison, store)
        densities = asked.compare or _COMPARED_DENSITIES
        results.comparison = comparison.run(judge, saved, densities, store)
    return results


def decide(
    asked: Request, work: Work, results: Results, model: Llama, store: Store
) -> decision.Decision | None:
    """On the longest text that a KL was measured on, if any was."""
    if work.search is not None and results.search is not None:
        tokens = work.search
        model = model.with_attention(results.search.config)
    elif work.fidelity:
        tokens = work.fidelity[max(work.fidelity)]
    else:
        return None
    return decision.decide(model, tokens, results.answered(), asked.max_kl, store)


def draw(results: Results, model: str, setting: str, folder: Path) -> None:
    if results.fidelity:
        report.draw(list(results.fidelity.values()), model, setting, folder)
    model, setting = map(plotting.as_text, (model, setting))
    if needles := results.haystacks.get("needle"):
        pictures.needle_grid(needles, f"{model}, {setting}", folder / "needle-grid.png")
    if results.comparison:
        title = f"{model}, {results.comparison['tokens']} tokens"
        pictures.against_density(results.comparison, title, setting, folder / "methods.png")
