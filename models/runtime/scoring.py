"""How likely a continuation is.

The prompt is given, so it is prefilled as for generation. The continuation's rows predict, so they
do not look ahead. A score depends on no later token and on no earlier call, to the last bit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.prefill import Prefill, Scored
from anchor_jax.models.runtime.prefix import body_of, chunk_for, common_start, group_of
from anchor_jax.pallas_kernels.blocks import BLOCK


class Score(NamedTuple):
    """How likely one continuation is.

    Attributes:
        logprobs: float32, one for each token of the continuation.
        is_greedy: Whether every one of them was the likeliest.
    """

    logprobs: np.ndarray
    is_greedy: bool


def score(
    model: Llama,
    prompt: Sequence[int],
    continuations: Sequence[Sequence[int]],
    *,
    chunk_size: int | None = None,
) -> list[Score]:
    """How likely each continuation of one prompt is. It never builds [T, vocab].

        yes, no = score(model, prompt, [[yes_token], [no_token]])

    The prompt is prefilled once. No token's score depends on a later token.

    Args:
        prompt: Its ids, at least one.
        continuations: The ids of each.
        chunk_size: As in `Llama.prefill`.

    Returns:
        A `Score` for each continuation.
    """
    scorer = Scorer(model, chunk_size)
    return [scorer.score(prompt, continuation) for continuation in continuations]


class _Layout(NamedTuple):
    """The shapes in which a prompt is run. Other shapes would round otherwise."""

    capacity: int
    chunk_size: int


class _Prefilled(NamedTuple):
    prompt: list[int]
    layout: _Layout
    cache: KVCache
    logprobs: np.ndarray  # float32 [vocab], of the token after the prompt.
    likeliest: int


class Scorer:
    """Keeps the latest prompt, and reuses just what the next one would compute in the same way."""

    def __init__(self, model: Llama, chunk_size: int | None = None) -> None:
        self._model = model
        self._run = Prefill(chunk_size=chunk_size, is_whole=False)
        self._latest: _Prefilled | None = None  # None while a step has its cache.

    def score(self, prompt: Sequence[int], continuation: Sequence[int]) -> Score:
        config = self._model.config
        if np.ndim(prompt) != 1 or np.ndim(continuation) != 1 or not len(prompt):
            raise ValueError("score takes one prompt's ids, not empty, and a list of continuations")
        whole = prompts.aligned(config, [[*prompt, *continuation]], None)[0][0].tolist()
        prompts.check_fits(config, len(whole) - 1)
        if not len(continuation):
            return Score(np.zeros(0, np.float32), True)

        prompt, continuation = whole[: len(prompt)], whole[len(prompt) :]
        prefilled = self._prefilled(prompt)
        first = continuation[0]
        pieces = [Scored(prefilled.logprobs[[first]], np.array([prefilled.likeliest == first]))]
        if len(continuation) > 1:
            pieces.append(self._later_tokens(prefilled, continuation))
        # Past LongRoPE's switch the prompt is run again, and the pieces hold its rows too.
        logprobs, is_greedy = (
            np.concatenate(x)[-len(continuation) :] for x in zip(*pieces, strict=True)
        )
        if np.isnan(logprobs).any():
            raise FloatingPointError(f"the model's logits are not finite in {self._model.dtype}")
        return Score(logprobs, bool(is_greedy.all()))

    def _prefilled(self, prompt: list[int]) -> _Prefilled:
        if self._latest is not None and self._latest.prompt == prompt:
            return self._latest
        model = self._model
        layout = _Layout(
            capacity=prompts.bucket(len(prompt) + BLOCK),
            chunk_size=self._run.chunk_size or chunk_for(model, len(prompt)),
        )
        cache, shared = self._take_shared(prompt, layout)

        body = len(body_of(prompt, layout.chunk_size))
        run = Prefill(max_length=layout.capacity, is_whole=False)
        for first in range(shared, body, layout.chunk_size):
            chunk = prompt[first : first + layout.chunk_size]
            _, cache = run(model, *prompts.aligned(model.config, [chunk], None), cache)
        run = Prefill(max_length=layout.capacity)
        logits, cache = run(model, *prompts.aligned(model.config, [prompt[body:]], None), cache)

        logprobs, likeliest = jax.device_get((jax.nn.log_softmax(logits), logits.argmax()))
        self._latest = _Prefilled(prompt, layout, cache, logprobs[0], int(likeliest))
        return self._latest

    def _take_shared(self, prompt: list[int], layout: _Layout) -> tuple[KVCache | None, int]:
        """The latest cache, cut to the chunks that `prompt` shares; and their length."""
        latest, self._latest = self._latest, None
        if latest is None or latest.layout != layout:
            return None, 0
        chunk = layout.chunk_size
        alike = common_start(body_of(latest.prompt, chunk), body_of(prompt, chunk))
        shared = alike // chunk * chunk
        if not shared or self._is_run_again(shared, len(latest.prompt)):
            return None, 0
        return latest.cache.truncate(shared), shared

    def _later_tokens(self, prefilled: _Prefilled, continuation: list[int]) -> Scored:
        """Each token's log-probability after the first, and if it was the likeliest."""
        model, rows, before = self._model, continuation[:-1], len(prefilled.prompt)
        after = before + len(rows)
        is_run_again = self._is_run_again(before, after)
        if len(rows) <= group_of(model) and not is_run_again:
            model = model.with_attention(None)  # A call's first rows keep every key anyway.
        given = prompts.aligned(model.config, [rows], None)

        if after > prefilled.layout.capacity or is_run_again:
            scored, _ = self._run.score(model, *given, prefilled.cache.copy(), continuation[-1])
        else:
            self._latest = None
            scored, cache = self._run.score(model, *given, prefilled.cache, continuation[-1])
            self._latest = prefilled._replace(cache=cache.truncate(before))
        return scored

    def _is_run_again(self, before: int, after: int) -> bool:
        """Whether a cache that grows between these lengths passes LongRoPE's switch."""
        switch = self._model.config.rope.switch
        return switch is not None and before <= switch < after
