"""Sparse prefill, then dense decoding from the cache."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Literal, overload

import jax
import numpy as np

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.answer import Answer, checked_stops
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.prefill import Prefill, prefill_step
from anchor_jax.models.runtime.prompts import Tokens
from anchor_jax.models.runtime.sampling import Sampling, sample
from anchor_jax.models.tokenizer import Tokenizer, special_ids
from anchor_jax.system.processes import uninterrupted

type Reason = Literal["stop_token", "stop_string", "max_new_tokens", "context"]


@dataclasses.dataclass(frozen=True)
class Request:
    """The checked settings of `stream`."""

    max_new_tokens: int
    sampling: Sampling
    stop_tokens: list[int]
    stop_strings: list[str]
    tokenizer: Tokenizer | None
    joins: bool = False  # The new text goes on from the prompt's, and so keeps its first space.

    @classmethod
    def checked(
        cls,
        model: Llama,
        tokenizer: Tokenizer | None,
        *,
        max_new_tokens: int = 256,
        stop_tokens: Iterable[int] | None = None,
        stop_strings: str | Iterable[str] = (),
        **sampling: Any,
    ) -> "Request":
        prompts.check_count("max_new_tokens", max_new_tokens)
        stops = list(model.config.stop_tokens if stop_tokens is None else stop_tokens)
        if not all(isinstance(stop, int | np.integer) for stop in stops):
            raise TypeError(f"stop_tokens must be token ids, got {stops!r}; see stop_strings")
        if (strings := checked_stops(stop_strings)) and tokenizer is None:
            raise ValueError("stop_strings are found in the text, so give tokenizer= too")
        if unknown := sorted(sampling.keys() - {*Sampling._fields[1:], "seed"}):
            raise TypeError(f"{unknown[0]} is not a setting of sampling or of stopping")
        stops += special_ids(tokenizer, strings) if tokenizer else []  # They are not in the text.
        return cls(max_new_tokens, Sampling.checked(**sampling), stops, strings, tokenizer)


class Generation:
    """An iterator over the steps of decoding, which `stream` returns, and all that they gave.

    Attributes:
        tokens: Each sequence's new ones so far.
        logprobs: Theirs, under the model itself: before temperature, cuts and penalty.
        reasons: Why each ended: "stop_token", "stop_string", "max_new_tokens" or "context".
    """

    def __init__(
        self,
        model: Llama,
        request: Request,
        prefill: Prefill,
        prompt: tuple[Any, Any, KVCache | None],
        earlier: Iterable[int] = (),
    ) -> None:
        """`prompt` is what `prefill` takes, and `earlier` the tokens that its cache holds."""
        (ids, counts, _), self._request = prompt, request
        self._prefill = dataclasses.replace(prefill, spare=request.max_new_tokens)
        self._model, self._step = model, 0
        self._dense = model.with_attention(None)  # So that every setting shares the step's compile.
        logits, self._cache = self._prefill(model, *prompt)
        self._seen = np.zeros((len(ids), model.config.vocab_size), bool)
        for seen, row, count in zip(self._seen, np.asarray(ids), np.asarray(counts), strict=True):
            seen[[*earlier, *row[:count]]] = True
        self._next = jax.device_get(sample(logits, request.sampling, 0, self._seen))
        self._lengths = np.array(self._cache.lengths)
        self._unfed = np.zeros(len(ids), bool)  # Where the cache lacks the latest token.
        self.tokens: list[list[int]] = [[] for _ in counts]
        self.logprobs: list[list[float]] = [[] for _ in counts]
        self.reasons: list[Reason | None] = [None for _ in counts]
        self._is_closed = False
        self._answers: list[Answer] = []
        if (tokenizer := request.tokenizer) is not None:
            for has_text in self._have_text(tokenizer):
                self._answers.append(
                    Answer(tokenizer, request.stop_strings, request.joins and has_text)
                )

    def _have_text(self, tokenizer: Tokenizer) -> list[bool]:
        """Whether each prompt holds more than special tokens."""
        return [not tokenizer._special.issuperset(np.flatnonzero(x).tolist()) for x in self._seen]

    @property
    def cache(self) -> KVCache:
        """Of the prompt and `tokens`, as far as the context goes. A further step consumes it."""
        self._feed()
        return self._cache

    @property
    def texts(self) -> list[str]:
        """What each sequence adds to its prompt's text, up to any stop string."""
        if not self._answers:
            raise ValueError("texts needs a tokenizer: pass tokenizer= to stream or generate")
        return [answer.text for answer in self._answers]

    def close(self) -> None:
        self._is_closed = True

    def _release(self) -> None:
        """Its cache now serves another prompt, so it must never step again."""
        self._is_closed, self._unfed[:] = True, False

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> list[int | None]:
        if self._is_closed or all(self.reasons):
            raise StopIteration
        self._feed()
        with uninterrupted():
            step = [
                None if reason else self._take(row, int(token), float(logprob))
                for row, (reason, token, logprob) in enumerate(
                    zip(self.reasons, *self._next, strict=True)
                )
            ]
        if all(token is None for token in step):
            raise StopIteration
        return step

    def _take(self, row: int, token: int, logprob: float) -> int | None:
        if token < 0:
            raise FloatingPointError(f"the model's logits are not finite in {self._model.dtype}")
        if token in self._request.stop_tokens:
            self.reasons[row] = "stop_token"
            return None
        self.tokens[row].append(token)
        self.logprobs[row].append(logprob)
        self._seen[row, token] = True
        self._unfed[row] = self._lengths[row] < self._model.config.max_position_embeddings
        if self._answers:
            self._answers[row].add(token)
        if self._answers and self._answers[row].is_stopped:
            self.reasons[row] = "stop_string"
        elif len(self.tokens[row]) == self._request.max_new_tokens:
            self.reasons[row] = "max_new_tokens"
        elif not self._unfed[row]:
            self.reasons[row] = "context"
        return token

    def _feed(self) -> None:
        if not self._unfed.any():
            return
        tokens, counts = self._next[0].clip(0), self._unfed.astype(np.int32)
        settings = (self._request.sampling, self._step + 1, self._seen)
        with uninterrupted():
            if (self._lengths[self._unfed] == self._model.config.rope.switch).any():
                again = dataclasses.replace(self._prefill, spare=0, progress=None)
                logits, self._cache = again(self._model, tokens[:, None], counts, self._cache)
                chosen = sample(logits, *settings)
            else:
                chosen, self._cache = decode_step(
                    self._dense, tokens, counts, self._cache, *settings
                )
            self._prefill.keep(self._cache)
            self._next, self._step = jax.device_get(chosen), self._step + 1
            self._lengths += counts
            self._unfed[:] = False


