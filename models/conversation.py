"""Many questions of one long document, which is prefilled once."""

import copy
import dataclasses
import datetime
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Unpack

import jax
import numpy as np

from anchor_jax.cache import cache_file
from anchor_jax.cache import kv_cache as caches
from anchor_jax.models.messages import Message, Messages
from anchor_jax.models.runtime import reserve
from anchor_jax.models.runtime.batching import Batcher, in_order, seeds_for
from anchor_jax.models.runtime.generation import Generation
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.prefill import Prefill
from anchor_jax.models.runtime.prefix import Prefix, common_start
from anchor_jax.models.runtime.request import Request, Settings
from anchor_jax.models.tokenizer import Tokenizer
from anchor_jax.models.transcript import Transcript


class Conversation:
    """Keeps the messages and the cache, and computes only what follows the tokens that it holds.

        chat = Conversation(model, tokenizer, document=report)
        chat.ask("What does it conclude?")
        chat.ask("Why?", temperature=0.7)

    Args:
        model: As it is now. Later changes to it do not reach the conversation.
        tokenizer: The model's.
        messages: To start from: any that the chat template takes, such as a system message.
        document: Goes before the next question, in the same message, unless a message holds it.
        raw: Joins the messages with blank lines. It is the default for a checkpoint that has no
            chat template, or that was tuned on plain text.
        template_variables: For the chat template, such as `enable_thinking` or `tools`.
        chunk_size: As in `Llama.prefill`.
        progress: Is called with the tokens done and in all, after each chunk of a prefill.

    Attributes:
        last: The `Generation` of the latest answer, with its tokens and why it ended.
    """

    def __init__(
        self,
        model: Llama,
        tokenizer: Tokenizer,
        messages: Messages = (),
        *,
        document: str | None = None,
        raw: bool | None = None,
        template_variables: Mapping[str, object] | None = None,
        chunk_size: int | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        if not (isinstance(model, Llama) and isinstance(tokenizer, Tokenizer)):
            given = f"{type(model).__name__} and {type(tokenizer).__name__}"
            raise TypeError(f"Conversation takes a Llama and a Tokenizer, got {given}")
        if isinstance(messages, str) or not isinstance(document, str | None):
            raise TypeError("give messages as a list of dicts, and a text as document=...")
        self.last: Generation | None = None
        self._streaming: Generation | None = None  # Of an answer that may yet be read on.
        self._transcript = Transcript(
            tokenizer,
            model.config.max_position_embeddings,
            messages,
            document=document,
            raw=raw,
            variables=template_variables,
        )
        own_model = jax.tree.map(lambda x: x, model)  # New modules around the same arrays.
        self._prefix = Prefix(own_model, Prefill(chunk_size=chunk_size, progress=progress))

    @property
    def messages(self) -> list[Message]:
        """A list of dicts. They may be edited between questions."""
        return self._transcript.messages

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        self._transcript.messages = messages

    def ask(self, text: str | None = None, **settings: Unpack[Settings]) -> str:
        """Answers a question, and adds both to `messages`.

        Args:
            text: The question. With none, it answers the last message, such as a tool's result.
            settings: Those of `stream`, the function, from `max_new_tokens` to `seed`.

        Returns:
            The answer's text.
        """
        return "".join(self.stream(text, **settings))

    def stream(self, text: str | None = None, **settings: Unpack[Settings]) -> Iterator[str]:
        """`ask`, in pieces of text. If a new question cuts in, the text so far stays the answer."""
        question = self._transcript.question(text)  # Its message, in a list.
        prompt = self._transcript.prompt(question)  # The tokens of the whole conversation.
        request = request_for(self._prefix.model, self._transcript, question, **settings)
        generation = self._prefix.generate(prompt, request)  # Prefills what the cache lacks.
        if self._streaming is not None:
            self._streaming.close()
        self.last = self._streaming = generation
        return self._pieces(generation, question)  # Decodes as it is read.

    def ask_each(self, texts: Sequence[str], **settings: Unpack[Settings]) -> list[str]:
        """Answers several next questions in batches, and keeps none of them in `messages`.

        What comes before them is prefilled once, and each gets a copy of that cache while it runs.
        So each answer is the one that `fork().ask` gives.

        Args:
            texts: The questions.
            settings: As in `ask`.

        Returns:
            The answers' texts, in the order of the questions.
        """
        if isinstance(texts, str):
            raise TypeError("ask_each takes a list of questions; ask takes one")
        if not (questions := [self._transcript.question(text) for text in texts]):
            return []
        prompts = [self._transcript.prompt(question) for question in questions]
        request = request_for(self._prefix.model, self._transcript, questions[0], **settings)

        lengths = [len(prompt) for prompt in prompts]
        start = prompts[0][: min(common_start(prompts[0], prompt[:-1]) for prompt in prompts)]
        if self._prefix.model.attention is not None:
            # Where a sparse prefill is cut moves its result, so no other question may move the cut.
            start = start[: len(self._transcript.settled())]
        self._leave_cache_to_stream()
        self._prefix.read(start, spare=max(lengths) - len(start) + request.max_new_tokens)

        batcher = Batcher(self._prefix.model, self._prefix.prefill, start, self._prefix.cache)
        batches = batcher.answer(prompts, lengths, request, seeds_for(prompts, request))
        return [done.text for done in in_order(batches)]

    def prefill(self) -> int:
        """Computes all that comes before the next question. Returns how many tokens that ran.

        The cache then depends on nothing that has left the conversation.
        """
        tokens = self._transcript.settled()
        return self._refill(tokens, len(tokens))

    def fork(self) -> "Conversation":
        """An independent copy. The document is prefilled first, so that the two share that work."""
        self.prefill()
        other = copy.copy(self)
        other.last = other._streaming = None
        other._transcript = self._transcript.copy()
        other._prefix = self._prefix.copy()
        return other

    def save_cache(self, path: str | os.PathLike[str], *, prefill: bool = True) -> None:
        """Saves the cache of what the conversation holds now, with its tokens.

        Without `prefill`, it saves that only as far as it has been computed.
        """
        tokens = self._transcript.settled()
        self._refill(tokens, len(tokens) if prefill else common_start(self._prefix.tokens, tokens))
        if (cache := self._prefix.cache) is None or not self._prefix.tokens:
            raise ValueError("there is nothing to save: no token has been prefilled")
        arrays = caches.arrays_of(cache) | {"tokens": np.array(self._prefix.tokens, np.int32)}
        arrays["day"] = np.array(self._transcript.day.toordinal(), np.int32)
        cache_file.write(Path(path).expanduser(), arrays, self._prefix.model)  # type: ignore[arg-type]

    def load_cache(self, path: str | os.PathLike[str]) -> None:
        """Takes a file from `save_cache`. Only the start that it shares with a prompt is used."""
        arrays = cache_file.read(Path(path).expanduser(), self._prefix.model)
        if "tokens" not in arrays:
            raise ValueError(f"{path} is from KVCache.save, and does not say which tokens it holds")
        missing = reserve.reserved(self._prefix.model) - arrays["keys"].shape[2]
        if missing > 0:  # Growing it on the device would compile for its length.
            for name in ("keys", "values"):  # [L, 1, S, K, D]
                arrays[name] = np.pad(arrays[name], [(0, 0), (0, 0), (0, missing), (0, 0), (0, 0)])
        prefix = Prefix(self._prefix.model, self._prefix.prefill)  # A stream keeps the other.
        prefix.hold(caches.from_arrays(arrays, prefix.model), arrays["tokens"].tolist())
        self._prefix = prefix
        self._transcript.day = datetime.date.fromordinal(int(arrays["day"]))

    def _pieces(self, generation: Generation, question: list[Message]) -> Iterator[str]:
        """The turn enters the messages with its first piece."""
        (answer,) = generation._answers
        reply: Message | None = None
        has_ended = False
        try:
            while not has_ended and not generation._is_closed:
                has_ended = next(generation, None) is None
                piece = answer.take(has_ended)
                if piece or has_ended:
                    reply = reply or self._transcript.add_turn(question)
                    self._transcript.write(reply, reply["content"] + piece, answer.markup)
                if piece:
                    yield piece
        finally:
            if self._streaming is generation:
                self._streaming = None

    def _refill(self, tokens: list[int], count: int) -> int:
        """Makes the cache hold the first `count` of `tokens`, and no trace of any others."""
        self._leave_cache_to_stream()
        if (kept := self._prefix.retain(tokens)) < count:
            self._prefix.read(tokens[:count], spare=512)
        return count - kept

    def _leave_cache_to_stream(self) -> None:
        """An answer that is still being read goes on from its cache, and all else takes a copy."""
        if self._streaming is not None and self._prefix._generation is self._streaming:
            self._prefix = self._prefix.copy()


def request_for(
    model: Llama, transcript: Transcript, question: list[Message], **settings: Unpack[Settings]
) -> Request:
    """The checked settings of a question. By default its answer also ends where a turn does."""
    end_of_turn = transcript.end_of_turn(question)  # A base model's configs may not list it.
    if end_of_turn is not None and settings.get("stop_tokens") is None:
        settings["stop_tokens"] = [*model.config.stop_tokens, end_of_turn]
    request = Request.checked(model, transcript.tokenizer, **settings)
    return dataclasses.replace(request, joins=not transcript.is_chat)
