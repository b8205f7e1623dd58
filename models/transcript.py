"""A conversation's messages as tokens. It needs no weights."""

import copy
import datetime
from collections.abc import Collection, Mapping, Sequence

from anchor_jax.models import tokenizer as tokenizing
from anchor_jax.models.controls import QUOTED
from anchor_jax.models.document import Document
from anchor_jax.models.messages import Message, Messages, checked, is_only_text, text_of
from anchor_jax.models.runtime.prefix import common_start
from anchor_jax.models.tokenizer import Tokenizer


class Transcript:
    """The messages, who wrote them, and where the document is. See `Conversation`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: int,
        messages: Messages = (),
        *,
        document: str | None = None,
        raw: bool | None = None,
        variables: Mapping[str, object] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.messages: list[Message] = checked(messages)
        self.is_chat = tokenizing.is_chat(tokenizer, raw, variables or {})
        # Some templates print the date, and at midnight the whole cache would be lost.
        self.day = tokenizer._format.day or datetime.date.today()
        self._context = context
        self._variables = dict(variables or {})
        self._answers: list[Message] = []  # Those that the model wrote.
        self._document = Document(document or "")
        self._document.follow(self.messages)

    def copy(self) -> "Transcript":
        other = copy.copy(self)
        # In one call, so that the copies refer to each other as these do.
        other.messages, other._answers, other._document = copy.deepcopy(
            (self.messages, self._answers, self._document)
        )
        return other

    def question(self, text: str | None) -> list[Message]:
        """The message that asks `text`, in a list. With no text, the last message is to answer."""
        opening = self._document.opening(self.messages)
        if text is None:
            if not self._awaits_answer():
                raise ValueError("give a question, or end messages with a user's or a tool's")
            if opening:
                raise ValueError("no message has the document, so give a question for it to go in")
            return []
        if not isinstance(text, str):
            raise TypeError(f"the question must be a str, got {type(text).__name__}")
        if not text.strip():
            raise ValueError("the question is empty")
        tokenizing.check_fits(self.tokenizer, opening + text, self._context)
        return [{"role": "user", "content": opening + text}]

    def prompt(self, question: list[Message]) -> list[int]:
        """The tokens of all the messages and of the question, up to where the answer starts."""
        tokens = self._tokens(question)
        if len(tokens) > self._context:
            cure = "drop earlier turns" if len(self.messages) > 1 else "use less text"
            raise ValueError(
                f"{len(tokens):,} tokens are more than the model's context of {self._context:,}; "
                f"{cure}, or override max_position_embeddings"
            )
        return tokens

    def settled(self) -> list[int]:
        """The tokens that the next prompt starts with, whatever its question."""
        if self._awaits_answer() and not self._document.opening(self.messages):
            return self._tokens([])[:-1][: self._context]  # The last is run for its logits.
        # Two questions that have no token in common show where any question starts.
        first, second = (self._tokens(self.question(text)) for text in ("A", "1"))
        return first[: min(common_start(first, second), self._context)]

    def end_of_turn(self, question: list[Message]) -> int | None:
        """The token with which the template ends an answer, if it has one."""
        if not self.is_chat:
            return None
        return tokenizing.end_of_turn(self.tokenizer, [*self.messages, *question], self._variables)

    def add_turn(self, question: list[Message]) -> Message:
        """Returns its answer, which is still empty."""
        answer = {"role": "assistant", "content": ""}
        self.messages += [*question, answer]
        self._answers = [*filter(self._is_answer, self.messages), answer]
        self._document.follow(self.messages)
        return answer

    def write(self, answer: Message, text: str, markup: Collection[int]) -> None:
        """`markup` has the offsets in `text` at which the model wrote a markup token."""
        # First, so that Ctrl-C cannot leave a quotation unmarked.
        if quoted := self.tokenizer._controls.quoted_in(text, markup):
            answer[QUOTED] = quoted
        answer["content"] = text

    def _is_answer(self, message: object) -> bool:
        return any(message is x for x in self._answers)

    def _awaits_answer(self) -> bool:
        last = checked(self.messages)[-1:]
        return any(x["role"] not in ("assistant", "system", "developer") for x in last)

    def _tokens(self, question: list[Message]) -> list[int]:
        messages = [*self.messages, *question]
        if not self.is_chat:
            return self.tokenizer.encode(self._joined(messages))
        variables = tokenizing.on_day(self.day) | self._variables
        return tokenizing.encode_chat(self.tokenizer, messages, variables)

    def _joined(self, messages: Sequence[object]) -> str:
        """With blank lines between them. The model's own text goes on from its prompt."""
        pieces = []
        for at, message in enumerate(checked(messages)):
            if not is_only_text(message):
                raise ValueError(
                    f"messages[{at}] holds more than text, so it needs a chat template"
                )
            if self._is_answer(messages[at]):
                pieces.append(
                    self.tokenizer._controls.answer(text_of(message), message.get(QUOTED))
                )
            else:
                pieces.append("\n\n" * (at > 0) + text_of(message))
        return "".join(pieces)