def stream(
    model: Llama,
    tokens: Tokens,
    *,
    mask: Tokens | None = None,
    cache: KVCache | None = None,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int | None = None,
    repetition_penalty: float = 1.0,
    stop_tokens: Iterable[int] | None = None,
    stop_strings: str | Iterable[str] = (),
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    chunk_size: int | None = None,
) -> Generation:
    """Yields each step's tokens as they come: one for each sequence, None once it has ended.

        for (token,) in stream(model, [prompt]):
            ...

    A sequence ends at a stop token, which is not yielded, or when the model's context is full.

    Args:
        tokens, mask, cache, chunk_size: As in `Llama.prefill`.
        max_new_tokens: The most steps to take.
        temperature: 0 is greedy.
        top_p: Samples from the fewest likeliest tokens whose probabilities add up to this.
        top_k: Samples from this many likeliest tokens. It comes before `top_p`.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the
            tokens in `tokens` and of the new ones. It does not know those in `cache`.
        stop_tokens: By default, the checkpoint's end-of-sequence tokens.
        stop_strings: Also end a sequence, with the token that completes one. Needs `tokenizer`.
        seed: Of the sampling.
    """
    request = Request.checked(
        model,
        tokenizer,
        max_new_tokens=max_new_tokens,
        stop_tokens=stop_tokens,
        stop_strings=stop_strings,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    prompt = (*prompts.aligned(model.config, tokens, mask), cache)
    request = dataclasses.replace(request, joins=True)
    return Generation(model, request, Prefill(chunk_size=chunk_size), prompt)


@overload
def generate(
    model: Llama, tokens: Tokens, *, details: Literal[False] = ..., **options: Any
) -> list[list[int]]: ...


@overload
def generate(
    model: Llama, tokens: Tokens, *, details: Literal[True], **options: Any
) -> Generation: ...


def generate(  # type: ignore[misc]
    model: Llama,
    tokens: Tokens,
    *,
    mask: Tokens | None = None,
    cache: KVCache | None = None,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int | None = None,
    repetition_penalty: float = 1.0,
    stop_tokens: Iterable[int] | None = None,
    stop_strings: str | Iterable[str] = (),
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    chunk_size: int | None = None,
    details: bool = False,
) -> list[list[int]] | Generation:
    """Each sequence's new tokens; with `details`, the finished `Generation`. See `stream`.

    (answer,) = generate(model, [prompt], max_new_tokens=64)
    """
    arguments = dict(locals())
    del arguments["details"]
    generation = finished(stream(**arguments))
    return generation if details else generation.tokens


def finished(generation: Generation) -> Generation:
    for _ in generation:
        pass
    return generation


@functools.partial(jax.jit, donate_argnames="cache")
def decode_step(
    model: Llama,
    tokens: jax.Array,
    counts: jax.Array,
    cache: KVCache,
    sampling: Sampling,
    step: int,
    seen: jax.Array | None = None,
) -> tuple[tuple[jax.Array, jax.Array], KVCache]:
    """Takes in one token [B] where `counts` is 1, and samples the next."""
    logits, cache = prefill_step(model, tokens[:, None], counts, cache, "decode")
    return sample(logits, sampling, step, seen), cache
