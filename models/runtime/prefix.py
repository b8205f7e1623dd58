"""One sequence's cache, which computes only what a prompt does not share with the one before."""

import copy
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.models.calibration import config_of
from anchor_jax.models.runtime import cache as caches
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.generation import Generation, Request
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.prefill import Prefill
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.system.processes import uninterrupted


def common_start(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two prompts start with alike."""
    length = min(len(first), len(second))
    differs = np.append(np.asarray(first[:length]) != np.asarray(second[:length]), True)
    return int(differs.argmax())


def group_of(model: Llama) -> int:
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
        self.model, self.prefill = model, prefill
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
        with uninterrupted():
            if self._generation is not None:
                self._generation._release()
            self.cache, self._tokens, self._generation = cache, tokens, None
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
        """Makes the cache hold `tokens`, which a prompt will go on from."""
        if rest := self._rest(tokens, len(tokens)):
            run = dataclasses.replace(self._run(), is_whole=False, spare=spare)
            run(self.model, *prompts.aligned(self.model.config, [rest], None), self.cache)

    def generate(self, prompt: Sequence[int], request: Request) -> Generation:
        rest = self._rest(prompt, len(prompt) - 1)
        given = (*prompts.aligned(self.model.config, [rest], None), self.cache)
        self._generation = Generation(self.model, request, self._run(), given, prompt)
        return self._generation

    def generate_each(self, batch: Sequence[Sequence[int]], request: Request) -> Generation:
        """From copies of the cache, which is left with what the prompts share."""
        longest = max(map(len, batch))
        prompts.check_fits(self.model.config, longest)
        shared = min(common_start(batch[0], x[:-1]) for x in batch)
        self.read(batch[0][:shared], spare=longest - shared + request.max_new_tokens)
        ids, mask = np.zeros((2, len(batch), longest - shared), np.int64)
        for row, prompt in enumerate(batch):
            ids[row, : len(prompt) - shared], mask[row, : len(prompt) - shared] = prompt[shared:], 1
        copies = self.cache and caches.repeated(self.cache, len(batch))
        given = (*prompts.aligned(self.model.config, ids, mask), copies)
        return Generation(self.model, request, self.prefill, given, batch[0][:shared])

    def _rest(self, tokens: Sequence[int], most: int) -> list[int]:
        """Cuts the cache to what it shares with `tokens`, and returns those left to run."""
        prompts.check_fits(self.model.config, len(tokens))
        shared = common_start(self.tokens, tokens[:most])
        stale_from = self._stale_under(tokens)
        self.hold(
            self.cache.truncate(shared) if self.cache and shared else None,
            list(tokens),
            stale_from if stale_from is not None and stale_from < shared else None,
        )
        return self._tokens[shared:]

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

    def _run(self) -> Prefill:
        return dataclasses.replace(self.prefill, keep=functools.partial(setattr, self, "cache"))
