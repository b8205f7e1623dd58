"""The few answers that a model was tuned to choose among, and the file that records them.

A label is written a token at a time. At a *fork*, the labels that start with the tokens so far go
on in different ways, and the model chooses among those ways alone.
"""

import dataclasses
from collections.abc import Sequence

from anchor_jax.models.hub import Source

FILE = "labels.json"
_VERSION = 1

type Choice = tuple[int, ...]  # Its tokens. Of a set of choices, none is the start of another.


@dataclasses.dataclass(frozen=True)
class Labels:
    texts: tuple[str, ...]
    choices: tuple[Choice, ...]  # One for each text, from `as_choices`.
    end: int | None  # The token that stands for ending where a longer label would go on.

    @property
    def most_tokens(self) -> int:
        """Of an answer, which never includes `end`."""
        return max(len(choice) - (choice[-1] == self.end) for choice in self.choices)

    def to_json(self) -> dict[str, object]:
        pairs = zip(self.texts, self.choices, strict=True)
        labels = [{"text": text, "tokens": list(choice)} for text, choice in pairs]
        return {"format": _VERSION, "labels": labels, "end": self.end}


def read(source: Source) -> Labels | None:
    """Those of a folder that `tune` wrote, if it has any."""
    if source.find(FILE) is None and not source.may_have(FILE):
        return None
    match stored := source.json(FILE):
        case {"format": version, "labels": [_, _, *_] as entries, "end": int() | None as end} if (
            version == _VERSION and all(map(_is_entry, entries))
        ):
            choices = tuple(tuple(entry["tokens"]) for entry in entries)
            if len(set(choices)) == len(choices) and not _starts(choices) & set(choices):
                return Labels(tuple(entry["text"] for entry in entries), choices, end)
    raise ValueError(
        f"{FILE} of {source.name!r} must have format {_VERSION}, with end and two or more labels, "
        f"each with its text and with tokens that start no other's; got {stored!s:.200}"
    )


def as_choices(labels: Sequence[Choice], end: int | None) -> tuple[Choice, ...]:
    """Each label that is the start of another gains `end`, so that there is a fork after it."""
    starts = _starts(labels)
    if not starts & set(labels):
        return tuple(labels)
    if end is None:
        raise ValueError(
            "one label is the start of another, so a token must end it, and the tokenizer has no "
            "eos_token; end each label with a full stop, or the like"
        )
    return tuple((*label, end) if label in starts else label for label in labels)


def next_tokens(choices: Sequence[Choice], written: Sequence[int]) -> list[int]:
    """Those that go on with some choice. There are none after a whole one."""
    start = tuple(written)
    longer = (x for x in choices if len(x) > len(start) and x[: len(start)] == start)
    return list(dict.fromkeys(choice[len(start)] for choice in longer))


def _starts(labels: Sequence[Choice]) -> set[Choice]:
    return {label[:count] for label in labels for count in range(len(label))}


def _is_entry(entry: object) -> bool:
    match entry:
        case {"text": str(), "tokens": [_, *_] as tokens}:
            return all(type(token) is int and token >= 0 for token in tokens)
    return False
