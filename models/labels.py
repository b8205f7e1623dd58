"""The few answers that a model was tuned to choose among, and the file that records them.

A label is written a token at a time. At a *fork*, the labels that start with the tokens so far go
on in different ways, and the model chooses among those ways alone.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from anchor_jax.models.hub import Source
from anchor_jax.system import files

FILE = "anchor_jax_labels.json"
_VERSION = 1
_BIAS = 256.0  # Far beyond any gap between logits, yet float32 keeps four decimals of their sum.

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


def read(source: Source, are_likely: bool = False) -> Labels | None:
    """A checkpoint's, if any. Where they `are_likely`, a hub that cannot say is an error."""
    if source.find(FILE) is None and not (are_likely and source.may_have(FILE)):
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


def write(folder: Path, labels: Labels | None) -> None:
    """With None, it removes any that an earlier model left there."""
    if labels is None:
        (folder / FILE).unlink(missing_ok=True)
        return
    pairs = zip(labels.texts, labels.choices, strict=True)
    entries = [{"text": text, "tokens": list(choice)} for text, choice in pairs]
    files.write_json(folder / FILE, {"format": _VERSION, "labels": entries, "end": labels.end})


def for_transformers(labels: Labels) -> dict[str, object] | None:
    """Fields of `generation_config.json` that hold transformers' `generate` to the labels.

    A bias favours each label's first token, and a larger one each token that goes on with a label.
    It looks only at the last tokens, be they the prompt's, so there are no such fields for labels
    of which one's first token comes later in any.
    """
    if (end := labels.end) is None:
        return None
    ended = [choice if choice[-1] == end else (*choice, end) for choice in labels.choices]
    later = {token for choice in ended for token in choice[1:]}
    if any(choice[0] in later for choice in ended):
        return None
    starts = sorted({choice[: count + 1] for choice in ended for count in range(len(choice))})
    return {
        "sequence_bias": [[list(x), _BIAS if len(x) == 1 else 2 * _BIAS] for x in starts],
        "begin_suppress_tokens": sorted(later),
        "repetition_penalty": 1.0,  # It would scale the bias.
        "eos_token_id": end,
        "max_new_tokens": labels.most_tokens + 1,
    }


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
