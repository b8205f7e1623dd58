"""Fine-tune a quantized model from forward passes alone (QuZO).

Each line of a data file is {"prompt": "...", "completion": "..."}, with a list of "choices" if the
task is to pick one. The same command resumes an interrupted run, and `--model DIR` loads it.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from anchor_jax.cli import options
from anchor_jax.models.calibration import warn_if_longer
from anchor_jax.models.runtime.llama import checked_dtype
from anchor_jax.models.tokenizer import end_of_turn
from anchor_jax.models.weights import tuned
from anchor_jax.system import progress
from anchor_jax.tuning import data
from anchor_jax.tuning.parts import MOST_RANK
from anchor_jax.tuning.run import Run
from anchor_jax.tuning.settings import FULL, LORA


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = options.positive(int)
    size = options.positive(float)
    parser.add_argument("--train", required=True, metavar="FILE.jsonl")
    parser.add_argument("--eval", metavar="FILE.jsonl", help="held out, scored before and after")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument(
        "--chat", action="store_true", help="the prompt is a user's message, and not plain text"
    )
    options.add_template_variables(parser)
    parser.add_argument(
        "--save-every", type=count, default=25, metavar="STEPS", help="(%(default)s)"
    )
    options.add_json(parser)
    tuning = parser.add_argument_group("tuning")
    what = tuning.add_mutually_exclusive_group()
    what.add_argument("--full", action="store_true", help="tune the integers, and not adapters")
    tuning.add_argument(
        "--free-stripes",
        action="store_true",
        help="select stripes anew in a pair's second pass: more noise, less memory",
    )
    for group, name, kind, meaning in (
        (what, "rank", options.positive(int, MOST_RANK), "of the adapters"),
        (tuning, "steps", count, "in all"),
        (tuning, "batch_size", count, "examples in a step"),
        (tuning, "lr", size, "the first learning rate, which falls to zero"),
        (tuning, "eps", size, "the perturbation's size"),
        (tuning, "clip", size, "bounds the measured slope"),
        (tuning, "queries", count, "directions in a step"),
        (tuning, "perturbation_bits", _between(2, 8), "2 to 8"),
        (tuning, "seed", _between(0, 2**32 - 1), "of the adapters, the order and the noise"),
    ):
        default = f"{getattr(LORA, name):g}"
        if getattr(FULL, name) != getattr(LORA, name):
            default += f"; {getattr(FULL, name):g} with --full"
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, help=f"{meaning} ({default})")
    options.add_model(parser, usual_bits="4, or those of a tuned model")


def run(args: argparse.Namespace) -> None:
    clock = progress.Stopwatch()
    args.out = args.out.expanduser()
    options.refuse_in_cluster("tune")
    if args.full and args.mesh:
        raise ValueError("--full does not go with --mesh; tune adapters there")
    if args.template_variables and not args.chat:
        raise ValueError("--template-variables are for the chat template, so give --chat too")
    settings = dataclasses.replace(FULL if args.full else LORA, **options.given(args, vars(LORA)))

    config, tokenizer = options.inspect_model(args)
    source = options.source(args)
    args.bits = args.bits or tuned.stored_bits(source) or 4

    variables = args.template_variables or {}
    train = data.read(args.train, tokenizer, config, args.chat, variables)
    held_out = []
    if args.eval is not None:
        held_out = data.read(args.eval, tokenizer, config, args.chat, variables)
    asked = [{"role": "user", "content": "?"}]
    end = end_of_turn(tokenizer, asked, variables) if args.chat else None
    warn_if_longer(options.setting(args), max(len(x.prompt) + len(x.completion) for x in train))

    about = {"dtype": checked_dtype(args.dtype).name, "attention": options.setting_identity(args)}
    notes, start = Run(
        out=args.out,
        source=source,
        overrides=args.config_overrides,
        bits=args.bits,
        about=about,
        load=functools.partial(options.load_model, args),
        train=train,
        held_out=held_out,
        prompts=data.format_of(tokenizer, args.chat, variables),
        end_of_turn=end,
        settings=settings,
        save_every=args.save_every,
    ).finish()

    if args.json:
        more = {"out": str(args.out), "resumed_from": start, "timing": {"seconds": clock.seconds}}
        options.print_json(notes | more)
        return
    if held_out:
        print(f"Held-out loss: {notes['eval_loss_before']:.4f} -> {notes['eval_loss_after']:.4f}")
    print(f"Training loss, over the last steps: {notes['train_loss']:.4f}")
    print(f'Try it: anchor-jax generate --model {args.out} "PROMPT"')


def _between(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= (value := int(text)) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, got {text}")
        return value

    return integer
