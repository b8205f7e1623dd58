"""Ask many questions, about a document if one is given. It is prefilled once.

Each line from the terminal or a pipe is a question. /reset forgets the earlier turns and keeps the
document. On a terminal, Ctrl-C stops an answer, and Ctrl-D ends the chat.
"""

import argparse
import json
import sys

from anchor_jax.cli import asking, options
from anchor_jax.system import cluster, files, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    asking.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.file == "-":
        raise ValueError("the questions come from standard input, so --file must name a file")
    if is_terminal := cluster.is_first() and sys.stdin.isatty():
        options.refuse_in_cluster("a chat on a terminal")
    asker = asking.Asker(args, "?", shows_progress=True)  # The shortest question must fit.
    if args.file is not None and not args.cache:
        progress.note(f"Prefilling {asker.first_tokens:,} tokens...")
        asker.conversation.prefill()

    has_failed = False
    while line := _next_line(is_terminal):
        try:
            _take(asker, line, args.json)
        except ValueError as error:
            progress.note(
                f"anchor-jax: error: {error}. Nothing has changed; /reset forgets the turns."
            )
            has_failed = True
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            asker.meter.close()
            progress.note("\nInterrupted. The chat goes on; Ctrl-D ends it.")
    return int(has_failed and not is_terminal)


def _take(asker: asking.Asker, line: str, is_json: bool) -> None:
    """A question, or /reset."""
    question = line.lstrip("\ufeff").rstrip("\r\n")
    if not asker.is_raw:  # In plain text, a space at either end is part of the prompt.
        question = question.strip()
    if question.strip() == "/reset":
        asker.conversation.messages.clear()
    elif not question.strip():
        progress.note("The question is empty, so it was skipped.")
    else:
        answer = asker.answer(question)
        if is_json:
            print(json.dumps({"question": question, **answer}), flush=True)


def _next_line(is_terminal: bool) -> str:
    if is_terminal:
        while True:
            try:
                print("> ", end="", file=sys.stderr, flush=True)
                return sys.stdin.readline()
            except KeyboardInterrupt:
                progress.note("\nCtrl-D ends the chat.")
    line = cluster.from_first(sys.stdin.readline(files.MOST_LINE + 1) if cluster.is_first() else "")
    if len(line) > files.MOST_LINE:
        raise ValueError(f"a question is over {files.MOST_LINE:,} characters, the limit for a line")
    if "\0" in line:
        raise ValueError("the questions must be text in the terminal's encoding, such as UTF-8")
    return line
