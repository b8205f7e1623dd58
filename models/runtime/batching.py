"""Answers many prompts, a batch at a time. Each gets the tokens that it would get alone."""

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.models import parallel
from anchor_jax.models.runtime import batch_plan, reserve
from anchor_jax.models.runtime.batch_plan import Batch
from anchor_jax.models.runtime.cache import with_sequence
from anchor_jax.models.runtime.decoding import Decoding, empty_cache
from anchor_jax.models.runtime.generation import Generation, Prompt, Reason, finished, started
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.prefill import Prefill
from anchor_jax.models.runtime.prefix import common_start
from anchor_jax.models.runtime.prompts import aligned, check_fits
from anchor_jax.models.runtime.request import Request
from anchor_jax.models.runtime.sampling import check_seed

# A batch shrinks only if this many steps may follow, since a new size may cost a compile.
_STEPS_TO_SHRINK = 16


class Completion(NamedTuple):
    """One prompt's answer. The fields are those of a `Generation`."""

    index: int  # type: ignore[assignment]  # Into the caller's prompts.
    tokens: list[int]
    logprobs: list[float]
    reason: Reason
    text: str  # Empty if the request has no tokenizer.


def completions(
    model: Llama,
    prompts: Sequence[Prompt],
    request: Request,
    *,
    seeds: Sequence[int] | None = None,
    start: Prompt = (),
    chunk_size: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Iterator[list[Completion]]:
    """Yields each batch's answers as it finishes, and keeps nothing of it.

    Args:
        prompts: Of any lengths. All are checked first, and then only one batch's are held.
        seeds: One for each prompt. By default, see `seeds_for`.
        start: Tokens that the prompts start with, such as a document. They are prefilled once.
        chunk_size: As in `Llama.prefill`.
        progress: Gets the tokens of `start` that are done, and their number.
    """
    lengths = checked_lengths(model, prompts)
    seeds = seeds_for(prompts, request) if seeds is None else seeds
    if len(seeds) != len(prompts):
        raise ValueError(f"seeds must be one for each of {len(prompts)} prompts, got {len(seeds)}")
    for seed in seeds:
        check_seed(seed)

    batcher = Batcher(model, Prefill(chunk_size=chunk_size))
    if lengths and len(start):
        longest = max(*lengths, len(start)) + request.max_new_tokens
        prefill = Prefill(
            chunk_size=chunk_size, is_whole=False, spare=longest - len(start), progress=progress
        )
        prefill = reserve.fitted(prefill, model, longest)
        ids, counts = aligned(model.config, np.asarray([start]), None)
        _, cache = prefill(model, ids, counts, None)
        batcher = dataclasses.replace(batcher, start=start, start_cache=cache)
    yield from batcher.answer(prompts, lengths, request, seeds)


def in_order(batches: Iterator[list[Completion]]) -> list[Completion]:
    return sorted((done for batch in batches for done in batch), key=lambda done: done.index)


def checked_lengths(model: Llama, prompts: Sequence[Prompt]) -> list[int]:
    """Refuses a bad prompt by its index, before any work."""
    lengths = []
    for index, prompt in enumerate(prompts):
        try:
            if np.ndim(prompt) != 1 or not len(prompt):
                raise ValueError(f"a prompt must be a list of ids, not empty, got {prompt!r:.80}")
            aligned(model.config, np.asarray(prompt)[None], None)
            check_fits(model.config, len(prompt))
        except (TypeError, ValueError) as error:
            raise type(error)(f"prompt {index}: {error}") from None
        lengths.append(len(prompt))
    return lengths


def seeds_for(prompts: Sequence[Prompt], request: Request) -> list[int]:
    """Each prompt has the request's seed, as it would alone. A repeat gets another, to differ."""
    seed = int(request.sampling.seed)
    repeats: collections.Counter[bytes] = collections.Counter()
    seeds = []
    for prompt in prompts:
        digest = hashlib.sha256(np.asarray(prompt, np.int32).tobytes()).digest()
        derived = np.random.SeedSequence([seed, repeats[digest]]).generate_state(1)[0]
        seeds.append(int(derived) if repeats[digest] else seed)
        repeats[digest] += 1
    return seeds


def padded(prompts: Sequence[Prompt], batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """int32 ids [B, longest], padded on the right, and their counts [B], which are 0 past them."""
    ids = np.zeros((batch_size, max(map(len, prompts))), np.int32)
    counts = np.zeros(batch_size, np.int32)
    for slot, prompt in enumerate(prompts):
        ids[slot, : len(prompt)] = prompt
        counts[slot] = len(prompt)
    return ids, counts


@dataclasses.dataclass(frozen=True)
class Batcher:
    """Runs the batches that `batch_plan` lays out."""

    model: Llama
    prefill: Prefill
    start: Prompt = ()
    start_cache: KVCache | None = None  # Holds `start`. Each prompt goes on from a copy.

    def answer(
        self,
        prompts: Sequence[Prompt],
        lengths: Sequence[int],
        request: Request,
        seeds: Sequence[int],
    ) -> Iterator[list[Completion]]:
        """`completions`, of prompts that are checked."""
        chunk_size = self.prefill.chunk_size
        for batch in batch_plan.batches(self.model, lengths, request.max_new_tokens, chunk_size):
            members = [prompts[index] for index in batch.members]
            member_seeds = [seeds[index] for index in batch.members]
            no_seeds = [0] * (batch.size - len(members))
            seeded = request.with_seeds(member_seeds + no_seeds)
            yield self._completed(batch, members, seeded)

    def _completed(self, batch: Batch, prompts: list[Prompt], request: Request) -> list[Completion]:
        """Its cache is freed on return, before the next batch takes one."""
        if batch.size == 1:
            generation = finished(self._alone(prompts[0], request))
        else:
            generation = self._together(batch, prompts, request)
        texts = generation.texts if request.tokenizer else [""] * len(prompts)
        fields = (batch.members, generation.tokens, generation.logprobs, generation.reasons, texts)
        return [Completion._make(values) for values in zip(*fields, strict=True)]

    def _alone(self, prompt: Prompt, request: Request) -> Generation:
        cache, cached = self._copy_of_start(prompt)
        ids, counts = padded([prompt[cached:]], 1)
        return started(self.model, request, self.prefill, ids, counts, cache, prompt[:cached])

    def _together(self, batch: Batch, prompts: list[Prompt], request: Request) -> Generation:
        """Decodes to the end. As sequences finish, the rest move into smaller batches."""
        logits, cache = self._prefilled(batch, prompts)
        decoding = Decoding(
            self.model, request.sampling, self.prefill, logits, cache, prompts, request.labels
        )
        del cache  # Or it would outlive a move to a smaller batch.
        generation = Generation(request, decoding, prompts)
        for steps_taken, _ in enumerate(generation, start=1):
            going_on = [sequence for sequence, ended in enumerate(generation.reasons) if not ended]
            size = batch_plan.size_for(max(len(going_on), 2))  # One alone has other shapes.
            is_worth_it = going_on and request.max_new_tokens - steps_taken >= _STEPS_TO_SHRINK
            if size < decoding.batch_size and is_worth_it:
                decoding.keep_only(going_on, size)
        return generation

    def _prefilled(self, batch: Batch, prompts: list[Prompt]) -> tuple[np.ndarray, KVCache]:
        """The logits [B, V] after the prompts and their cache, put together from several passes."""
        model = self.model
        capacity = batch.capacity
        if self.start_cache is not None and parallel.shares(model.mesh) > 1:
            capacity = max(capacity, self.start_cache.capacity)  # See `with_sequence`.
        cache = empty_cache(model, batch.size, capacity)
        logits = np.zeros((batch.size, model.config.vocab_size), np.float32)

        if self.start_cache is None:
            passes = list(batch_plan.passes(model, [*map(len, prompts)], self.prefill.chunk_size))
        else:
            passes = [batch_plan.Pass(range(slot, slot + 1), None) for slot in range(len(prompts))]
        for slots, width in passes:
            if width is None:
                pass_logits, pass_cache = self._lone_pass(prompts[slots[0]], capacity)
            else:
                pass_logits, pass_cache = shared_pass(model, [prompts[x] for x in slots], width)
            logits[slots] = np.asarray(pass_logits)[: len(slots)]
            for place_in_pass, slot in enumerate(slots):
                cache = with_sequence(cache, slot, pass_cache, place_in_pass, model.mesh)
            del pass_cache  # Before the next pass takes as much again.
        return logits, cache

    def _lone_pass(self, prompt: Prompt, batch_capacity: int) -> tuple[jax.Array, KVCache]:
        if parallel.shares(self.model.mesh) > 1:
            prefill = dataclasses.replace(self.prefill, max_length=batch_capacity)
        else:
            prefill = reserve.fitted(self.prefill, self.model, len(prompt))
        cache, cached = self._copy_of_start(prompt)
        return prefill(self.model, *padded([prompt[cached:]], 1), cache)

    def _copy_of_start(self, prompt: Prompt) -> tuple[KVCache | None, int]:
        """A cache for the prompt to go on from, and how many of its tokens that holds."""
        cached = common_start(self.start, prompt[:-1])  # The last token runs, for its logits.
        if self.start_cache is None or not cached:
            return None, 0
        return self.start_cache.copy().truncate(cached), cached


def shared_pass(model: Llama, prompts: list[Prompt], width: int) -> tuple[jax.Array, KVCache]:
    """Prefills some short prompts together, padded to [`PASS_ROWS // width`, `width`]."""
    ids, counts = padded(prompts, batch_plan.PASS_ROWS // width)
    prefill = Prefill(max_length=width, width=width)
    return prefill(model.with_attention(None), ids, counts, None)
