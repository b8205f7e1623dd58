"""Fine-tune a quantized model from forward passes alone (QuZO).

Each line of a data file is {"prompt": "...", "completion": "..."}, with a list of "choices" if the
task is to pick one. The same command resumes an interrupted run, and `--model DIR` loads it.
"""

import argparse
import dataclasses
import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

from anchor_jax import progress
from anchor_jax.cli import options
from anchor_jax.models import Llama, tuned
from anchor_jax.models.checkpoint import Weights
from anchor_jax.models.hub import Source
from anchor_jax.models.llama import checked_dtype
from anchor_jax.tuning import data, folder, loop, merge, objective, split
from anchor_jax.tuning.data import Example
from anchor_jax.tuning.settings import FULL, LORA, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, size = options.positive(int), options.positive(float)
    parser.add_argument("--train", required=True, metavar="FILE.jsonl")
    parser.add_argument("--eval", metavar="FILE.jsonl", help="held out, scored before and after")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument(
        "--chat", action="store_true", help="the prompt is a user's message, and not plain text"
    )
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
        (what, "rank", count, "of the adapters"),
        (tuning, "steps", count, "in all"),
        (tuning, "batch_size", count, "examples in a step"),
        (tuning, "lr", size, "the first learning rate, which falls to zero"),
        (tuning, "eps", size, "the perturbation's size"),
        (tuning, "clip", size, "bounds the measured slope"),
        (tuning, "queries", count, "directions in a step"),
        (tuning, "perturbation_bits", _between(2, 8), "2 to 8"),
        (tuning, "seed", _between(0, 2**32 - 1), "of the adapters, the order and the noise"),
    ):
        usual, full = getattr(LORA, name), getattr(FULL, name)
        default = f"{usual:g}" + f"; {full:g} with --full" * (full != usual)
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, help=f"{meaning} ({default})")
    options.add_model(parser, usual_bits="4, or those of a tuned model")


def run(args: argparse.Namespace) -> None:
    clock, args.out = progress.Stopwatch(), args.out.expanduser()
    given = {name: x for name in vars(LORA) if (x := getattr(args, name)) is not None}
    settings = dataclasses.replace(FULL if args.full else LORA, **given)
    config, tokenizer = options.inspect_model(args)
    source = Source.of(args.model)
    args.bits = args.bits or tuned.stored_bits(source) or 4
    train = data.read(args.train, tokenizer, config, args.chat)
    held_out = [] if args.eval is None else data.read(args.eval, tokenizer, config, args.chat)
    identity = {
        "model": folder.fingerprint(source),
        "config_overrides": args.config_overrides,
        "bits": args.bits,
        "dtype": checked_dtype(args.dtype).name,
        "attention": options.as_flags(options.setting(args)),
        "train": _fingerprint(train),
        "eval": _fingerprint(held_out),
        **vars(settings),
    }
    with folder.claimed(args.out, identity):
        notes = folder.last_notes(args.out)
        if notes is None:
            weights, frozen = _load(args, settings)
            # If memory runs out, that should be now, while the folder is still free for a retry.
            longest = sorted(train, key=lambda example: example.length)[-settings.batch_size :]
            loss = objective.loss(weights, frozen, data.stacked(longest, len(longest)))
            loop.finite(float(loss), "before tuning")
            before = _evaluate(merge(weights, frozen), held_out, settings, "before tuning")
            notes = {"steps": settings.steps, "steps_done": 0, "eval_loss_before": before}
            with progress.stage(f"Writing {args.out}"):
                folder.fill(args.out, identity, source, args.config_overrides, frozen, args.bits)
                tuned.write(args.out / tuned.TUNED, weights, notes)
        elif notes["steps_done"] < settings.steps:
            progress.note(f"Resuming after step {notes['steps_done']} of {settings.steps}.")
            args.model = args.out
            with warnings.catch_warnings(action="ignore", category=tuned.UnfinishedWarning):
                weights, frozen = _load(args, settings)
        else:
            progress.note(f"{args.out} has had all its steps already.")
        start = notes["steps_done"]
        if start < settings.steps:
            notes = _tune(args, weights, frozen, train, held_out, settings, notes)

    if args.json:
        about = {"out": str(args.out), "resumed_from": start, "timing": {"seconds": clock.seconds}}
        options.print_json(notes | about)
        return
    if held_out:
        print(f"Held-out loss: {notes['eval_loss_before']:.4f} -> {notes['eval_loss_after']:.4f}")
    print(f"Training loss, over the last steps: {notes['train_loss']:.4f}")
    print(f'Try it: anchor-jax generate --model {args.out}{" --raw" * (not args.chat)} "PROMPT"')


def _load(args: argparse.Namespace, settings: Settings) -> tuple[Weights, Llama]:
    model = options.load_model(args)
    return split(model, full=settings.full, rank=settings.rank, seed=settings.seed)


def _tune(
    args: argparse.Namespace,
    weights: Weights,
    frozen: Llama,
    train: list[Example],
    held_out: list[Example],
    settings: Settings,
    notes: dict[str, Any],
) -> dict[str, Any]:
    """Takes the remaining steps, and returns the notes of the last checkpoint."""
    start, average = notes["steps_done"], notes.get("train_loss")
    steps = loop.steps(weights, frozen, train, settings, start)
    try:
        with progress.bar(steps, "Tuning", initial=start, total=settings.steps) as bar:
            for done, loss, batch, weights in bar:
                average = loss if average is None else average + (loss - average) / min(done, 25)
                bar.set_postfix_str(f"loss {average:.3f}", refresh=False)
                if done % args.save_every and done < settings.steps:
                    continue
                # A step sees the weights before its update, so these have not been tried yet.
                loop.finite(float(objective.loss(weights, frozen, batch)), f"after step {done}")
                latest = notes | {"steps_done": done, "train_loss": average}
                if done == settings.steps:
                    model = merge(weights, frozen)
                    latest["eval_loss_after"] = _evaluate(model, held_out, settings, "after tuning")
                tuned.write(args.out / tuned.TUNED, weights, latest)
                notes = latest
    except FloatingPointError as error:
        raise FloatingPointError(
            f"{error}. {args.out} keeps the weights of step {notes['steps_done']}. Try a lower "
            "--lr or a wider --dtype, with another --out"
        ) from error
    return notes


def _evaluate(model: Llama, held_out: list[Example], settings: Settings, when: str) -> float | None:
    if not held_out:
        return None
    loss = objective.mean_loss(model, held_out, settings.batch_size)
    return loop.finite(loss, f"on --eval {when}")


def _fingerprint(examples: list[Example]) -> str:
    """Of the tokens, so a file may be moved, or saved in another encoding."""
    digest = hashlib.sha256(json.dumps(examples).encode()).hexdigest()
    return f"{len(examples)} examples ({digest[:12]})"


def _between(low: int, high: int) -> Any:
    def integer(text: str) -> int:
        if not low <= (value := int(text)) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, got {text}")
        return value

    return integer
