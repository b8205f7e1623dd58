"""Measure what a setting costs a model, against dense attention.

By default it runs fidelity and four retrieval tasks. Finished work is kept, so an interrupted run
resumes, and dense results are reused by every setting.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anchor_jax import hardware, plotting, progress
from anchor_jax.cli import eval_report, options
from anchor_jax.evaluation import cases, comparison, haystacks, pictures, retrieval, texts
from anchor_jax.evaluation.fidelity import Judge
from anchor_jax.evaluation.store import Store
from anchor_jax.models import Llama, Tokenizer, prompts
from anchor_jax.models.config import LlamaConfig
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.paths import cache_dir

_TASKS = ("fidelity", *haystacks.TASKS)
_DEFAULT_TASKS = tuple(name for name in _TASKS if name != "facts")
_DEFAULT_TOKENS = 4096

type Job = Callable[[Llama, Store], dict[str, Any]]  # Checked, and ready for the weights.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, number = options.positive(int), options.positive(float)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--tasks", nargs="+", choices=_TASKS, default=_DEFAULT_TASKS, help="(all but facts)"
    )
    mode.add_argument("--data", metavar="FILE.jsonl", help="score RULER or LongBench records")
    mode.add_argument(
        "--max-kl", type=number, metavar="X", help="find the sparsest setting within X"
    )
    mode.add_argument(
        "--compare",
        type=number,
        nargs="*",
        metavar="DENSITY",
        help="compare with other methods at these densities (0.3 0.4 0.55)",
    )
    parser.add_argument("--file", metavar="FILE", help="(Python's language reference)")
    parser.add_argument(
        "--tokens",
        type=count,
        nargs="+",
        metavar="N",
        help=f"lengths, with the generated tokens ({_DEFAULT_TOKENS})",
    )
    parser.add_argument("--cases", type=count, metavar="N", help="for each task, or of --data")
    parser.add_argument(
        "--max-new-tokens", type=count, default=64, metavar="N", help="for --data (%(default)s)"
    )
    parser.add_argument(
        "--metric", choices=cases.METRICS, help="for --data (all for RULER, f1 for LongBench)"
    )
    parser.add_argument("--raw", action="store_true", help="do not use the chat template")
    parser.add_argument("--plots", type=Path, metavar="DIR", help="also draw the results")
    parser.add_argument("--fresh", action="store_true", help="reuse nothing from earlier runs")
    options.add_json(parser)
    options.add_model(parser)


def run(args: argparse.Namespace) -> None:
    clock = progress.Stopwatch()
    if args.data is not None and (args.file or args.tokens):
        raise ValueError("--file and --tokens do not go with --data, whose records are the prompts")
    if args.plots and (args.data or args.max_kl):
        raise ValueError("--plots has nothing to draw for --data or --max-kl")
    if args.plots:
        plotting.check_can_save(args.plots / "any.png")
    text = texts.read(args.file)
    config, tokenizer = options.inspect_model(args)
    jobs = _plan(args, text, config, tokenizer)
    model = options.load_model(args)
    store = Store(cache_dir() / "eval", model, reuse=not args.fresh)

    scores: dict[str, dict[str, Any]] = {}
    for (name, length), job in jobs.items():
        result = job(model, store)
        scores[name] = result if length is None else scores.get(name, {}) | {str(length): result}
    if store.reused:
        progress.note(f"Reused {store.reused} saved results; --fresh computes them again.")
    setting = options.setting(args)
    about = {
        "model": args.model,
        "dtype": model.dtype.name,
        "bits": model.bits,
        "backend": options.backend(args, config.head_dim),
        "hardware": hardware.describe(),
    }
    if args.json:
        timing = {"seconds": clock.seconds}
        options.print_json(
            about | {"config": dataclasses.asdict(setting), "scores": scores, "timing": timing}
        )
    else:
        print(
            "{model}, {}; {backend} backend; {hardware}".format(options.precision(model), **about)
        )
        eval_report.show(scores, setting)
    if args.plots:
        _draw(scores, f"{Path(args.model).name}", options.as_flags(setting), args.plots)


def _plan(
    args: argparse.Namespace, text: texts.Text, config: LlamaConfig, tokenizer: Tokenizer
) -> dict[tuple[str, int | None], Job]:
    """Reads and checks every input before the weights are loaded."""
    context = config.max_position_embeddings

    def answering(name: str, given: list[cases.Case]) -> Job:
        return lambda model, store: retrieval.score(name, given, model, tokenizer, store)

    if args.data is not None:
        records = cases.read(args.data, tokenizer, context, args.max_new_tokens, args.raw)
        records = [dataclasses.replace(x, metric=args.metric or x.metric) for x in records]
        return {("data", None): answering(Path(args.data).name, records[: args.cases])}

    lengths = sorted(set(args.tokens or [min(_DEFAULT_TOKENS, context)]))
    prompts.check_fits(config, lengths[-1])
    if args.max_kl is not None or args.compare is not None:
        if len(lengths) > 1:
            raise ValueError("--max-kl and --compare take one length")
        # A setting for the user's text is found on all of it, unless they say otherwise.
        count = None if args.max_kl and args.file and not args.tokens else lengths[0]
        tokens = texts.first_tokens(text, tokenizer, config, count)
        if args.max_kl is not None:
            if len(tokens) < (least := 4 * args.step * BLOCK):
                raise ValueError(
                    f"--max-kl needs at least {least:,} tokens, got {len(tokens):,}: "
                    "on fewer, there is so little to drop that any setting would pass"
                )
            return {("search", None): functools.partial(_search, tokens, args.max_kl)}
        comparison.check_length(len(tokens))
        if any(density > 1 for density in args.compare):
            raise ValueError(f"--compare takes densities of at most 1, got {args.compare}")
        return {("comparison", None): functools.partial(_compare, tokens, args)}

    jobs: dict[tuple[str, int | None], Job] = {}
    for name in args.tasks:
        for length in lengths:
            if name == "fidelity":
                tokens = texts.first_tokens(text, tokenizer, config, length)
                jobs[name, len(tokens)] = functools.partial(_fidelity, tokens)
            else:
                built = haystacks.build(name, tokenizer, text.content, length, args.cases, args.raw)
                jobs[name, length] = answering(f"{name} at {length:,}", built)
    return jobs


def _fidelity(tokens: Any, model: Llama, store: Store) -> dict[str, Any]:
    return Judge(model, tokens, store).fully()


def _search(tokens: Any, max_kl: float, model: Llama, store: Store) -> dict[str, Any]:
    config, scores = Judge(model, tokens, store).sparsest(max_kl)
    limit = f"theta={config.theta}" if config.budget is None else f"budget={config.budget}"
    return {
        "tokens": len(tokens),
        "flags": options.as_flags(config),
        "python": f'AnchorConfig(rule="{config.rule}", {limit}, step={config.step})',
        **scores,
    }


def _compare(tokens: Any, args: argparse.Namespace, model: Llama, store: Store) -> dict[str, Any]:
    saved = comparison.activations(model, tokens, store)
    if args.plots:
        pictures.attention_map(saved, options.setting(args), args.plots / "attention-map.png")
    densities = args.compare or [0.3, 0.4, 0.55]
    return {
        "tokens": len(tokens),
        **comparison.run(Judge(model, tokens, store), saved, densities, store),
    }


def _draw(scores: dict[str, Any], model: str, setting: str, folder: Path) -> None:
    if "fidelity" in scores:
        length, longest = list(scores["fidelity"].items())[-1]
        title = f"{model}, {length} tokens, {setting}"
        pictures.density_by_head(longest, title, folder / "density-by-head.png")
    if "needle" in scores:
        pictures.needle_grid(scores["needle"], f"{model}, {setting}", folder / "needle-grid.png")
    if result := scores.get("comparison"):
        pictures.against_density(
            result, f"{model}, {result['tokens']} tokens", folder / "methods.png"
        )
