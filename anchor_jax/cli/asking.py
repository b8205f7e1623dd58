"""What `generate` and `chat` share."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import cast

from anchor_jax.cli import options
from anchor_jax.models import Conversation, Llama, checkpoint_sampling
from anchor_jax.models.runtime.answer import checked_stops
from anchor_jax.models.runtime.prefix import chunk_for
from anchor_jax.models.runtime.request import Settings
from anchor_jax.models.runtime.sampling import Sampling
from anchor_jax.models.transcript import Transcript
from anchor_jax.system import cluster, files, progress

_USUAL = Settings(temperature=0.0, top_p=1.0, top_k=0, repetition_penalty=1.0, seed=0)
_ENDINGS = {
    "max_new_tokens": "Stopped at --max-new-tokens {}.",
    "context": "Stopped because the model's context is full.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--file", metavar="DOC", help="a text file that the questions are about")
    parser.add_argument(
        "--cache",
        type=Path,
        metavar="FILE",
        help="keep the document's prefill here, for the next run",
    )
    parser.add_argument(
        "--chunk-size", type=options.positive(int), help="prefill this many tokens at a time"
    )
    parser.add_argument("--dense", action="store_true", help="prefill with dense attention")
    options.add_template(parser)
    parser.add_argument(
        "--chat",
        action="store_true",
        help="use the chat template, even for a model that was tuned on plain text",
    )
    options.add_json(parser)
    group = parser.add_argument_group("sampling")
    group.add_argument(
        "--max-new-tokens", type=options.positive(int, 2**31 - 1), default=256, help="(%(default)s)"
    )
    group.add_argument("--temperature", type=float, help="(0, which is greedy)")
    group.add_argument("--top-p", type=float, help="(1)")
    group.add_argument("--top-k", type=int, help="(0, which is all)")
    group.add_argument("--repetition-penalty", type=float, help="(1, which is none)")
    group.add_argument("--seed", type=int, help="(0)")
    group.add_argument(
        "--checkpoint-sampling",
        action="store_true",
        help="take the defaults of these from generation_config.json",
    )
    group.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="also end an answer before this"
    )
    group.add_argument(
        "--no-labels",
        action="store_true",
        help="let a model that was tuned on labels answer with any text",
    )
    options.add_model(parser)


def sampling(args: argparse.Namespace) -> Settings:
    """The checked keywords of `Conversation.ask`: the flags, over the checkpoint's if asked for."""
    given = options.given(args, _USUAL)
    Sampling.checked(**given)
    if args.stop:
        given["stop_strings"] = checked_stops(args.stop)
    if args.no_labels:
        given["labels"] = False
    if args.checkpoint_sampling:
        given = checkpoint_sampling(args.model, revision=args.revision) | given
    return cast(Settings, {**_USUAL, **given, "max_new_tokens": args.max_new_tokens})


def raw(args: argparse.Namespace) -> bool | None:
    """None leaves it to the checkpoint."""
    if args.raw and args.chat:
        raise ValueError("--raw does not go with --chat")
    return args.raw if args.raw or args.chat else None


def load_model(args: argparse.Namespace) -> Llama:
    model = options.load_model(args)
    return model.with_attention(None) if args.dense else model


class Asker:
    """Checks all that it can with the first `question`, then loads the weights and any cache."""

    def __init__(self, args: argparse.Namespace, question: str, shows_progress: bool) -> None:
        self._sampling = sampling(args)
        self._is_json = args.json
        self.meter = progress.Meter("Prefilling")
        is_raw = raw(args)
        cache = _checked_cache(args)
        cluster.check_same(repr((question, self._sampling)).encode(), "the question")

        document = None if args.file is None else files.read_text(args.file)
        config, tokenizer = options.inspect_model(args)
        transcript = Transcript(
            tokenizer,
            config.max_position_embeddings,
            document=document,
            raw=is_raw,
            variables=args.template_variables,
        )
        self.is_raw = not transcript.is_chat
        self.first_tokens = len(transcript.prompt(transcript.question(question)))

        model = load_model(args)
        # Only a prefill in chunks can show its progress, or be saved half done.
        usual_chunk = chunk_for(model, self.first_tokens) if shows_progress or cache else None
        self.conversation = Conversation(
            model,
            tokenizer,
            document=document,
            raw=is_raw,
            template_variables=args.template_variables,
            chunk_size=args.chunk_size or usual_chunk,
            progress=self.meter,
        )
        if cache:
            self._prefill_through(cache)

    def answer(self, question: str) -> dict[str, object]:
        """Prints it as it comes, unless JSON is wanted. Returns the fields of that."""
        for piece in self.conversation.stream(question, **self._sampling):
            if not self._is_json:
                print(piece, end="", flush=True)
        if not self._is_json:
            print(flush=True)
        last = self.conversation.last
        assert last is not None
        if ending := _ENDINGS.get(str(last.reasons[0])):
            progress.note(ending.format(self._sampling["max_new_tokens"]))
        return {
            "text": last.texts[0],
            "tokens": last.tokens[0],
            "logprobs": last.logprobs[0],
            "reason": last.reasons[0],
        }

    def _prefill_through(self, cache: Path) -> None:
        if was_there := cache.exists():
            with progress.stage(f"Reading {cache}"):
                self.conversation.load_cache(cache)
        try:
            computed = self.conversation.prefill()
        except KeyboardInterrupt:
            self.meter.close()
            with (
                progress.stage(f"Saving what was prefilled to {cache}"),
                contextlib.suppress(ValueError),
            ):
                self.conversation.save_cache(cache, prefill=False)
            raise
        if was_there and computed:
            progress.note(
                f"The document has changed, or was not all saved: ran {computed:,} tokens."
            )
        if computed:
            with progress.stage(f"Writing {cache}"):
                self.conversation.save_cache(cache)


def _checked_cache(args: argparse.Namespace) -> Path | None:
    if args.cache is None:
        return None
    options.refuse_in_cluster("--cache")
    if args.file is None:
        raise ValueError("--cache keeps a document's prefill, so give --file too")
    cache = args.cache.expanduser()
    if not cache.exists() and not os.access(cache.parent, os.W_OK):
        raise ValueError(f"--cache must be in a folder that can be written, got {cache}")
    return cache
