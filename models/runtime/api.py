"""`stream` and `generate`: a sparse prefill, then dense decoding from the cache."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Literal, TypeGuard, Unpack, overload

import jax
import numpy as np

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.models.runtime import batching, prompts
from anchor_jax.models.runtime.batching import Completion
from anchor_jax.models.runtime.generation import Generation, Prompt, finished, started
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.prefill import Prefill
from anchor_jax.models.runtime.prompts import Tokens
from anchor_jax.models.runtime.request import Request, Settings
from anchor_jax.models.tokenizer import Tokenizer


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
    labels: bool = True,
    seed: int = 0,
    chunk_size: int | None = None,
) -> Generation:
    """Yields each step's tokens as they come: one for each sequence, None once it has ended.

        for (token,) in stream(model, [prompt]):
            ...

    A sequence ends at a stop token, which is not yielded, or when the model's context is full.
    All the sequences run as one batch.

    Args:
        tokens: A list of prompts of any lengths, or an array [B, T].
        mask, cache, chunk_size: As in `Llama.prefill`.
        max_new_tokens: The most steps to take.
        temperature: 0 is greedy.
        top_p: Samples from the fewest likeliest tokens whose probabilities add up to this.
        top_k: Samples from this many likeliest tokens. It comes before `top_p`.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the
            tokens in `tokens` and of the new ones. It does not know those in `cache`.
        stop_tokens: By default, the checkpoint's end-of-sequence tokens.
        stop_strings: Also end a sequence, with the token that completes one. Needs `tokenizer`.
        tokenizer: For `stop_strings`, and for the result's `texts`.
        labels: A model that was tuned on labels answers with one of them, and then stops. False
            lets it write anything. It means nothing to any other model.
        seed: Of the sampling. Each prompt of a list draws what it would draw alone, but a repeated
            one draws anew. With an array, a `mask` or a `cache`, the seed is the whole batch's.

    Returns:
        A `Generation`. The prefill has run, and each further step runs when it is asked for.
    """
    request = _request(
        model,
        tokenizer,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
        stop_tokens=stop_tokens,
        stop_strings=stop_strings,
        labels=labels,
        seed=seed,
    )
    return _one_batch(model, request, tokens, mask, cache, chunk_size)


class _Options(Settings, total=False):
    mask: Tokens | None
    cache: KVCache | None
    tokenizer: Tokenizer | None
    chunk_size: int | None


@overload
def generate(
    model: Llama, tokens: Tokens, *, details: Literal[False] = ..., **options: Unpack[_Options]
) -> list[list[int]]: ...


@overload
def generate(
    model: Llama, tokens: Tokens, *, details: Literal[True], **options: Unpack[_Options]
) -> Generation: ...


def generate(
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
    labels: bool = True,
    seed: int = 0,
    chunk_size: int | None = None,
    details: bool = False,
) -> list[list[int]] | Generation:
    """Each prompt's new tokens. The other arguments are those of `stream`.

        (answer,) = generate(model, [prompt], max_new_tokens=64)
        answers = generate(model, five_hundred_prompts)

    Args:
        tokens: A list of prompts of any lengths. Like ones are batched, within the device's free
            memory, and each gets the tokens that it would get alone. An array [B, T], or anything
            with a `mask` or a `cache`, runs as one batch.
        details: Returns the finished `Generation`. Prompts of one length then run as one batch,
            so that it has their `cache`. With other prompts it has none.

    Returns:
        A list of ids for each prompt, in the order of `tokens`; or the `Generation`.
    """
    request = _request(
        model,
        tokenizer,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
        stop_tokens=stop_tokens,
        stop_strings=stop_strings,
        labels=labels,
        seed=seed,
    )
    generation: Generation
    if _are_prompts(tokens, mask, cache) and not (details and len({*map(len, tokens)}) == 1):
        batches = batching.completions(model, tokens, request, chunk_size=chunk_size)
        generation = _Gathered(batching.in_order(batches), has_texts=tokenizer is not None)
    else:
        generation = finished(_one_batch(model, request, tokens, mask, cache, chunk_size))
    return generation if details else generation.tokens


def _request(model: Llama, tokenizer: Tokenizer | None, **settings: Unpack[Settings]) -> Request:
    return dataclasses.replace(Request.checked(model, tokenizer, **settings), joins=True)


def _are_prompts(
    tokens: object, mask: Tokens | None, cache: KVCache | None
) -> TypeGuard[Sequence[Prompt]]:
    """Whether `tokens` is a list of several prompts, and not a batch that the caller laid out."""
    if mask is not None or cache is not None or not isinstance(tokens, list | tuple):
        return False
    return len(tokens) > 1 and all(
        isinstance(prompt, Sequence) or (isinstance(prompt, np.ndarray | jax.Array) and prompt.ndim)
        for prompt in tokens
    )


def _one_batch(
    model: Llama,
    request: Request,
    tokens: Tokens,
    mask: Tokens | None,
    cache: KVCache | None,
    chunk_size: int | None,
) -> Generation:
    if _are_prompts(tokens, mask, cache):
        batching.checked_lengths(model, tokens)
        ids, counts = batching.padded(tokens, len(tokens))
        request = request.with_seeds(batching.seeds_for(tokens, request))
    else:
        ids, counts = map(np.asarray, prompts.aligned(model.config, tokens, mask))
    return started(model, request, Prefill(chunk_size=chunk_size), ids, counts, cache)


class _Gathered(Generation):
    """The answers of several batches, which have finished. Their caches are gone."""

    def __init__(self, completions: list[Completion], has_texts: bool) -> None:
        self.tokens = [done.tokens for done in completions]
        self.logprobs = [done.logprobs for done in completions]
        self.reasons = [done.reason for done in completions]
        self._texts = [done.text for done in completions] if has_texts else []
        self._answers = []
        self._is_closed = True

    @property
    def cache(self) -> KVCache:
        raise ValueError(
            "prompts of different lengths run in several batches, so they have no one cache; "
            "use stream, which runs them as one"
        )

    @property
    def texts(self) -> list[str]:
        return self._texts or super().texts
