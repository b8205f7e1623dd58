"""Prompts and completions, or texts: read, tokenized, and batched by length."""

import datetime
import difflib
import functools
import hashlib
import itertools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anchor_jax.core.geometry import ceil_div
from anchor_jax.models import Tokenizer
from anchor_jax.models import tokenizer as tokenizing
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.labels import Choice, as_choices, next_tokens
from anchor_jax.models.prompt_format import PromptFormat
from anchor_jax.models.runtime import prompts
from anchor_jax.system import files, progress

# Some chat templates write the date, and a run must have the same tokens when it resumes.
_DAY = datetime.date(2025, 1, 1)
_PAIR_FIELDS = ("prompt", "completion", "choices")


class Example(NamedTuple):
    prompt: list[int]
    completion: list[int]
    # If any, the completion is one of these up to its last fork, and competes with them alone.
    # It is empty in a held-out example whose answer is none of them.
    choices: tuple[Choice, ...] = ()
    is_text: bool = False  # Then the prompt is its first token, and it may not fit the context.

    @property
    def length(self) -> int:
        """Of the model's input. The last token is only predicted."""
        return len(self.prompt) + len(self.completion) - 1

    @property
    def terms(self) -> int:
        """Of a mean loss. A choice is one, however many tokens it has."""
        return 1 if self.choices else len(self.completion)


class Batch(NamedTuple):
    tokens: np.ndarray  # [B, T]
    counts: np.ndarray  # [B]
    targets: np.ndarray  # [B, T]: the next token where that is in the completion, or else -1.
    # An *offer* is one of the tokens that compete at a fork. Those past a sequence's own are -1.
    offers: np.ndarray  # [B, offers]. It is empty if no example has choices.
    offer_rows: np.ndarray | None = None  # [B, offers]: the row that predicts each.
    is_free: np.ndarray | None = None  # [B], if some examples have choices and some have none.


def format_of(tokenizer: Tokenizer, chat: bool, variables: Mapping[str, object]) -> PromptFormat:
    """That of the examples. A tuned model that is tuned further passes its variables on."""
    if not chat:
        return PromptFormat(raw=True)
    return PromptFormat(False, {**tokenizer._format.variables, **variables}, _DAY)


def read(
    path: str | Path,
    tokenizer: Tokenizer,
    config: LlamaConfig,
    chat: bool,
    variables: Mapping[str, object] | None = None,
    longest: int | None = None,
) -> list[Example]:
    """A text comes whole. A prompt with its completion fits the context, and `longest` tokens."""

    def pair(prompt: str, completion: str, record: Mapping[str, object]) -> Example:
        _check_spelling(record.keys())
        tokenizing.check_fits(tokenizer, prompt + completion, config.max_position_embeddings)
        example = encode(
            tokenizer, prompt, completion, record.get("choices"), chat=chat, variables=variables
        )
        prompts.check_fits(config, example.length)
        if longest is not None and example.length >= longest:
            raise ValueError(
                f"it has {example.length + 1:,} tokens, more than a row's {longest:,}; a prompt "
                "and its completion are never cut, so raise --row-length, or shorten it"
            )
        return example

    examples = []
    unread: set[str] = set()
    for place, record in files.read_records(path):
        field = functools.partial(files.string_field, place, record)
        is_text = _is_text(place, record)
        unread |= record.keys() - (("text",) if is_text else _PAIR_FIELDS)
        if is_text:
            encoded = functools.partial(_text, tokenizer, config, field("text"))
        else:
            encoded = functools.partial(pair, field("prompt"), field("completion"), record)
        try:
            example = encoded()
            tokens = [*example.prompt, *example.completion, *itertools.chain(*example.choices)]
            prompts.aligned(config, [tokens], None)  # The model must know each of them.
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error
        examples.append(example)
    if unread:
        progress.note(
            f"{path} has fields that are not read: {sorted(unread)!s:.200}. "
            f"The model learns from {list(_PAIR_FIELDS)} alone, or else from 'text'."
        )
    return examples


def fingerprint(examples: Sequence[Example]) -> str:
    """Of the tokens, so a file may be moved, or saved in another encoding. Folders store it."""

    def flat(choices: Sequence[Choice]) -> list[Choice | int]:
        return [choice[0] if len(choice) == 1 else choice for choice in choices]

    spelt = [x if x.is_text else (x.prompt, x.completion, flat(x.choices)) for x in examples]
    digest = hashlib.sha256(json.dumps(spelt).encode()).hexdigest()
    return f"{len(examples)} examples ({digest[:12]})"


def _is_text(place: str, record: Mapping[str, object]) -> bool:
    if "prompt" in record and "completion" in record:
        return False
    of_pair = [name for name in _PAIR_FIELDS if name in record]
    if "text" in record and of_pair:
        raise ValueError(
            f"{place} has both 'text' and {of_pair[0]!r}; give 'text' alone, or 'prompt' and "
            "'completion'"
        )
    if "text" not in record and not of_pair:
        raise ValueError(
            f"{place} needs 'prompt' and 'completion', or 'text'; it has only "
            f"{sorted(record)!s:.200}"
        )
    return "text" in record


def _check_spelling(names: Collection[str]) -> None:
    """Without its choices, a record would teach something else."""
    if "choices" in names:
        return
    for name in names:
        if difflib.get_close_matches(name.strip().lower(), ["choices"], cutoff=0.8):
            raise ValueError(f"the field {name!r} is not read; name it 'choices', or remove it")


