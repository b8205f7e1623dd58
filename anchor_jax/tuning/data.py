"""Prompts and completions: read, tokenized, and batched by length."""

import datetime
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anchor_jax.models import Tokenizer
from anchor_jax.models import tokenizer as tokenizing
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.runtime import prompts
from anchor_jax.system import files

# Some chat templates write the date, and a run must have the same tokens when it resumes.
_TODAY = tokenizing.on_day(datetime.datetime(2025, 1, 1))


class Example(NamedTuple):
    prompt: list[int]
    completion: list[int]
    choices: tuple[int, ...] = ()  # If any, the completion is one token, and competes with these.

    @property
    def length(self) -> int:
        """Of the model's input. The last token is only predicted."""
        return len(self.prompt) + len(self.completion) - 1


class Batch(NamedTuple):
    tokens: Any  # [B, T]
    counts: Any  # [B]
    targets: Any  # [B, T]: the next token where that is in the completion, and otherwise -1.
    choices: Any  # [B, C], padded with -1. A row with none takes the whole vocabulary.


def read(path: str | Path, tokenizer: Tokenizer, config: LlamaConfig, chat: bool) -> list[Example]:
    examples = []
    for place, record in files.read_records(path):
        texts = [files.string_field(place, record, name) for name in ("prompt", "completion")]
        try:
            tokenizing.check_fits(tokenizer, "".join(texts), config.max_position_embeddings)
            example = encode(tokenizer, texts[0], texts[1], record.get("choices"), chat=chat)
            prompts.check_fits(config, example.length)
            prompts.aligned(
                config, [[*example.prompt, *example.completion, *example.choices]], None
            )
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error
        examples.append(example)
    return examples


def encode(
    tokenizer: Tokenizer, prompt: str, completion: str, choices: Any = None, *, chat: bool = False
) -> Example:
    if choices is None:
        return _pair(tokenizer, prompt, completion, chat)
    if not (isinstance(choices, list) and all(isinstance(x, str) and x for x in choices)):
        raise ValueError(f"choices must be a list of strings, none empty, got {choices!r}")
    if completion not in choices:
        raise ValueError(f"the completion {completion!r} is not among the choices {choices}")
    tokens = {}
    for choice in choices:
        first, rest, _ = _pair(tokenizer, prompt, choice, chat)
        if (count := len(rest) - chat) != 1:  # A chat's last token ends the turn.
            raise ValueError(f"each choice must be one token, and {choice!r} is {count}")
        tokens[choice] = rest[0]
    if len(set(tokens.values())) < max(len(choices), 2):
        raise ValueError(f"choices must be two or more different tokens, got {choices}")
    return Example(first, [tokens[completion]], tuple(tokens.values()))


def _pair(tokenizer: Tokenizer, prompt: str, completion: str, chat: bool) -> Example:
    """The prompt has the tokens that it would have at generation."""
    if not completion:
        raise ValueError("the completion is empty")
    alone = tokenizer.encode(completion, special_tokens=False)
    if chat:
        chat_with = functools.partial(
            tokenizing.encode_chat, tokenizer, [{"role": "user", "content": prompt}], _TODAY
        )
        first, whole = chat_with(), chat_with(completion)
        is_clean = whole[: len(first)] == first and len(whole) > len(first)
        return Example(
            first,
            [*(whole[len(first) :] if is_clean else alone), tokenizing.end_of_turn(tokenizer)],
        )
    first = tokenizer.encode(prompt)
    if not first:
        raise ValueError("the prompt is empty, so nothing predicts the completion's first token")
    # Alone, a completion may gain a leading space. After the prompt, a token may straddle the two.
    for before in (prompt, "\n"):
        start, whole = (
            tokenizer.encode(text, special_tokens=False) for text in (before, before + completion)
        )
        if start and whole[: len(start)] == start and len(whole) > len(start):
            return Example(first, whole[len(start) :])
    return Example(first, alone)


def bucket(length: int) -> int:
    """Finer than prefill's where examples are short, since a run meets each size many times."""
    if length > 1024:
        return prompts.bucket(length)
    grain = max(8, (1 << (length - 1).bit_length()) // 4)
    return -(-length // grain) * grain


def stacked(examples: Sequence[Example], rows: int) -> Batch:
    """Spare rows hold one token and no target."""
    tokens = np.zeros((rows, bucket(max(x.length for x in examples))), np.int32)
    counts, targets = np.ones(rows, np.int32), np.full_like(tokens, -1)
    choices = np.full((rows, max(len(x.choices) for x in examples)), -1, np.int32)
    for row, example in enumerate(examples):
        choices[row, : len(example.choices)] = example.choices
        counts[row] = example.length
        tokens[row, : example.length] = (example.prompt + example.completion)[:-1]
        targets[row, len(example.prompt) - 1 : example.length] = example.completion
    return Batch(tokens, counts, targets, choices)


def by_length(examples: Sequence[Example], size: int) -> list[list[int]]:
    """Each batch's indices. Those of one bucket keep their order."""
    order = sorted(range(len(examples)), key=lambda index: bucket(examples[index].length))
    return [list(indices) for indices in itertools.batched(order, size)]


def shuffled(examples: Sequence[Example], size: int, seed: int, start: int = 0) -> Iterator[Batch]:
    """The batches from step `start` on, without end. An epoch has each example once."""
    size = min(size, len(examples))
    first_epoch, skip = divmod(start, -(-len(examples) // size))
    for epoch in itertools.count(first_epoch):
        random = np.random.RandomState([seed, epoch])  # NumPy never changes this one's stream.
        mixed = [examples[index] for index in random.permutation(len(examples))]
        batches = by_length(mixed, size)
        for number in random.permutation(len(batches))[skip:]:
            yield stacked([mixed[index] for index in batches[number]], size)
        skip = 0
