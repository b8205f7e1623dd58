"""Compiles ahead of time all that questions up to some length can need."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator

import jax
import numpy as np

from anchor_jax.models import parallel
from anchor_jax.models.labels import Labels
from anchor_jax.models.runtime import batch_plan, batching, reserve
from anchor_jax.models.runtime.cache import with_sequence
from anchor_jax.models.runtime.decoding import Decoding, empty_cache
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.prefill import Prefill
from anchor_jax.models.runtime.prompts import bucket, check_count, check_fits
from anchor_jax.models.runtime.sampling import Sampling
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.system.progress import Meter

type _Job = Callable[[], object]


def warm_up(
    model: Llama,
    max_prompt_tokens: int,
    max_new_tokens: int = 256,
    *,
    chunk_size: int | None = None,
    batches: bool = False,
    progress: bool | Callable[[int, int], None] = True,
) -> None:
    """Compiles all that `Conversation`, `generate` and `stream` can need within these lengths.

        warm_up(model, max_prompt_tokens=8192, max_new_tokens=256)

    From then on, each conversation or lone prompt takes a cache with room for both lengths from the
    start, so that no cache has to grow. A longer question still works, and compiles what it needs.

    Args:
        model: With the attention that the questions will use.
        max_prompt_tokens: Of a whole prompt: the document, the earlier turns and the question.
        max_new_tokens: The most that a question will ask for.
        chunk_size: The one that the questions will use. With one, there are few shapes to compile,
            however long the prompts are.
        batches: Also compiles for `generate` on a list of prompts, and for `ask_each`.
        progress: Shows a bar on standard error. A function gets the steps done, and in all.
    """
    check_count("max_prompt_tokens", max_prompt_tokens)
    check_count("max_new_tokens", max_new_tokens)
    check_fits(model.config, max_prompt_tokens)
    earlier = reserve.reservation_of(model)  # What an earlier call promised still holds.
    max_prompt_tokens = max(max_prompt_tokens, earlier.prompt_tokens)
    max_new_tokens = max(max_new_tokens, earlier.new_tokens)
    capacity = batch_plan.capacity_for(model, max_prompt_tokens + max_new_tokens)
    prefill = Prefill(max_length=capacity, chunk_size=chunk_size)

    # The step that crosses LongRoPE's switch prefills the whole sequence again.
    switch = model.config.rope.switch or 0
    may_cross = switch < min(max_prompt_tokens + max_new_tokens, capacity)
    longest = max(max_prompt_tokens, switch + 1 if may_cross else 0)

    jobs = list(_lone_jobs(model, prefill, longest))
    if batches:
        jobs += _batch_jobs(model, prefill, longest, max_prompt_tokens + max_new_tokens)
    with contextlib.closing(Meter("Compiling")) as meter, warnings.catch_warnings():
        # A question that is longer than a calibration gets this warning itself.
        warnings.filterwarnings("ignore", "this prompt is longer than")
        report = meter if progress is True else progress or (lambda done, total: None)
        report(0, len(jobs))
        for done, job in enumerate(jobs, start=1):
            job()
            report(done, len(jobs))
    reserve.reserve(model, reserve.Reservation(max_prompt_tokens, max_new_tokens, capacity))


def _lone_jobs(model: Llama, prefill: Prefill, longest: int) -> Iterator[_Job]:
    """For one sequence, in the reserved capacity."""
    assert prefill.max_length is not None
    yield from _decoding_jobs(model, 1, prefill.max_length)
    yield functools.partial(_copy_and_cut, model, prefill.max_length)
    for length in _lengths(longest, prefill.chunk_size):
        yield functools.partial(_compile_prefill, model, prefill, length, is_new=True)
        yield functools.partial(_compile_prefill, model, prefill, length, is_new=False)
    if prefill.chunk_size is not None and prefill.chunk_size < longest:
        # The logits of several chunks are joined outside any pass, so this one must run.
        yield functools.partial(prefill, model, *_prompt(prefill.chunk_size + 1), None)


def _batch_jobs(model: Llama, prefill: Prefill, longest: int, total: int) -> Iterator[_Job]:
    """For each batch that `batch_plan` may lay out, and for all that its slots are filled from."""
    assert prefill.max_length is not None
    # The (batch size, capacity) of each cache that a prompt can be prefilled in.
    sources = [(1, prefill.max_length)]
    widths = batch_plan.pass_widths(model, prefill.chunk_size)
    for narrower, width in zip([0, *widths], widths, strict=False):
        if narrower < longest:
            yield functools.partial(batching.shared_pass, model, [[0]], width)
            sources.append((batch_plan.PASS_ROWS // width, width))

    free_bytes = batch_plan.free_memory(model)
    for capacity in sorted({batch_plan.capacity_for(model, x) for x in _lengths(total, None)}):
        if parallel.shares(model.mesh) > 1:  # There a prompt runs in its batch's capacity.
            sources = [(1, capacity)]
            yield from _lone_jobs(
                model, dataclasses.replace(prefill, max_length=capacity), min(longest, capacity)
            )
        most = batch_plan.most_slots(model, capacity, prefill.chunk_size, free_bytes)
        sizes = [size for size in batch_plan.BATCH_SIZES if 1 < size <= most]
        for size in sizes:
            shrunk_from = [(larger, capacity) for larger in sizes if larger > size]
            yield from _decoding_jobs(model, size, capacity)
            yield functools.partial(_fill, model, size, capacity, sources + shrunk_from)


def _lengths(longest: int, chunk_size: int | None) -> list[int]:
    """One length for each shape of a prefill. Every length over a chunk has the same shape."""
    longest = min(longest, chunk_size + 1) if chunk_size else longest
    lengths = {longest, min(BLOCK, longest)}  # Up to a block, a prompt is all dense last block.
    lengths.add(min(chunk_size or longest, longest))
    length = bucket(1)
    while length < longest:
        lengths.add(length)
        length = bucket(length + 1)
    return sorted(lengths)


def _compile_prefill(model: Llama, prefill: Prefill, length: int, is_new: bool) -> None:
    """As a question, and as a document that a question will follow."""
    assert prefill.max_length is not None
    cache = None if is_new else empty_cache(model, 1, prefill.max_length)
    for is_whole in (True, False):
        dataclasses.replace(prefill, is_whole=is_whole).compile(model, *_prompt(length), cache)


def _decoding_jobs(model: Llama, batch_size: int, capacity: int) -> Iterator[_Job]:
    yield functools.partial(_decode, model, batch_size, capacity, None)
    if (labels := model._generation.labels) is not None:
        yield functools.partial(_decode, model, batch_size, capacity, labels)


def _decode(model: Llama, batch_size: int, capacity: int, labels: Labels | None) -> None:
    """Chooses a first token, and takes a step. Every setting of sampling shares these."""
    sampling = Sampling.checked()
    logits: jax.Array | np.ndarray
    if batch_size == 1:
        logits, cache = Prefill(max_length=capacity)(model, *_prompt(1), None)
    else:
        sampling = sampling._replace(seed=np.zeros(batch_size, np.uint32))
        logits = np.zeros((batch_size, model.config.vocab_size), np.float32)
        cache = empty_cache(model, batch_size, capacity)
    decoding = Decoding(model, sampling, Prefill(), logits, cache, [[0]], labels)
    for _ in range(2):  # The second gets its cache from a step, and not from a prefill.
        decoding.accept(0)
        decoding.feed()


def _copy_and_cut(model: Llama, capacity: int) -> None:
    """The small operations of a follow-up and of a fork."""
    _, cache = Prefill(max_length=capacity)(model, *_prompt(1), None)
    cache.copy().truncate(1).truncate(np.zeros(1, np.int32))


def _fill(model: Llama, batch_size: int, capacity: int, sources: list[tuple[int, int]]) -> None:
    cache = empty_cache(model, batch_size, capacity)
    for source in sources:
        cache = with_sequence(cache, 0, empty_cache(model, *source), 0, model.mesh)


def _prompt(length: int) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros((1, length), np.int32), np.array([length], np.int32)
