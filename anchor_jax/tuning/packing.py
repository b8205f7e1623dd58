"""Examples in rows of one length: long texts are cut into pieces, and short examples share a row.

In tuning, a row is one sequence of a batch.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from anchor_jax.models import Tokenizer
from anchor_jax.models.runtime import prompts
from anchor_jax.tuning.data import Example

LEAST_USUAL_LENGTH = 256
MOST_USUAL_LENGTH = 8192

type Row = list[Example]


class Packed(NamedTuple):
    """The arguments of `Llama.loss`, each [B, T]."""

    tokens: np.ndarray
    mask: np.ndarray
    segment_ids: np.ndarray | None  # None will do if no row is shared.
    weights: np.ndarray  # 1 for a completion's tokens, and otherwise 0.


def tokens_in(example: Example) -> int:
    return len(example.prompt) + len(example.completion)


def usual_length(examples: Sequence[Example], context: int) -> int:
    """Of a row that holds the longest example, unless that is a very long text."""
    longest = max(
        min(tokens_in(x), MOST_USUAL_LENGTH) if x.is_text else tokens_in(x) for x in examples
    )
    return min(prompts.bucket(max(longest, LEAST_USUAL_LENGTH)), context)


def opening_of(tokenizer: Tokenizer) -> list[int]:
    """The tokens that it puts before any text."""
    first, *_ = tokenizer.encode("a", special_tokens=False)
    tokens = tokenizer.encode("a")
    return tokens[: tokens.index(first)]


def cut(examples: Sequence[Example], length: int, opening: Sequence[int]) -> list[Example]:
    """With each text in pieces of at most `length` tokens, which together have its targets.

    A later piece starts with the `opening` that the model expects of any sequence, and then with
    the last token of the piece before, from which it predicts its first target.
    """
    pieces = []
    for example in examples:
        if not example.is_text:
            pieces.append(example)
            continue
        prompt = example.prompt
        done = 0
        while done < len(example.completion):
            targets = example.completion[done : done + length - len(prompt)]
            pieces.append(example._replace(prompt=prompt, completion=targets))
            prompt = [*opening, targets[-1]]
            done += len(targets)
    return pieces


def packed(examples: Sequence[Example], length: int, seed: int) -> list[Row]:
    """In a random order, each example joins the fullest row that has room for it."""
    rows: list[Row] = []
    rooms: list[tuple[int, int]] = []  # Each row's free places and its number, sorted.
    for index in np.random.RandomState(seed).permutation(len(examples)):
        size = tokens_in(examples[index])
        at = bisect.bisect_left(rooms, (size, 0))
        if at == len(rooms):
            rooms.append((length, len(rows)))
            rows.append([])
        room, number = rooms.pop(at)
        rows[number].append(examples[index])
        bisect.insort(rooms, (room - size, number))
    return rows


def shuffled(rows: Sequence[Row], seed: int, start: int) -> Iterator[Row]:
    """Epoch after epoch without end, less the first `start` rows. An epoch has each row once."""
    first_epoch, skip = divmod(start, len(rows))
    for epoch in itertools.count(first_epoch):
        random = np.random.RandomState([seed, epoch])  # NumPy never changes this one's stream.
        yield from (rows[index] for index in random.permutation(len(rows))[skip:])
        skip = 0


def stacked(rows: Sequence[Row], size: int, length: int) -> Packed:
    """A batch of `size` rows. Spare ones hold one token and no target."""
    segment_ids = np.zeros((size, length), np.int32)
    batch = Packed(
        tokens=np.zeros((size, length), np.int32),
        mask=np.zeros((size, length), bool),
        segment_ids=segment_ids,
        weights=np.zeros((size, length), np.float32),
    )
    batch.mask[:, 0] = True
    for number, row in enumerate(rows):
        start = 0
        for segment, example in enumerate(row, 1):
            stop = start + tokens_in(example)
            batch.tokens[number, start:stop] = example.prompt + example.completion
            batch.mask[number, start:stop] = True
            segment_ids[number, start:stop] = segment
            batch.weights[number, start + len(example.prompt) : stop] = 1
            start = stop
    return batch
