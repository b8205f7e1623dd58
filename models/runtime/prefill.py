"""Runs prompts into a cache, whole or in chunks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.core.mask import Integers
from anchor_jax.models import parallel
from anchor_jax.models.calibration import warn_if_longer
from anchor_jax.models.decoder import long_rope
from anchor_jax.models.decoder.forward import Mode, forward, logits_of
from anchor_jax.models.decoder.model import Decoder, has_dense_end
from anchor_jax.models.runtime import cache as caches
from anchor_jax.models.runtime import chunks, prompts
from anchor_jax.models.runtime.chunks import Chunk
from anchor_jax.models.runtime.compiling import PrefillJit
from anchor_jax.op.dense import FEW_ROWS
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.system import cluster
from anchor_jax.system.processes import uninterrupted

_SCORED_ROWS = 64  # Of logits at a time.
_FAR = 2**30  # A position past any context.


class Scored(NamedTuple):
    """Of the token that follows each row."""

    logprobs: np.ndarray | jax.Array  # float32 [T]
    is_greedy: np.ndarray | jax.Array  # bool [T]: whether it is the likeliest.


class Schedule(NamedTuple):
    """The passes of one call. All have one shape, so they share a compile."""

    model: Decoder
    ids: Integers  # [B, T]
    counts: Integers  # [B]
    chunks: list[Chunk]
    mode: Mode
    ends: Integers | None  # [B], as in `forward`, and so are the totals.
    totals: Integers | None

    def arguments(self, chunk: Chunk, cache: KVCache) -> tuple[object, ...]:
        """Those of `prefill_step`."""
        tokens = chunk.of(self.ids)
        return self.model, tokens, chunk.counts, cache, self.mode, self.ends, self.totals


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prefill:
    """How to run tokens into a cache. A refused call keeps its cache.

    The methods take `ids` [B, T] and `counts` [B] as `prompts.aligned` gives them.
    """

    max_length: int | None = None
    chunk_size: int | None = None
    spare: int = 0  # Room to leave for more tokens.
    width: int | None = None  # The rows of a lone pass, if they are enough, in place of a bucket's.
    is_whole: bool = True  # Or the prompt goes on in another call, so its end is not here.
    # Gets each cache that takes the place of the one before, before Ctrl-C can intervene.
    keep: Callable[[KVCache], None] = lambda _: None
    progress: Callable[[int, int], None] | None = None  # Gets the tokens done, and in all.

    def __post_init__(self) -> None:
        for name in ("max_length", "chunk_size"):
            if getattr(self, name) is not None:
                prompts.check_count(name, getattr(self, name))

    def __call__(
        self, model: Decoder, ids: Integers, counts: Integers, cache: KVCache | None
    ) -> tuple[jax.Array, KVCache]:
        """float32 logits [B, V] after each sequence's last token, and the longer cache."""
        schedule, cache = self.schedule(model, ids, counts, cache)
        by_chunk = []
        for chunk in schedule.chunks:
            with uninterrupted():
                logits, cache = prefill_step(*schedule.arguments(chunk, cache))
                self.keep(cache)
            by_chunk.append(logits)
            self._report(schedule, chunk, logits)

        # A sequence's logits are those of the last chunk that held any of its tokens.
        logits = by_chunk[0]
        for chunk, later in zip(schedule.chunks[1:], by_chunk[1:], strict=True):
            logits = jnp.where(chunk.counts[:, None] > 0, later, logits)
        return logits, cache

    def score(
        self, model: Decoder, ids: Integers, counts: Integers, cache: KVCache | None, then: int
    ) -> tuple[Scored, KVCache]:
        """Scores every next token of a single sequence, which the token `then` follows."""
        schedule, cache = self.schedule(model, ids, counts, cache, is_scored=True)
        targets = np.append(schedule.ids[0, 1:], np.int32(then))[None]  # [1, T]
        by_chunk = []
        for chunk in schedule.chunks:
            tokens = chunk.of(schedule.ids)
            with uninterrupted():
                scored, cache = score_step(
                    model,
                    tokens,
                    chunk.counts,
                    cache,
                    schedule.mode,
                    schedule.totals,
                    chunk.of(targets),
                )
                self.keep(cache)
            by_chunk.append(scored)
            self._report(schedule, chunk, scored)

        is_real = np.concatenate([np.arange(x.rows) < x.counts[0] for x in schedule.chunks])
        return jax.tree.map(lambda *x: np.concatenate(x)[is_real], *by_chunk), cache

    def compile(
        self, model: Decoder, ids: Integers, counts: Integers, cache: KVCache | None
    ) -> None:
        """Compiles the passes that a call would run. It runs none, and leaves `cache` as it is."""
        quiet = dataclasses.replace(self, keep=lambda _: None)
        copy = None if cache is None else cache.copy()
        schedule, cache = quiet.schedule(model, ids, counts, copy)
        prefill_step.lower(*schedule.arguments(schedule.chunks[0], cache)).compile()

    def schedule(
        self,
        model: Decoder,
        ids: Integers,
        counts: Integers,
        cache: KVCache | None,
        is_scored: bool = False,
    ) -> tuple[Schedule, KVCache]:
        """Checks the call, and returns its passes and a cache with room. It consumes `cache`."""
        if cluster.is_joined():
            cluster.check_same(ids.tobytes(), "the prompt")
        is_new = cache is None
        switch = model.config.rope.switch
        with uninterrupted():
            cache, before = self._with_room(model, cache, counts, ids.shape[1])
            if switch is not None and not prompts.is_traced(ids, counts, cache):
                ids, counts = np.asarray(ids), np.asarray(counts)
                cache, ids, counts = long_rope.restarted(cache, switch, ids, counts)
                before = np.asarray(cache.lengths)
            self.keep(cache)
        width = ids.shape[1]
        after = before + counts

        ends: Integers | None = None
        if has_dense_end(model.attention) and not is_scored:
            if not self.is_whole:  # No row is dense, and it shares the compile of a whole prompt.
                ends = np.full(len(counts), _FAR, np.int32)
            elif width > BLOCK:
                ends = after
            else:  # Every row is in the last block.
                model = model.with_attention(None)

        passes = self._chunks(before, counts, width, is_scored)
        mode = _mode(model, is_new, width, passes[0].rows)
        totals = None if switch is None else after
        return Schedule(model, ids, counts, passes, mode, ends, totals), cache

    def _with_room(
        self, model: Decoder, cache: KVCache | None, counts: Integers, width: int
    ) -> tuple[KVCache, Integers]:
        """A cache that the new tokens fit, and its sequences' lengths so far [B]."""
        config = model.config
        before: Integers = np.zeros(len(counts), np.int32)
        if cache is not None:
            caches.check_suits(cache, config, len(counts), model.dtype)
            if prompts.is_traced(cache) and self.max_length is None:
                raise ValueError("under jit a cache cannot grow as needed, so pass max_length")
            before = cache.lengths if prompts.is_traced(cache) else np.asarray(cache.lengths)

        known_before = 0 if prompts.is_traced(before) else before
        known_counts = width if prompts.is_traced(counts) else counts
        needed = int(np.max(known_before + known_counts))
        prompts.check_fits(config, needed)
        if self.max_length is not None and needed > self.max_length:
            raise ValueError(f"{needed:,} tokens are more than max_length={self.max_length:,}")
        warn_if_longer(model.attention, needed)

        context = config.max_position_embeddings
        wanted = min(self.max_length or needed + self.spare, context)
        capacity = min(self.max_length or prompts.bucket(needed + self.spare), context)
        if cache is None:
            cache = caches.empty(config, len(counts), capacity, model.dtype, model.mesh)
        elif cache.capacity < wanted:
            cache = caches.grown(cache, capacity, model.mesh)
        return cache, before

    def _chunks(
        self, before: Integers, counts: Integers, width: int, is_scored: bool
    ) -> list[Chunk]:
        size = min(self.chunk_size or _FAR, _FAR)
        if size < width:
            return chunks.cut(before, counts, width, size, rows=size)
        rows = self.width if self.width and self.width >= width else prompts.bucket(width)
        rows = min(rows, size)
        # Scored rows are cut even if they fit one chunk: their number must not move the cuts.
        if is_scored and self.chunk_size is not None:
            return chunks.cut(before, counts, width, size, rows)
        return chunks.whole(counts, rows)

    def _report(self, schedule: Schedule, chunk: Chunk, result: jax.Array | Scored) -> None:
        if self.progress is not None:
            jax.block_until_ready(result)
            done = np.minimum(chunk.firsts + chunk.counts, schedule.counts)
            self.progress(int(done.sum()), int(schedule.counts.sum()))