def _text(tokenizer: Tokenizer, config: LlamaConfig, text: str) -> Example:
    """Plain, even in a file of chats. Its last target is the end of a sequence."""
    if not text.strip():
        raise ValueError("the text is empty")
    tokens = tokenizer.encode(text)
    eos = tokenizer._library.eos_token_id
    end = list(config.stop_tokens[:1]) if eos is None else [eos]
    if tokens[-1:] != end:
        tokens += end
    if len(tokens) < 2:
        raise ValueError(f"the text {text!r:.80} has nothing to predict; it needs two tokens")
    return Example(tokens[:1], tokens[1:], is_text=True)


def encode(
    tokenizer: Tokenizer,
    prompt: str,
    completion: str,
    choices: object = None,
    *,
    chat: bool = False,
    variables: Mapping[str, object] | None = None,
) -> Example:
    """With `choices`, which may be any JSON of a user's, the completion is one of those."""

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
    pairs = [pair(choice) for choice in choices]
    answers = [tuple(x.completion[:-1] if chat else x.completion) for x in pairs]
    if len(set(answers)) < max(len(choices), 2):
        raise ValueError(f"choices must be two or more different answers, got {choices}")
    first = pairs[0]
    offered = as_choices(answers, end_of_choice(tokenizer, first.completion[-1] if chat else None))
    return choosing(first.prompt, offered[choices.index(completion)], offered)


def end_of_choice(tokenizer: Tokenizer, end_of_turn: int | None) -> int | None:
    """The token whose logit stands for ending, where a longer choice would go on."""
    return tokenizer._library.eos_token_id if end_of_turn is None else end_of_turn


def choosing(prompt: list[int], chosen: Choice, choices: tuple[Choice, ...]) -> Example:
    """After its last fork a choice is certain, so the model need not run over the rest."""
    return Example(prompt, list(chosen[: max(forks_of(chosen, choices)) + 1]), choices)


def forks_of(tokens: Sequence[int], choices: Sequence[Choice]) -> dict[int, list[int]]:
    """The tokens that compete with each of `tokens`, and itself, by its index; if any do."""
    offered = {index: next_tokens(choices, tokens[:index]) for index in range(len(tokens))}
    return {index: rivals for index, rivals in offered.items() if len(rivals) > 1}


def _chat_pair(
    tokenizer: Tokenizer, prompt: str, completion: str, variables: Mapping[str, object]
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
        start = tokenizer.encode(before, special_tokens=False)
        whole = tokenizer.encode(before + completion, special_tokens=False)
        if start and whole[: len(start)] == start and len(whole) > len(start):
            return Example(first, whole[len(start) :])
    return Example(first, tokenizer.encode(completion, special_tokens=False))


def bucket(length: int) -> int:
    """Finer than prefill's where examples are short, since a run meets each size many times."""
    if length > 1024:
        return prompts.bucket(length)
    grain = max(8, (1 << (length - 1).bit_length()) // 4)
    return ceil_div(length, grain) * grain


def stacked(examples: Sequence[Example], size: int) -> Batch:
    """A batch of `size` sequences. Spare ones hold one token and no target."""
    length = bucket(max(x.length for x in examples))
    tokens = np.zeros((size, length), np.int32)
    counts = np.ones(size, np.int32)
    targets = np.full((size, length), -1, np.int32)
    for number, example in enumerate(examples):
        tokens[number, : example.length] = (example.prompt + example.completion)[:-1]
        counts[number] = example.length
        # A row's target is the token after it, so the prompt's last row has the first.
        targets[number, len(example.prompt) - 1 : example.length] = example.completion
    if not any(example.choices for example in examples):
        return Batch(tokens, counts, targets, np.zeros((size, 0), np.int32))

    # Each fork offers the true token, and at most one for each choice that it rules out.
    most_offers = 2 * (max(len(example.choices) for example in examples) - 1)
    offers = np.full((size, most_offers), -1, np.int32)
    offer_rows = np.full((size, most_offers), -1, np.int32)
    is_free = np.zeros(size, bool)
    for number, example in enumerate(examples):
        is_free[number] = not example.choices
        forks = forks_of(example.completion, example.choices) if example.choices else {}
        pairs = ((index, token) for index, rivals in forks.items() for token in rivals)
        for place, (index, token) in enumerate(pairs):
            offers[number, place] = token
            offer_rows[number, place] = len(example.prompt) - 1 + index
    return Batch(tokens, counts, targets, offers, offer_rows, is_free if is_free.any() else None)


def by_length(examples: Sequence[Example], size: int) -> list[list[int]]:
    """Each batch's indices. Those of one bucket keep their order."""
    order = sorted(range(len(examples)), key=lambda index: bucket(examples[index].length))
    return [list(indices) for indices in itertools.batched(order, size)]


def shuffled(examples: Sequence[Example], size: int, seed: int, start: int = 0) -> Iterator[Batch]:
    """The batches from step `start` on, without end. An epoch has each example once."""
    size = min(size, len(examples))
    steps_in_epoch = ceil_div(len(examples), size)
    first_epoch, skip = divmod(start, steps_in_epoch)
    for epoch in itertools.count(first_epoch):
        random = np.random.RandomState([seed, epoch])  # NumPy never changes this one's stream.
        mixed = [examples[index] for index in random.permutation(len(examples))]
        batches = by_length(mixed, size)
        for number in random.permutation(len(batches))[skip:]:
            yield stacked([mixed[index] for index in batches[number]], size)
        skip = 0
