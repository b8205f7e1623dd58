"""Finds out whether a file's completions are a few labels, and makes those its choices."""

import collections
import difflib
import itertools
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
_NEAR = 0.65  # Of difflib's ratio. Two letters of three that are swapped give 0.67.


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
        progress.note(
            "Some completions are none of the other records' choices. They stay free text."
        )
        return None, train, held_out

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
        by_text = {tokenizer.decode(x): counts[x] for x in _commonest_first(counts)}
        if not _are_labels(by_text):
            return None
        _note_lookalikes(by_text)
        choices = as_choices(_commonest_first(counts), end)
    return Labels(tuple(map(tokenizer.decode, choices)), choices, end)


def _are_labels(counts: Mapping[str, int]) -> bool:
    """From how many prompts each completion has. Where they nearly are, it says why not."""
    recurring = [count for count in counts.values() if count > 1]
    if len(recurring) < 2 or 2 * sum(recurring) < sum(counts.values()):
        return False
    if objection := _objection(counts):
        progress.note(
            f"Many completions recur, but {objection}. So they are trained as free text. If they "
            "are labels, correct the file, or list them in each record's 'choices'."
        )
    return objection is None


def _objection(counts: Mapping[str, int]) -> str | None:
    total = sum(counts.values())
    if odd := [text for text in counts if not _is_short(text.strip())]:
        return (
            f"a label has 1 to {_MOST_WORDS} words and at most {_MOST_CHARACTERS} characters, "
            f"unlike {_quoted(odd):.100}"
        )
    unique = [text for text, count in counts.items() if count == 1]
    if len(unique) > max(1, _MOST_UNIQUE * total):
        return f"{len(unique):,} of {total:,} occur only once: {_quoted(unique):.200}"
    if len(counts) > _MOST_LABELS:
        return f"there are {len(counts):,} different ones, more than {_MOST_LABELS}"
    if total < (needed := _PROMPTS_PER_LABEL * len(counts)):
        return f"{len(counts)} labels need {needed} different records, and there are {total}"
    return None


def _is_short(text: str) -> bool:
    return 0 < len(text) <= _MOST_CHARACTERS and len(text.split()) <= _MOST_WORDS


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


def _note_lookalikes(counts: Mapping[str, int]) -> None:
    """Commonest first. They stay apart, since a rare class may well be spelt like another."""
    alike: dict[str, str] = {}
    for usual, other in itertools.combinations(counts, 2):
        first, second = (text.strip().casefold() for text in (usual, other))
        is_rare = counts[other] <= max(1, _SLIP * counts[usual])
        is_near = difflib.SequenceMatcher(None, first, second).ratio() >= _NEAR
        if first == second or (is_rare and is_near):
            alike.setdefault(other, usual)
    if pairs := [f"{_quoted([x])} looks like {_quoted([y])}" for x, y in alike.items()]:
        progress.note(
            f"{', '.join(pairs):.400}. Each is a label of its own; if one is a slip, correct the "
            "file."
        )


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
