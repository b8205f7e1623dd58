"""How likely a continuation is."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from anchor_jax.models.decoder.llama import Llama
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.prefill import Prefill
from anchor_jax.models.runtime.prefix import Prefix, common_start
from anchor_jax.pallas_kernels.blocks import BLOCK


class Score(NamedTuple):
    logprobs: np.ndarray  # float32, one for each token of the continuation.
    is_greedy: bool  # Whether every one of them was the likeliest.


def score(
    model: Llama,
    prompt: Sequence[int],
    continuations: Sequence[Sequence[int]],
    *,
    chunk_size: int | None = None,
) -> list[Score]:
    """How likely each continuation of one prompt is. It never builds [T, vocab].

        yes, no = score(model, prompt, [[yes_token], [no_token]])

    The prompt is prefilled once.
    """
    scorer = Scorer(model, Prefill(chunk_size=chunk_size))
    return [scorer.score(prompt, continuation) for continuation in continuations]


class Scorer(Prefix):
    def score(self, prompt: Sequence[int], continuation: Sequence[int]) -> Score:
        config = self.model.config
        if np.ndim(prompt) != 1 or np.ndim(continuation) != 1 or not len(prompt):
            raise ValueError("score takes one prompt's ids, not empty, and a list of continuations")
        whole = prompts.aligned(config, [[*prompt, *continuation]], None)[0][0].tolist()
        prompts.check_fits(config, len(whole) - 1)
        if not len(continuation):
            return Score(np.zeros(0, np.float32), True)
        # The prompt's last block goes with a short continuation, so that both are dense.
        first = max(min(len(prompt) - 1, len(whole) - 1 - BLOCK), 0)
        if common_start(self.tokens, whole) < first:
            self.read(whole[:first], spare=len(whole) - first)
        rest = self._rest(whole[:-1], len(prompt) - 1)
        given = (*prompts.aligned(config, [rest], None), self.cache)
        chunks, _ = self._run().chunks(self.model, *given, then=whole[-1])
        found = [[x[: chunk.counts[0]] for x in jax.device_get(chunk.result)] for chunk in chunks]
        logprobs, is_greedy = (
            np.concatenate(x)[-len(continuation) :] for x in zip(*found, strict=True)
        )
        if np.isnan(logprobs).any():
            raise FloatingPointError(f"the model's logits are not finite in {self.model.dtype}")
        return Score(logprobs, bool(is_greedy.all()))
