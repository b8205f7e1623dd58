"""One sequence's cache, which computes only what a prompt does not share with the one before."""

import copy
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.models.calibration import config_of
from anchor_jax.models.runtime import prompts, reserve
from anchor_jax.models.runtime.generation import Generation, Prompt, started
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.prefill import Prefill
from anchor_jax.models.runtime.request import Request
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.system.processes import uninterrupted


def common_start(first: Prompt, second: Prompt) -> int:
    """How many tokens two prompts start with alike."""
    length = min(len(first), len(second))
    differs = np.append(np.asarray(first[:length]) != np.asarray(second[:length]), True)
    return int(differs.argmax())


def group_of(model: Llama) -> int:
    """The rows of a group. A dense model has no groups, and takes the default's."""
    return BLOCK * (4 if model.attention is None else config_of(model.attention).step)


def chunk_for(model: Llama, length: int) -> int:
    """Whole groups, which give the result of one pass: about 16 chunks, and none very small."""
    return group_of(model) * max(2, prompts.bucket(length) // (16 * group_of(model)))


def body_of(prompt: list[int], chunk_size: int) -> list[int]:
    """Its whole chunks before the dense last block. Prompts may share the prefill of those."""
    return prompt[: max(len(prompt) - BLOCK, 0) // chunk_size * chunk_size]


class Prefix:
    """Whenever it is interrupted, its cache holds the first `cache.lengths` of `_given()`.

    A prefill looks ahead: a group's stripes are chosen by all of its rows, and a prompt's last
    block is dense. So a row that stays may be *stale*: it depends on tokens that were cut off.
    """

    def __init__(self, model: Llama, prefill: Prefill = Prefill()) -> None:  # noqa: B008 (frozen)
        self.model = model
        self.prefill = prefill
        self.cache: KVCache | None = None
        self._tokens: list[int] = []
        self._generation: Generation | None = None
        self._stale_from: int | None = None  # Every later row has read that one.

    @property
    def tokens(self) -> list[int]:
        """Those in the cache."""
        if self.cache is None or self.cache.keys.is_deleted():  # A step failed, and took it along.
            return []
        return self._given()[: int(np.asarray(self.cache.lengths)[0])]

    def hold(self, cache: KVCache | None, tokens: list[int], stale_from: int | None = None) -> None:
        """Takes a cache of `tokens`, or of their start, in place of its own."""
        with uninterrupted():
            if self._generation is not None:
                self._generation._release()
            self.cache = cache
            self._tokens = tokens
            self._generation = None
            self._stale_from = stale_from

    def copy(self) -> "Prefix":
        other = copy.copy(self)
        other._generation = None
        cache = self.cache.copy() if self.cache and self.tokens else None
        other.hold(cache, self._given(), self._stale_from)
        return other

    def retain(self, tokens: Sequence[int]) -> int:
        """Cuts the cache to rows that depend on nothing but `tokens`. Returns how many are left."""
        self._rest(tokens, len(tokens))
        if self._stale_from is not None:
            self._rest(tokens, self._stale_from)
        return len(self.tokens)

    def read(self, tokens: Sequence[int], spare: int = 0) -> None:
        """Makes the cache hold `tokens`, which a prompt will go on from, and `spare` more."""
        if rest := self._rest(tokens, len(tokens)):
            prefill = dataclasses.replace(self._keeping_prefill(), is_whole=False, spare=spare)
            prefill = reserve.fitted(prefill, self.model, len(tokens))
            ids, counts = prompts.aligned(self.model.config, [rest], None)
            prefill(self.model, ids, counts, self.cache)

    def generate(self, prompt: Sequence[int], request: Request) -> Generation:
        """Prefills what the cache lacks of `prompt`. The generation before must not step again."""
        rest = self._rest(prompt, len(prompt) - 1)  # The last token always runs, for its logits.
        cached = prompt[: len(prompt) - len(rest)]
        ids, counts = prompts.aligned(self.model.config, [rest], None)  # [1, T] and [1]
        self._generation = started(
            self.model, request, self._keeping_prefill(), ids, counts, self.cache, cached
        )
        return self._generation

    def _rest(self, tokens: Sequence[int], most: int) -> list[int]:
        """Cuts the cache to what it shares with the first `most` of `tokens`. Returns the rest."""
        prompts.check_fits(self.model.config, len(tokens))
        kept = common_start(self.tokens, tokens[:most])
        stale_from = self._stale_under(tokens)
        if stale_from is not None and stale_from >= kept:
            stale_from = None  # The stale rows go too.
        cache = self.cache.truncate(kept) if self.cache and kept else None
        self.hold(cache, list(tokens), stale_from)
        return self._tokens[kept:]

    def _stale_under(self, tokens: Sequence[int]) -> int | None:
        """The first row that would be stale if `tokens` took the place of those given so far."""
        given = self._given()
        if list(tokens[: len(given)]) == given:
            return self._stale_from
        group = group_of(self.model)
        first = max(common_start(self.tokens, tokens) - BLOCK, 0) // group * group
        return first if self._stale_from is None else min(first, self._stale_from)

    def _given(self) -> list[int]:
        """The latest prompt, whether or not all of it has run, and its answer so far."""
        return [*self._tokens, *(self._generation.tokens[0] if self._generation else [])]

    def _keeping_prefill(self) -> Prefill:
        """Each pass and each step consumes the cache, so each hands over the new one at once."""
        return dataclasses.replace(self.prefill, keep=functools.partial(setattr, self, "cache"))
