"""Prompts and completions: read, tokenized, and batched by length."""

import datetime
import difflib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anchor_jax.models import Tokenizer
from anchor_jax.models import tokenizer as tokenizing
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.prompt_format import PromptFormat
from anchor_jax.models.runtime import prompts
from anchor_jax.system import files, progress

# Some chat templates write the date, and a run must have the same tokens when it resumes.
_DAY = datetime.date(2025, 1, 1)
_FIELDS = ("prompt", "completion", "choices")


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


def format_of(tokenizer: Tokenizer, chat: bool, variables: Mapping[str, Any]) -> PromptFormat:
    """That of the examples. A tuned model that is tuned further passes its variables on."""
    if not chat:
        return PromptFormat(raw=True)
    return PromptFormat(False, {**tokenizer._format.variables, **variables}, _DAY)


def read(
    path: str | Path,
    tokenizer: Tokenizer,
    config: LlamaConfig,
    chat: bool,
    variables: Mapping[str, Any] | None = None,
) -> list[Example]:
    examples = []
    unread: set[str] = set()
    for place, record in files.read_records(path):
        prompt, completion = (files.string_field(place, record, name) for name in _FIELDS[:2])
        unread |= record.keys() - _FIELDS
        try:
            _check_spelling(record.keys())
            tokenizing.check_fits(tokenizer, prompt + completion, config.max_position_embeddings)
            example = encode(
                tokenizer, prompt, completion, record.get("choices"), chat=chat, variables=variables
            )
            prompts.check_fits(config, example.length)
            prompts.aligned(
                config, [[*example.prompt, *example.completion, *example.choices]], None
            )
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error
        examples.append(example)
    if unread:
        progress.note(
            f"{path} has fields that are not read: {sorted(unread)!s:.200}. "
            f"The model learns from {list(_FIELDS)} alone."
        )
    return examples


def _check_spelling(names: Collection[str]) -> None:
    """Without its choices, a record would teach something else."""
    if "choices" in names:
        return
    for name in names:
        if difflib.get_close_matches(name.strip().lower(), ["choices"], cutoff=0.8):
            raise ValueError(f"the field {name!r} is not read; name it 'choices', or remove it")


def encode(
    tokenizer: Tokenizer,
    prompt: str,
    completion: str,
    choices: Any = None,
    *,
    chat: bool = False,
    variables: Mapping[str, Any] | None = None,
) -> Example:
    def pair(answer: str) -> Example:
        if not answer:
            raise ValueError("the completion is empty")
        if chat:
            return _chat_pair(tokenizer, prompt, answer, variables or {})
        return _raw_pair(tokenizer, prompt, answer)

    if choices is None:
        return pair(completion)
    if not (isinstance(choices, list) and all(isinstance(x, str) and x for x in choices)):
        raise ValueError(f"choices must be a list of strings, none empty, got {choices!r}")
    if completion not in choices:
        raise ValueError(f"the completion {completion!r} is not among the choices {choices}")
    tokens = {}
    for choice in choices:
        first, rest, _ = pair(choice)
        if (count := len(rest) - chat) != 1:  # A chat's last token ends the turn.
            raise ValueError(f"each choice must be one token, and {choice!r} is {count}")
        tokens[choice] = rest[0]
    if len(set(tokens.values())) < max(len(choices), 2):
        raise ValueError(f"choices must be two or more different tokens, got {choices}")
    return Example(first, [tokens[completion]], tuple(tokens.values()))


def _chat_pair(
    tokenizer: Tokenizer, prompt: str, completion: str, variables: Mapping[str, Any]
) -> Example:
    """The prompt has the tokens that it would have at generation."""
    variables = tokenizing.on_day(_DAY) | dict(variables)
    asked = [{"role": "user", "content": prompt}]
    first = tokenizing.encode_chat(tokenizer, asked, variables)
    whole = tokenizing.encode_chat(tokenizer, asked, variables, completion)
    if whole[: len(first)] == first and len(whole) > len(first):
        answer = whole[len(first) :]
    else:  # A token straddles the two.
        answer = tokenizer.encode(tokenizer._controls.answer(completion), special_tokens=False)
    if (end := tokenizing.end_of_turn(tokenizer, asked, variables)) is None:
        raise ValueError("no token ends a turn: the chat template has none, nor is there eos_token")
    return Example(first, [*answer, end])


def _raw_pair(tokenizer: Tokenizer, prompt: str, completion: str) -> Example:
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
    return Example(first, tokenizer.encode(completion, special_tokens=False))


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
