"""Answer a question, about a document if one is given; or answer a file of records.

Each line of --data is {"prompt": "..."} or {"document": "...", "question": "..."}, with any other
fields. --out gets the same lines, each with its answer. The same command resumes a stopped run.
"""

import argparse
import functools
import os
from pathlib import Path

from anchor_jax.answering import output, records
from anchor_jax.answering.run import NOT_FINITE, Run, checkpoint_of
from anchor_jax.cli import asking, options
from anchor_jax.models.runtime.llama import checked_dtype
from anchor_jax.system import progress

_OUT_FIELD = "generated"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question", nargs="?", help="or give --data")
    many = parser.add_argument_group("a file of records")
    many.add_argument("--data", metavar="IN.jsonl", help="answer each of its lines")
    many.add_argument("--out", type=Path, metavar="OUT.jsonl", help="the records, with answers")
    many.add_argument("--out-field", metavar="NAME", help=f"the answer's field ({_OUT_FIELD})")
    many.add_argument(
        "--vary-seed",
        action="store_true",
        help="add each record's number to --seed, so that equal records get other samples",
    )
    asking.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.data is None:
        _answer_one(args)
    else:
        _answer_file(args)


def _answer_one(args: argparse.Namespace) -> None:
    if args.question is None:
        raise ValueError("give a question, or --data IN.jsonl --out OUT.jsonl")
    options.refuse(args, "a single question; give --data", "out", "out_field", "vary_seed")
    if not args.question.strip():
        raise ValueError("the question is empty")
    asker = asking.Asker(args, args.question, shows_progress=False)
    if not args.cache:
        progress.note(f"Prefilling {asker.first_tokens:,} tokens...")
    answer = asker.answer(args.question)
    if args.json:
        options.print_json(answer | {"prompt_tokens": asker.first_tokens})


def _answer_file(args: argparse.Namespace) -> None:
    out = _checked_out(args)
    field = args.out_field or _OUT_FIELD
    sampling = asking.sampling(args)
    raw = asking.raw(args)
    earlier = output.earlier_header(out)

    config, tokenizer = options.inspect_model(args)
    day = earlier.day if earlier else None  # A resumed run has the same prompts on any day.
    variables = args.template_variables or {}
    prompter = records.Prompter(tokenizer, config, raw, variables, day).pinned()
    with records.checked(args.data, prompter, field) as checked:
        before, not_finite = Run(
            records=checked,
            prompter=prompter,
            out=out,
            field=field,
            about_model=_about_model(args),
            load=functools.partial(asking.load_model, args),
            sampling=sampling,
            varies_seed=args.vary_seed,
            chunk_size=args.chunk_size,
        ).finish()

    count = len(checked)
    if not_finite:
        raise FloatingPointError(
            f"{out} has all {count:,} records, but {len(not_finite):,} have no text and the reason "
            f"{NOT_FINITE!r}, first on its line {not_finite[0] + 1}: the model's logits were not "
            "finite. Answer those again with a wider --dtype"
        )
    if args.json:
        options.print_json({"out": str(out), "records": count, "resumed_from": before})
    elif before:
        print(f"{out} has all {count:,} records; {before:,} of them were answered before.")
    else:
        print(f"{out} has all {count:,} records.")


def _checked_out(args: argparse.Namespace) -> Path:
    options.refuse_in_cluster("--data")
    options.refuse(args, "--data, whose records hold the documents", "file", "cache")
    if args.question is not None:
        raise ValueError(f"give a question or --data, not both; got {args.question!r:.80}")
    if args.out is None or str(args.out) == "-":
        raise ValueError("--data needs --out OUT.jsonl: a file, from which a run can resume")
    out = args.out.expanduser()
    if out.exists() and os.path.exists(args.data) and out.samefile(args.data):
        raise ValueError(f"--out is the input, {args.data}; choose another file")
    return out


def _about_model(args: argparse.Namespace) -> dict[str, object]:
    """A run may go on with other devices or another backend, which only round differently."""
    return {
        "model": checkpoint_of(options.source(args)),
        "config_overrides": args.config_overrides,
        "dtype": args.dtype or f"{checked_dtype(None).name} by default",  # Its products may differ.
        "bits": args.bits,
        "attention": "dense" if args.dense else options.setting_identity(args),
    }
