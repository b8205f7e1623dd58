"""Follows a conversation's document through edits to the messages, so that it enters once."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from anchor_jax.models.messages import checked, text_of

# Chinese and Japanese have no spaces, so there a character counts as a word.
_WORD = re.compile(r"[^\W\u2e80-\ud7ff]+|\S")


class _Holder(NamedTuple):
    """The message that had the document when the messages were last seen."""

    message: object  # The object itself, which shows an edit even once it has left the list.
    before: str  # Its text around the document.
    after: str
    following: Sequence[object]  # The message after it, if there was one.
    other_texts: frozenset[str]


class Document:
    def __init__(self, text: str) -> None:
        self._text = text.rstrip()
        self._holder: _Holder | None = None

    def opening(self, messages: Sequence[object]) -> str:
        """What goes before the next question: the document, unless a message holds it."""
        self.follow(messages)
        return f"{self._text}\n\n" if self._text and self._holder is None else ""

    def follow(self, messages: Sequence[object]) -> None:
        """Finds the message that holds the document, and takes over any edits to it."""
        holder = self._found_in(messages)
        if holder is None and self._holder is not None:
            edited = self._successor(self._holder, messages)
            self._text = self._part_of(text_of(*checked([edited])), self._holder).rstrip()
            holder = self._found_in(messages)
        self._holder = holder

    def _found_in(self, messages: Sequence[object]) -> _Holder | None:
        copies = checked(messages)
        texts = [text_of(x) for x in copies]
        for at, text in enumerate(texts):
            if self._text and copies[at]["role"] != "assistant" and self._text.lstrip() in text:
                before, _, after = text.partition(self._text.lstrip())
                others = frozenset(texts[:at] + texts[at + 1 :])
                return _Holder(messages[at], before, after, messages[at + 1 : at + 2], others)
        return None

    def _successor(self, holder: _Holder, messages: Sequence[object]) -> object:
        """The holder's message, or a new one that has replaced it.

        That is one with the same message after it, or with half of its pairs of words.
        """
        if any(x is holder.message for x in messages):
            return holder.message
        pairs = _word_pairs(holder.before + self._text + holder.after)
        following = checked(holder.following)
        copies = checked(messages)
        texts = [text_of(x) for x in copies]
        for at, text in enumerate(texts):
            if copies[at]["role"] == "assistant" or text in holder.other_texts:
                continue
            has_its_place = following and copies[at + 1 : at + 2] == following
            if has_its_place or 2 * (pairs & _word_pairs(text)).total() >= max(pairs.total(), 1):
                return messages[at]
        return holder.message

    def _part_of(self, text: str, holder: _Holder) -> str:
        """The document in a holder's new text. What was around it and has changed goes by lines."""
        if self._text.lstrip() in text:
            return self._text
        if holder.after in text:
            text = text[: text.rindex(holder.after)]
        else:
            lines = text.split("\n")
            text = "\n".join(lines[: max(len(lines) - holder.after.count("\n"), 0)])
        if text.startswith(holder.before):
            return text.removeprefix(holder.before)
        return text.split("\n", holder.before.count("\n"))[-1]


def _word_pairs(text: str) -> collections.Counter[tuple[str, str]]:
    return collections.Counter(itertools.pairwise(_WORD.findall(text)))