def _mode(model: Decoder, is_new: bool, width: int, rows: int) -> Mode:
    if is_new:
        return "start" if width <= rows else "continue"
    # Decoding leaves a cache that is split over a mesh where it is.
    is_split = parallel.shares(model.mesh) > 1
    return "decode" if is_split and model.attention is None and rows <= FEW_ROWS else "continue"


@functools.partial(PrefillJit, static_argnames="mode", donate_argnames="cache")
def prefill_step(
    model: Decoder,
    tokens: jax.Array,
    counts: jax.Array,
    cache: KVCache,
    mode: Mode,
    ends: jax.Array | None = None,
    totals: jax.Array | None = None,
) -> tuple[jax.Array, KVCache]:
    """The logits [B, V] after each sequence's last token here, and the longer cache."""
    hidden, longer, _ = forward(
        model,
        tokens,
        counts,
        cache,
        mode=mode,
        ends=ends,
        totals=totals,
        lookahead=True,
        last_only=True,
    )
    assert longer is not None
    logits = logits_of(model, hidden)
    # A traced call cannot refuse an overflow, but must not look right.
    room = min(longer.capacity, model.config.max_position_embeddings)
    is_wrong = (longer.lengths > room) | (counts == 0)
    return jnp.where(is_wrong[:, None], jnp.nan, logits), longer


@functools.partial(PrefillJit, static_argnames="mode", donate_argnames="cache")
def score_step(
    model: Decoder,
    tokens: jax.Array,
    counts: jax.Array,
    cache: KVCache,
    mode: Mode,
    totals: jax.Array | None,
    targets: jax.Array,
) -> tuple[Scored, KVCache]:
    """Scores `targets` [1, T], the token after each row. No row looks ahead."""
    hidden, longer, _ = forward(model, tokens, counts, cache, mode=mode, totals=totals)
    assert longer is not None

    def one_row(row: tuple[jax.Array, jax.Array]) -> Scored:
        state, target = row
        logits = logits_of(model, state)  # [V]
        return Scored(jax.nn.log_softmax(logits)[target], logits.argmax() == target)

    return jax.lax.map(one_row, (hidden[0], targets[0]), batch_size=_SCORED_ROWS), longer
