"""Many questions of one long document, which is prefilled once."""

import copy
import datetime
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from anchor_jax.core import cache as caches
from anchor_jax.core import cache_file
from anchor_jax.models import tokenizer as tokenizing
from anchor_jax.models.decoder.llama import Llama
from anchor_jax.models.runtime.generation import Generation, Request, finished
from anchor_jax.models.runtime.prefill import Prefill
from anchor_jax.models.runtime.prefix import Prefix, common_start
from anchor_jax.models.tokenizer import Messages, Tokenizer


class Conversation:
    """Keeps the messages and the cache, and computes only what follows the tokens that it holds.

        chat = Conversation(model, tokenizer, document=report)
        chat.ask("What does it conclude?")
        chat.ask("Why?", temperature=0.7)

    Args:
        model: As it is now. Later changes to it do not reach the conversation.
        messages: To start from, such as a system message.
        document: Goes before the next question, in the same message, unless a message has it.
        raw: Joins the messages with blank lines, as for a checkpoint with no chat template.
        template_variables: For the chat template, such as `{"enable_thinking": False}`.
        chunk_size: As in `Llama.prefill`.
        progress: Is called with the tokens done and in all, after each chunk of a prefill.

    Attributes:
        messages: Each has a `role` and a `content`. They may be edited between questions.
        last: The `Generation` of the latest answer, with its tokens and why it ended.
    """

    def __init__(
        self,
        model: Llama,
        tokenizer: Tokenizer,
        messages: Messages = (),
        *,
        document: str | None = None,
        raw: bool = False,
        template_variables: Mapping[str, Any] | None = None,
        chunk_size: int | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        if not (isinstance(model, Llama) and isinstance(tokenizer, Tokenizer)):
            given = f"{type(model).__name__} and {type(tokenizer).__name__}"
            raise TypeError(f"Conversation takes a Llama and a Tokenizer, got {given}")
        if isinstance(messages, str) or not isinstance(document, str | None):
            raise TypeError("give messages as a list of dicts, and a text as document=...")
        self.messages: list[dict[str, Any]] = [dict(x) for x in tokenizing.checked(messages)]
        self.last: Generation | None = None
        self._prompts = Prompts(
            tokenizer, model.config.max_position_embeddings, document, raw, template_variables
        )
        self._prefix = Prefix(
            jax.tree.map(lambda x: x, model), Prefill(chunk_size=chunk_size, progress=progress)
        )

    def ask(self, text: str, **sampling: Any) -> str:
        """The answer. The keywords are `generate`'s, from `max_new_tokens` to `seed`."""
        return "".join(self.stream(text, **sampling))

    def stream(self, text: str, **sampling: Any) -> Iterator[str]:
        """The answer in pieces. If it is interrupted, what was yielded stays as the answer."""
        request, messages = self._request(sampling), self._with_question(text)
        self.last = generation = self._prefix.generate(self._prompts.encode(messages), request)
        answer, reply = generation._answers[0], {"role": "assistant", "content": ""}

        def pieces() -> Iterator[str]:
            has_ended = False
            while not has_ended and not generation._is_closed:
                has_ended = next(generation, None) is None
                piece = answer.take(has_ended)
                if (piece or has_ended) and not reply["content"]:
                    self.messages += [messages[-1], reply]
                if piece:
                    reply["content"] += piece
                    yield piece

        return pieces()

    def ask_each(self, texts: Sequence[str], **sampling: Any) -> list[str]:
        """Answers several next questions as one batch, and keeps none of them in `messages`.

        Each gets a copy of the cache while it runs.
        """
        if isinstance(texts, str):
            raise TypeError("ask_each takes a list of questions; ask takes one")
        request = self._request(sampling)
        batch = [self._prompts.encode(self._with_question(text)) for text in texts]
        return finished(self._prefix.generate_each(batch, request)).texts if batch else []

    def prefill(self) -> int:
        """Computes all that comes before the next question. Returns how many tokens that ran."""
        first, second = (self._prompts.unchecked(self._with_question(x)) for x in ("A", "1"))
        tokens = first[
            : min(common_start(first, second), self._prefix.model.config.max_position_embeddings)
        ]
        if (held := common_start(self._prefix.tokens, tokens)) < len(tokens):
            self._prefix.read(tokens, spare=512)
        return len(tokens) - held

    def fork(self) -> "Conversation":
        """An independent copy. The document is prefilled first, so that the two share that work."""
        self.prefill()
        other = copy.copy(self)
        other.messages, other.last = copy.deepcopy(self.messages), None
        other._prefix, other._prompts = self._prefix.copy(), copy.copy(self._prompts)
        return other

    def save_cache(self, path: str | os.PathLike[str], *, prefill: bool = True) -> None:
        """Saves the cache with its tokens, by default after `prefill`."""
        if prefill:
            self.prefill()
        if (cache := self._prefix.cache) is None or not self._prefix.tokens:
            raise ValueError("there is nothing to save: no token has been prefilled")
        arrays = caches.arrays_of(cache) | {"tokens": np.array(self._prefix.tokens, np.int32)}
        arrays["day"] = np.array(self._prompts.day.toordinal(), np.int32)
        cache_file.write(Path(path).expanduser(), arrays, self._prefix.model)  # type: ignore[arg-type]

    def load_cache(self, path: str | os.PathLike[str]) -> None:
        """Takes a file from `save_cache`. Only the start that it shares with a prompt is used."""
        arrays = cache_file.read(Path(path).expanduser(), self._prefix.model)
        if "tokens" not in arrays:
            raise ValueError(f"{path} is from KVCache.save, and does not say which tokens it holds")
        self._prompts.day = datetime.date.fromordinal(int(arrays["day"]))
        self._prefix.hold(caches.from_arrays(arrays, self._prefix.model), arrays["tokens"].tolist())

    def _request(self, sampling: dict[str, Any]) -> Request:
        return Request.checked(self._prefix.model, self._prompts.tokenizer, **sampling)

    def _with_question(self, text: str) -> list[dict[str, Any]]:
        return self._prompts.with_question(self.messages, text)


class Prompts:
    """Makes a conversation's messages and tokens. It needs no weights."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: int,
        document: str | None,
        raw: bool,
        variables: Mapping[str, Any] | None,
    ) -> None:
        self.tokenizer, self._context, self._document = tokenizer, context, document
        self._is_chat, self._variables = (
            not raw and tokenizing.has_template(tokenizer),
            dict(variables or {}),
        )
        if self._variables and not self._is_chat:
            raise ValueError(
                f"no chat template is used, so nothing reads {sorted(self._variables)}"
            )
        # Some templates print the date, and at midnight the whole cache would be lost.
        self.day = datetime.date.today()

    def with_question(self, messages: list[Any], text: str) -> list[Any]:
        if not isinstance(text, str):
            raise TypeError(f"the question must be a str, got {type(text).__name__}")
        if not text.strip():
            raise ValueError("the question is empty")
        opening = "" if self._document is None else f"{self._document.rstrip()}\n\n"
        if not any(x["role"] == "user" and x["content"].startswith(opening) for x in messages):
            text = opening + text
        tokenizing.check_fits(self.tokenizer, text, self._context)
        return [*messages, {"role": "user", "content": text}]

    def unchecked(self, messages: list[Any]) -> list[int]:
        if not self._is_chat:
            return self.tokenizer.encode("\n\n".join(x["content"] for x in messages))
        variables = tokenizing.on_day(self.day) | self._variables
        return tokenizing.encode_chat(self.tokenizer, messages, variables)

    def encode(self, messages: list[Any]) -> list[int]:
        tokens = self.unchecked(messages)
        if len(tokens) > self._context:
            cure = "drop earlier turns" if len(messages) > 2 else "use less text"
            raise ValueError(
                f"{len(tokens):,} tokens are more than the model's context of {self._context:,}; "
                f"{cure}, or override max_position_embeddings"
            )
        return tokens
