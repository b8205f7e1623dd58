"""Finds out whether a file's completions are a few labels, and makes those its choices."""

import collections
import json
from collections.abc import Iterable, Mapping, Sequence

from anchor_jax.models import Tokenizer
from anchor_jax.models.labels import Choice, Labels, as_choices
from anchor_jax.system import progress
from anchor_jax.tuning import data
from anchor_jax.tuning.data import Example

_MOST_LABELS = 100
_MOST_WORDS = 5
_MOST_CHARACTERS = 64
_PROMPTS_PER_LABEL = 4  # At least, on average.
# The share of the completions that occur once estimates how often a new prompt needs a new answer.
_MOST_UNIQUE = 0.02
_SLIP = 0.1  # Other capitals are a slip if they occur once, or so rarely beside the usual ones.


def applied(
    train: list[Example], held_out: list[Example], tokenizer: Tokenizer, end_of_turn: int | None
) -> tuple[Labels | None, list[Example], list[Example]]:
    """The labels of `train`, and both sets of examples with those as their choices.

    If there are no labels, the examples are as they were. `end_of_turn` is None for plain text.
    """
    labels = _labels_of(train, tokenizer, end_of_turn)
    if labels is None:
        return None, train, held_out

    plain = {_answer(x, end_of_turn) for x in (*train, *held_out) if _is_plain(x)}
    meant = {answer: _meant(answer, labels, tokenizer) for answer in sorted(plain)}
    if any(meant[_answer(x, end_of_turn)] is None for x in train if _is_plain(x)):
        return None, train, held_out  # Some records have choices, and others a free answer.

    def labelled(example: Example) -> Example:
        if not _is_plain(example):
            return example
        if (choice := meant[_answer(example, end_of_turn)]) is None:
            return Example(example.prompt, [], labels.choices)
        return data.choosing(example.prompt, choice, labels.choices)

    train = [labelled(example) for example in train]
    held_out = [labelled(example) for example in held_out]
    progress.note(f"The completions are {_named(labels)}. Training over those alone.")
    _note_spellings(meant, labels, tokenizer)
    _note_strays(held_out, [tokenizer.decode(x) for x, choice in meant.items() if choice is None])
    return labels, train, held_out


def summary(labels: Labels) -> str:
    """For the end of a run's output."""
    return (
        f"Trained over {_named(labels)}. The model answers with one of them; --no-labels turns "
        "that off, in tune or in generate."
    )


def _labels_of(
    train: Sequence[Example], tokenizer: Tokenizer, end_of_turn: int | None
) -> Labels | None:
    if any(example.is_text for example in train):
        return None
    end = data.end_of_choice(tokenizer, end_of_turn)
    if given := {frozenset(example.choices) for example in train if example.choices}:
        if len(given) > 1:
            return None
        choices = next(example.choices for example in train if example.choices)
    else:
        # A record that is repeated whole is no sign that its completion is a label.
        distinct = {(tuple(x.prompt), _answer(x, end_of_turn)) for x in train}
        answers = collections.Counter(answer for _, answer in distinct)
        counts = _by_usual_spelling(answers, tokenizer)
        if not _are_labels(counts, tokenizer):
            return None
        choices = as_choices(_commonest_first(counts), end)
    return Labels(tuple(map(tokenizer.decode, choices)), choices, end)


def _are_labels(counts: Mapping[Choice, int], tokenizer: Tokenizer) -> bool:
    """From how many prompts each completion has."""
    total = sum(counts.values())
    unique = sum(count == 1 for count in counts.values())
    texts = (tokenizer.decode(answer).strip() for answer in counts)
    return (
        len(counts) <= min(_MOST_LABELS, total / _PROMPTS_PER_LABEL)
        and len(counts) - unique >= 2
        and unique <= max(1, _MOST_UNIQUE * total)
        and all(0 < len(x) <= _MOST_CHARACTERS and len(x.split()) <= _MOST_WORDS for x in texts)
    )


def _by_usual_spelling(counts: Mapping[Choice, int], tokenizer: Tokenizer) -> dict[Choice, int]:
    """Joins answers that differ in the space around them, or by a slip in their capitals."""
    usual: dict[str, Choice] = {}  # By the text without that space.
    by_text: collections.Counter[str] = collections.Counter()
    for answer in _commonest_first(counts):
        text = tokenizer.decode(answer).strip()
        usual.setdefault(text, answer)
        by_text[text] += counts[answer]

    commonest: dict[str, str] = {}  # By the text without capitals.
    joined: collections.Counter[Choice] = collections.Counter()
    for text, count in by_text.most_common():
        other = commonest.setdefault(text.casefold(), text)
        is_slip = count <= max(1, _SLIP * by_text[other])
        joined[usual[other if is_slip else text]] += count
    return joined


def _meant(answer: Choice, labels: Labels, tokenizer: Tokenizer) -> Choice | None:
    """The first label that is spelt as `answer`; or else so but for space; or but for capitals."""
    text = tokenizer.decode(answer)
    for form in (str, str.strip, lambda x: x.strip().casefold()):
        for label, choice in zip(labels.texts, labels.choices, strict=True):
            if form(label) == form(text):
                return choice
    return None


def _commonest_first(counts: Mapping[Choice, int]) -> list[Choice]:
    return sorted(counts, key=lambda answer: (-counts[answer], answer))


def _is_plain(example: Example) -> bool:
    return not (example.choices or example.is_text)


def _answer(example: Example, end_of_turn: int | None) -> Choice:
    """A plain example's completion, without the token that ends a chat's turn."""
    return tuple(example.completion if end_of_turn is None else example.completion[:-1])


def _note_spellings(
    meant: Mapping[Choice, Choice | None], labels: Labels, tokenizer: Tokenizer
) -> None:
    pairs = [(tokenizer.decode(x), tokenizer.decode(y)) for x, y in meant.items() if y is not None]
    if slips := [f"{_quoted([x])} as {_quoted([y])}" for x, y in pairs if x not in labels.texts]:
        progress.note(f"Reading {', '.join(slips):.400}.")


def _note_strays(held_out: Sequence[Example], texts: Sequence[str]) -> None:
    count = sum(not example.completion for example in held_out)
    if count and count == len(held_out):
        raise ValueError(
            f"no completion of --eval is one of the labels; it has {_quoted(texts):.200}. Spell "
            "them as in --train, or give --no-labels"
        )
    if count:
        progress.note(
            f"{count:,} of {len(held_out):,} held-out completions are not among the labels: "
            f"{_quoted(texts):.200}. They count as wrong answers, and are left out of the loss."
        )


def _named(labels: Labels) -> str:
    return f"{len(labels.texts)} labels: {_quoted(labels.texts)}"


def _quoted(texts: Iterable[str]) -> str:
    return ", ".join(json.dumps(text, ensure_ascii=False) for text in texts)
