"""Measure what a setting costs a model, against dense attention.

By default it runs fidelity and four retrieval tasks, and ends in a recommendation. Finished work is
kept, so an interrupted run resumes, and settings of one step share the dense results.
"""

import argparse
from pathlib import Path

from anchor_jax.cli import eval_report, options
from anchor_jax.evaluation import cases, haystacks, jobs, texts
from anchor_jax.evaluation.store import Store
from anchor_jax.system import cluster, hardware, plotting, progress
from anchor_jax.system.paths import cache_dir

_TASKS = ("fidelity", *haystacks.TASKS)
_DEFAULT_TASKS = tuple(name for name in _TASKS if name != "facts")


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
        help=f"lengths, with the generated tokens ({jobs.DEFAULT_TOKENS})",
    )
    parser.add_argument(
        "--cases",
        type=options.positive(int, 10_000),
        metavar="N",
        help="for each task, or of --data",
    )
    parser.add_argument(
        "--max-new-tokens", type=count, default=64, metavar="N", help="for --data (%(default)s)"
    )
    parser.add_argument(
        "--metric", choices=cases.METRICS, help="for --data (all for RULER, f1 for LongBench)"
    )
    options.add_template(parser)
    parser.add_argument(
        "--trust-data",
        action="store_true",
        help="the records of --data hold the chat format themselves, as RULER's files do",
    )
    parser.add_argument("--plots", type=Path, metavar="DIR", help="also draw the results")
    parser.add_argument("--fresh", action="store_true", help="reuse nothing from earlier runs")
    options.add_json(parser)
    options.add_model(parser)


def run(args: argparse.Namespace) -> None:
    clock = progress.Stopwatch()
    if args.data is not None and (args.file or args.tokens):
        raise ValueError("--file and --tokens do not go with --data, whose records are the prompts")
    if args.trust_data and (args.data is None or args.template_variables):
        raise ValueError("--trust-data goes with --data, and with no --template-variables")
    if args.plots and (args.data or args.max_kl):
        raise ValueError("--plots has nothing to draw for --data or --max-kl")
    if args.compare is not None and args.mesh:
        raise ValueError("--compare does not go with --mesh")
    args.plots = args.plots if cluster.is_first() else None
    if args.plots:
        plotting.check_can_save(args.plots / "any.png")
    text = texts.read(args.file)
    config, tokenizer = options.inspect_model(args)
    flags = {name: getattr(args, name) for name in jobs.Request._fields[1:]}
    request = jobs.Request(options.setting(args), **flags)
    work = jobs.plan(request, text, config, tokenizer)
    model = options.load_model(args)
    store = Store(cache_dir() / "eval", model, reuse=not args.fresh)

    results = jobs.run(request, work, model, tokenizer, store)
    if store.reused:
        progress.note(f"Reused {store.reused} saved results; --fresh computes them again.")
    about = {
        "model": args.model,
        "dtype": model.dtype.name,
        "bits": model.bits,
        "backend": options.backend(args, config.head_dim),
        "hardware": hardware.describe(),
    }
    if args.json:
        found = {
            "scores": results.as_json(),
            "decision": jobs.decide(request, work, results, model, store),
            "timing": {"seconds": clock.seconds},
        }
        options.print_json({**about, **options.setting_fields(args), **found})
    else:
        print(
            "{model}, {}; {backend} backend; {hardware}".format(options.precision(model), **about)
        )
        eval_report.show(results, options.flags(args))
        if decision := jobs.decide(request, work, results, model, store):
            eval_report.show_decision(decision)
    if args.plots:
        jobs.draw(results, Path(args.model).name, options.flags(args), args.plots)
