"""Find a budget for each head of a model, and save the plan.

It fits on the start of the text, and reports on as many tokens that it did not fit: the next ones
or, if the text ends first, the end of Python's language reference.
"""

import argparse
import os
from pathlib import Path

from anchor_jax.cli import options
from anchor_jax.evaluation import calibration, llama_subject, texts
from anchor_jax.system import cluster, hardware, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    number = options.positive(float)
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--density", type=number, metavar="X", help="keep this share of the pairs")
    goal.add_argument(
        "--max-kl", type=number, metavar="X", help="keep as few as stay within this KL, in nats"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="PLAN.json")
    parser.add_argument("--file", metavar="TEXT", help="(Python's language reference)")
    parser.add_argument(
        "--tokens",
        type=options.positive(int),
        metavar="N",
        help=f"the length of your prompts ({texts.DEFAULT_TOKENS}, or all of a shorter text)",
    )
    options.add_json(parser)
    options.add_model(parser, with_limit=False)


def run(args: argparse.Namespace) -> None:
    clock, out = progress.Stopwatch(), args.out.expanduser()
    can_write = not out.is_dir() and os.access(out.parent, os.W_OK) and out.parent.is_dir()
    if cluster.is_first() and not can_write:
        raise ValueError(f"--out must name a file in a folder that can be written, got {out}")
    if args.file and out.exists() and os.path.exists(args.file) and out.samefile(args.file):
        raise ValueError(f"--out would overwrite the text, {args.file}")
    text = texts.read(args.file)
    config, tokenizer = options.inspect_model(args)
    calibration.check_model(config)
    tokens, held_out, source = texts.two_parts(text, tokenizer, config, args.tokens)
    layout = llama_subject.layout_of(config, tokens[None])
    calibration.check_request(layout, options.config(args).step, args.density, args.max_kl)
    model = options.load_model(args)
    found = calibration.run(model, tokens, args.density, args.max_kl, held_out)
    if cluster.is_first():
        found.calibration.save(out)

    assert found.held_out is not None
    if args.json:
        options.print_json(
            {
                "model": args.model,
                "dtype": model.dtype.name,
                "bits": model.bits,
                "hardware": hardware.describe(),
                "out": str(out),
                "fitted": found.fitted,
                "held_out": {**found.held_out, "text": source},
                "seconds": clock.seconds,
            }
        )
        return
    print(f"{args.model}, {len(tokens):,} tokens, {options.precision(model)}\n")
    options.print_table(
        [["", "density", "KL from dense", "top-1 agreement"]]
        + [
            [name, f"{x['density']:.3f}", f"{x['kl']:.5f}", f"{x['top1_agreement']:.1%}"]
            for name, x in (("fitted", found.fitted), (f"held out: {source}", found.held_out))
        ]
    )
    print(f"\nSaved. Use it with --calibration {out}, or Calibration.load in Python.")
