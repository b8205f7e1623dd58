"""Runs prompts into a cache, whole or in chunks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.cache.kv_cache import KVCache, check_alive
from anchor_jax.core.geometry import ceil_div
from anchor_jax.models import parallel
from anchor_jax.models.calibration import warn_if_longer
from anchor_jax.models.decoder import long_rope
from anchor_jax.models.decoder.forward import Mode, forward, logits_of
from anchor_jax.models.decoder.model import Decoder
from anchor_jax.models.decoder.strategy import has_dense_end, sparse
from anchor_jax.models.runtime import cache as caches
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.compiling import PrefillJit
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.system import cluster
from anchor_jax.system.processes import uninterrupted

_SCORED_ROWS = 64  # Of logits at a time.


@functools.partial(PrefillJit, static_argnames="mode", donate_argnames="cache")
def prefill_step(
    model: Decoder,
    tokens: jax.Array,
    counts: jax.Array,
    cache: KVCache,
    mode: Mode,
    ends: jax.Array | None = None,
    totals: jax.Array | None = None,
    targets: jax.Array | None = None,
) -> tuple[Any, KVCache]:
    """The logits [B, vocab] after each sequence's last token here, and the longer cache.

    `ends` [B] is where the prompts end, in this step or a later one, and `totals` is `forward`'s.
    With `targets` [1, T], each one's log-probability, and whether it is the likeliest, take the
    place of the logits, and no row looks ahead.
    """
    strategy = None if ends is None else sparse(model, ends)
    options: Any = {"mode": mode, "strategy": strategy, "totals": totals}
    options["lookahead"] = targets is None
    hidden, longer, _ = forward(model, tokens, counts, cache, **options, last_only=targets is None)
    assert longer is not None
    if targets is not None:

        def score(row: Any) -> tuple[jax.Array, jax.Array]:
            logits = logits_of(model, row[0])
            return jax.nn.log_softmax(logits)[row[1]], logits.argmax() == row[1]

        return jax.lax.map(score, (hidden[0], targets[0]), batch_size=_SCORED_ROWS), longer
    logits = logits_of(model, hidden)
    # A traced call cannot refuse an overflow, but must not look right.
    room = min(longer.capacity, model.config.max_position_embeddings)
    return jnp.where(((longer.lengths > room) | (counts == 0))[:, None], jnp.nan, logits), longer


class Chunk(NamedTuple):
    result: Any  # `prefill_step`'s.
    counts: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prefill:
    """How to run tokens into a cache. A refused call keeps its cache."""

    max_length: int | None = None
    chunk_size: int | None = None
    spare: int = 0  # Room to leave for more tokens.
    is_whole: bool = True  # Or the prompt goes on in another call, so its end is not here.
    # Gets each cache that takes the place of the one before, before Ctrl-C can intervene.
    keep: Callable[[KVCache], None] = lambda _: None
    progress: Callable[[int, int], None] | None = None  # Gets the tokens done, and in all.

    def __post_init__(self) -> None:
        for name in ("max_length", "chunk_size"):
            if getattr(self, name) is not None:
                prompts.check_count(name, getattr(self, name))

    def __call__(
        self, model: Decoder, ids: Any, counts: Any, cache: KVCache | None
    ) -> tuple[jax.Array, KVCache]:
        """`Llama.prefill`, on what `prompts.aligned` gives."""
        (first, *rest), cache = self.chunks(model, ids, counts, cache)
        logits = first.result
        for chunk in rest:
            logits = jnp.where(chunk.counts[:, None] > 0, chunk.result, logits)
        return logits, cache

    def chunks(
        self, model: Decoder, ids: Any, counts: Any, cache: KVCache | None, then: int | None = None
    ) -> tuple[list[Chunk], KVCache]:
        """With `then`, the token after those of a single sequence, every next token is scored."""
        switch, is_new = model.config.rope.switch, cache is None
        if cluster.is_joined():
            cluster.check_same(ids.tobytes(), "the prompt")
        with uninterrupted():
            cache, before = _with_room(
                model, cache, counts, ids.shape[1], self.max_length, self.spare
            )
            if switch is not None and not prompts.is_traced(ids, counts, cache):
                cache, ids, counts = long_rope.restarted(cache, switch, ids, counts)
                before = np.asarray(cache.lengths)
            self.keep(cache)
        width, chunk_size = ids.shape[1], self.chunk_size and min(self.chunk_size, 2**30)
        chunk = chunk_size or width
        mode: Mode = "start" if is_new and chunk >= width else "continue"
        totals = None if switch is None else before + counts
        ends = before + counts if self.is_whole and has_dense_end(model.attention) else None
        if ends is not None and width <= BLOCK:
            model, ends = model.with_attention(None), None

        xp: Any = jnp if prompts.is_traced(ids, counts, before) else np
        # Each sequence is cut at multiples of the chunk size, counting its prefix.
        # Scored rows are cut even if they fit one chunk: their number must not move the cuts.
        is_cut = chunk < width or (then is not None and chunk_size is not None)
        behind = before % chunk if is_cut else 0 * before
        most_behind = chunk - 1 if prompts.is_traced(behind) else int(behind.max())
        pieces = ceil_div(width + most_behind, chunk) if is_cut else 1
        size = chunk if chunk < width else min(prompts.bucket(width), chunk_size or 2**30)
        if parallel.shares(model.mesh) > 1 and model.attention is None and not is_new:
            mode = "decode" if size <= 2 * BLOCK else mode  # It leaves the cache where it is.
        nexts = None if then is None else np.append(ids[0, 1:], np.int32(then))
        chunks = []
        for number in range(pieces):
            low = xp.maximum(number * chunk - behind, 0)
            here = xp.maximum(xp.minimum((number + 1) * chunk - behind, counts) - low, 0)
            at = xp.minimum(low[:, None] + xp.arange(size), width - 1)
            piece, targets = xp.take_along_axis(ids, at, 1), None if nexts is None else nexts[at]
            with uninterrupted():
                result, cache = prefill_step(model, piece, here, cache, mode, ends, totals, targets)
                self.keep(cache)
            chunks.append(Chunk(result, here))
            if self.progress is not None:
                jax.block_until_ready(result)
                self.progress(int(np.minimum(low + here, counts).sum()), int(counts.sum()))
        return chunks, cache


def _with_room(
    model: Decoder,
    cache: KVCache | None,
    counts: Any,
    width: int,
    max_length: int | None,
    spare: int,
) -> tuple[KVCache, Any]:
    """A cache that the new tokens fit, and its sequences' lengths so far."""
    config, batch_size = model.config, len(counts)
    before: Any = np.zeros(batch_size, np.int32)
    if cache is not None:
        check_alive(cache)
        wanted = caches.shape_for(config, batch_size, cache.capacity)
        if cache.keys.shape != wanted or cache.keys.dtype != model.dtype:
            raise ValueError(
                f"cache holds {cache.keys.dtype}{list(cache.keys.shape)}, but this model with "
                f"{batch_size} sequences needs {model.dtype}{list(wanted)}"
            )
        if prompts.is_traced(cache) and max_length is None:
            raise ValueError("under jit a cache cannot grow as needed, so pass max_length")
        before = cache.lengths if prompts.is_traced(cache) else np.asarray(cache.lengths)
    known = (
        0 if prompts.is_traced(before) else before,
        width if prompts.is_traced(counts) else counts,
    )
    needed = int(np.max(known[0] + known[1]))
    prompts.check_fits(config, needed)
    if max_length is not None and needed > max_length:
        raise ValueError(f"{needed:,} tokens are more than max_length={max_length:,}")
    warn_if_longer(model.attention, needed)

    context = config.max_position_embeddings
    capacity = min(max_length or prompts.bucket(needed + spare), context)
    if cache is None:
        cache = caches.empty(config, batch_size, capacity, model.dtype, model.mesh)
    elif cache.capacity < min(max_length or needed + spare, context):
        cache = caches.grown(cache, capacity, model.mesh)
    return cache, before
