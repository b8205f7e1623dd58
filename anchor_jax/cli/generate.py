"""Answer a question, about a document if one is given."""

import argparse

from anchor_jax.cli import asking, options
from anchor_jax.system import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question")
    asking.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if not args.question.strip():
        raise ValueError("the question is empty")
    asker = asking.Asker(args, args.question, shows_progress=False)
    if not args.cache:
        progress.note(f"Prefilling {asker.first_tokens:,} tokens...")
    answer = asker.answer(args.question)
    if args.json:
        options.print_json(answer | {"prompt_tokens": asker.first_tokens})
