"""Fine-tune a quantized model, from forward passes alone (QuZO) or by backpropagation.

Each line of a data file is {"text": "..."}, or {"prompt": "...", "completion": "..."}. Where the
completions are a few labels, the model learns to pick among those. The same command resumes an
interrupted run, and `--model DIR` loads it.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

from anchor_jax.cli import options
from anchor_jax.models import Tokenizer
from anchor_jax.models.calibration import warn_if_longer
from anchor_jax.models.runtime.llama import checked_dtype
from anchor_jax.models.tokenizer import end_of_turn
from anchor_jax.models.weights import tuned
from anchor_jax.system import progress
from anchor_jax.tuning import backprop, data, folder, labels, packing
from anchor_jax.tuning.data import Example
from anchor_jax.tuning.parts import MOST_RANK
from anchor_jax.tuning.run import METHODS, Run
from anchor_jax.tuning.settings import BACKPROP, FULL, GUIDED, PAPER, UNUSED, with_defaults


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
        "--no-labels",
        action="store_true",
        help="train the completions as free text, even if they are a few labels",
    )
    parser.add_argument(
        "--save-every", type=count, default=25, metavar="STEPS", help="(%(default)s)"
    )
    options.add_json(parser)
    tuning = parser.add_argument_group("tuning")
    tuning.add_argument(
        "--method",
        choices=METHODS,
        default=GUIDED.method,
        help="quzo takes the least memory, and backprop learns far more (%(default)s)",
    )
    tuning.add_argument(
        "--estimator",
        choices=("guided", "paper"),
        help="of quzo's gradient: guided has far less noise, and paper is the QuZO paper's (guided "
        "for labels, unless --full, --clip, --queries or --free-stripes is given; else paper)",
    )
    what = tuning.add_mutually_exclusive_group()
    what.add_argument("--full", action="store_true", help="tune the integers, and not adapters")
    tuning.add_argument(
        "--free-stripes",
        action="store_true",
        help="select stripes anew in a pair's second pass: more noise, less memory",
    )
    tuning.add_argument(
        "--row-length",
        type=_between(16, options.MOST_COUNT),
        metavar="TOKENS",
        help="of a sequence: longer texts are cut into pieces, and backprop packs records into it "
        f"(enough for the longest record, but for a text at most {packing.MOST_USUAL_LENGTH})",
    )
    for group, name, kind, meaning in (
        (what, "rank", options.positive(int, MOST_RANK), "of the adapters"),
        (tuning, "steps", count, "updates in all; backprop's default is less for little data"),
        (tuning, "batch_size", count, "rows in a step; backprop's default is less for long ones"),
        (tuning, "lr", size, "the highest learning rate, which falls to zero"),
        (tuning, "eps", size, "the perturbation's size"),
        (tuning, "clip", size, "bounds the measured slope, or the gradient's norm"),
        (tuning, "queries", count, "directions in a step"),
        (tuning, "perturbation_bits", _between(2, 8), "2 to 8"),
        (tuning, "seed", _between(0, 2**32 - 1), "of the adapters, the order and the noise"),
    ):
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, type=kind, help=f"{meaning} ({_defaults_of(name)})")
    options.add_model(parser, usual_bits="4, or those of a tuned model")


def run(args: argparse.Namespace) -> None:
    clock = progress.Stopwatch()
    args.out = args.out.expanduser()
    options.refuse_in_cluster("tune")
    options.refuse(args, f"--method {args.method}", *UNUSED.get(args.method, ()))
    options.refuse(args, f"--estimator {args.estimator}", *UNUSED.get(args.estimator, ()))
    if args.full and args.mesh:
        raise ValueError("--full does not go with --mesh; tune adapters there")
    if args.template_variables and not args.chat:
        raise ValueError("--template-variables are for the chat template, so give --chat too")

    config, tokenizer = options.inspect_model(args)
    source = options.source(args)
    args.bits = args.bits or tuned.stored_bits(source) or 4
    context = config.max_position_embeddings
    if args.row_length and args.row_length > context:
        raise ValueError(
            f"--row-length {args.row_length} is more than the model's context of {context:,}; use "
            "less, or override max_position_embeddings"
        )

    variables = args.template_variables or {}
    # A packed row also holds its records' last tokens, which QuZO only predicts.
    room = context if args.method == "backprop" else None
    train = data.read(args.train, tokenizer, config, args.chat, variables, args.row_length or room)
    held_out = []
    if args.eval is not None:
        held_out = data.read(args.eval, tokenizer, config, args.chat, variables, room)
    asked = [{"role": "user", "content": "?"}]
    end = end_of_turn(tokenizer, asked, variables) if args.chat else None
    version = folder.version_of(args.out)
    found = None
    if not args.no_labels and version > 1:  # A run keeps the loss that it began with.
        found, train, held_out = labels.applied(train, held_out, tokenizer, end)

    row_length = args.row_length or packing.usual_length(train, context)
    train = _in_pieces(args.train, train, row_length, tokenizer)
    held_out = _in_pieces(args.eval, held_out, row_length, tokenizer)
    warn_if_longer(options.setting(args), max(map(packing.tokens_in, train)))

    given = options.given(args, vars(GUIDED)) | {"row_length": row_length}
    settings = with_defaults(given, version, all(example.choices for example in train))
    if args.method == "backprop":
        settings = backprop.suited(settings, train, given)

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
        labels=found,
        settings=settings,
        save_every=args.save_every,
    ).finish()

    if args.json:
        more = {"out": str(args.out), "resumed_from": start, "timing": {"seconds": clock.seconds}}
        unstored = dict.fromkeys(("eval_accuracy_before", "eval_accuracy_after"))  # By version 1.
        options.print_json(
            unstored | notes | {"labels": found and found.texts, "settings": settings.used()} | more
        )
        return
    if found:
        print(labels.summary(found))
    if held_out:
        print(f"Held-out loss: {notes['eval_loss_before']:.4f} -> {notes['eval_loss_after']:.4f}")
    if (before := notes.get("eval_accuracy_before")) is not None:
        print(f"Held-out accuracy: {before:.1%} -> {notes['eval_accuracy_after']:.1%}")
    print(f"Training loss, over the last steps: {notes['train_loss']:.4f}")
    print(f'Try it: anchor-jax generate --model {args.out} "PROMPT"')


def _in_pieces(
    path: str, examples: list[Example], row_length: int, tokenizer: Tokenizer
) -> list[Example]:
    if long := sum(x.is_text and packing.tokens_in(x) > row_length for x in examples):
        progress.note(
            f"Texts of {path} that are longer than --row-length {row_length}: {long:,}. They are "
            "cut into pieces, which do not see each other."
        )
    return packing.cut(examples, row_length, packing.opening_of(tokenizer))


def _defaults_of(name: str) -> str:
    usual = getattr(PAPER, name)
    parts = [f"{getattr(GUIDED, name):g}"]
    if getattr(GUIDED, name) != usual:
        parts.append(f"{usual:g} with --estimator paper")
    if getattr(FULL, name) != usual:
        parts.append(f"{getattr(FULL, name):g} with --full")
    if name in UNUSED["backprop"]:
        parts.append("not for backprop")
    elif getattr(BACKPROP, name) != usual:
        parts.append(f"{getattr(BACKPROP, name):g} for backprop")
    return "; ".join(parts)


def _between(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= (value := int(text)) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, got {text}")
        return value

    return integer
