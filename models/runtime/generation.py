"""The host's half of generation: it keeps each sequence's new tokens, and says when it ends."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.models.runtime import reserve
from anchor_jax.models.runtime.answer import Answer
from anchor_jax.models.runtime.decoding import Decoding
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.prefill import Prefill
from anchor_jax.models.runtime.request import Request
from anchor_jax.system.processes import uninterrupted

type Reason = Literal["stop_token", "stop_string", "label", "max_new_tokens", "context"]
type Prompt = Sequence[int] | np.ndarray


class Generation:
    """An iterator over the steps of decoding, which `stream` returns, and all that they gave.

    Attributes:
        tokens: Each sequence's new ones so far.
        logprobs: Theirs, under the model itself: before temperature, cuts and penalty. In a label,
            they are among the tokens that go on with some label.
        reasons: Why each ended: "stop_token", "stop_string", "label", "max_new_tokens" or
            "context". It is None for one that goes on.
    """

    def __init__(self, request: Request, decoding: Decoding, prompts: Sequence[Prompt]) -> None:
        self.tokens: list[list[int]] = [[] for _ in prompts]
        self.logprobs: list[list[float]] = [[] for _ in prompts]
        self.reasons: list[Reason | None] = [None for _ in prompts]
        self._request = request
        self._decoding = decoding
        self._answers = _empty_answers(request, prompts)
        self._is_closed = False

    @property
    def cache(self) -> KVCache:
        """Of the prompt and `tokens`, as far as the context goes. A further step consumes it."""
        self._decoding.feed()
        return self._decoding.cache

    @property
    def texts(self) -> list[str]:
        """What each sequence adds to its prompt's text, up to any stop string."""
        if not self._answers:
            raise ValueError("texts needs a tokenizer: pass tokenizer= to stream or generate")
        return [answer.text for answer in self._answers]

    def close(self) -> None:
        """Ends the iteration. The tokens so far, and the cache, stay."""
        self._is_closed = True

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> list[int | None]:
        """One token for each sequence, or None for one that has ended."""
        if self._is_closed or all(self.reasons):
            raise StopIteration
        self._decoding.feed()  # The tokens of the step before. The first step has none.
        with uninterrupted():
            step = [
                None if reason else self._take(sequence, *self._decoding.chosen(sequence))
                for sequence, reason in enumerate(self.reasons)
            ]
        if all(token is None for token in step):
            raise StopIteration
        return step

    def _take(self, sequence: int, token: int, logprob: float) -> int | None:
        """Adds a token to its sequence, and notes any reason to end. A stop token is not added."""
        labels = self._request.labels
        if labels is not None and token == labels.end:
            self.reasons[sequence] = "label"
            return None
        if token in self._request.stop_tokens:
            self.reasons[sequence] = "stop_token"
            return None
        self.tokens[sequence].append(token)
        self.logprobs[sequence].append(logprob)
        has_room = self._decoding.accept(sequence)
        if self._answers:
            self._answers[sequence].add(token)

        if self._answers and self._answers[sequence].is_stopped:
            self.reasons[sequence] = "stop_string"
        elif labels is not None and tuple(self.tokens[sequence]) in labels.choices:
            self.reasons[sequence] = "label"
        elif len(self.tokens[sequence]) == self._request.max_new_tokens:
            self.reasons[sequence] = "max_new_tokens"
        elif not has_room:
            self.reasons[sequence] = "context"
        return token

    def _release(self) -> None:
        """Its cache now serves another prompt, so it must never step again."""
        self.close()
        self._decoding.forget_accepted()


def started(
    model: Llama,
    request: Request,
    prefill: Prefill,
    ids: np.ndarray,  # int32 [B, T], with each sequence's real tokens first.
    counts: np.ndarray,  # int32 [B], of the real tokens.
    cache: KVCache | None = None,
    cached: Prompt = (),
) -> Generation:
    """Prefills the tokens, and chooses the first new ones.

    They go on from `cache`, if there is one. `cached` is what it holds, as far as that is known.
    """
    prefill = dataclasses.replace(prefill, spare=request.max_new_tokens)
    if len(ids) == 1:
        before = int(np.max(np.asarray(cache.lengths))) if isinstance(cache, KVCache) else 0
        prefill = reserve.fitted(prefill, model, before + int(counts[0]) + request.max_new_tokens)
    logits, cache = prefill(model, ids, counts, cache)  # float32 [B, V]

    earlier = np.asarray(cached, np.int32)
    prompts = [np.append(earlier, new[:count]) for new, count in zip(ids, counts, strict=True)]
    decoding = Decoding(model, request.sampling, prefill, logits, cache, prompts, request.labels)
    return Generation(request, decoding, prompts)


def finished(generation: Generation) -> Generation:
    """After all of its steps."""
    for _ in generation:
        pass
    return generation


def _empty_answers(request: Request, prompts: Sequence[Prompt]) -> list[Answer]:
    """Where each sequence's text is put together. There are none without a tokenizer."""
    tokenizer = request.tokenizer
    if tokenizer is None:
        return []
    answers = []
    for prompt in prompts:
        has_text = not tokenizer._special.issuperset(np.unique(prompt).tolist())
        answers.append(Answer(tokenizer, request.stop_strings, goes_on=request.joins and has_text))
    return answers
