"""Runs prompts into a cache, whole or in chunks."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.core.cache import KVCache, check_alive
from anchor_jax.core.geometry import ceil_div
from anchor_jax.models.calibration import warn_if_longer
from anchor_jax.models.decoder.forward import Mode, forward, logits_of
from anchor_jax.models.decoder.strategy import has_dense_end, sparse
from anchor_jax.models.runtime import cache as caches
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.compiling import ModelJit
from anchor_jax.models.runtime.prompts import Tokens
from anchor_jax.pallas_kernels.blocks import BLOCK

if TYPE_CHECKING:
    from anchor_jax.models.decoder.llama import Llama


@functools.partial(ModelJit, static_argnames="mode", donate_argnames="cache")
def prefill_step(
    model: "Llama",
    tokens: jax.Array,
    counts: jax.Array,
    cache: KVCache,
    mode: Mode,
    ends: jax.Array | None = None,
) -> tuple[jax.Array, KVCache]:
    """The logits [B, vocab] after each sequence's last token here, and the longer cache.

    `ends` [B] is where the prompts end, in this step or a later one.
    """
    strategy = None if ends is None else sparse(model, ends)
    hidden, longer, _ = forward(model, tokens, counts, cache, mode=mode, strategy=strategy)
    assert longer is not None
    logits = logits_of(model, hidden[jnp.arange(len(counts)), counts - 1])
    # A traced call cannot refuse an overflow, but must not look right.
    room = min(longer.capacity, model.config.max_position_embeddings)
    return jnp.where(((longer.lengths > room) | (counts == 0))[:, None], jnp.nan, logits), longer


def prefill(
    model: "Llama",
    tokens: Tokens,
    mask: Tokens | None,
    cache: KVCache | None,
    max_length: int | None,
    chunk_size: int | None,
    spare: int = 0,
    is_whole: bool = True,
) -> tuple[jax.Array, KVCache]:
    """`Llama.prefill`, with room for `spare` more tokens. A refused call keeps its cache.

    Unless it `is_whole`, the prompt goes on in another call, so its end is not here.
    """
    ids, counts = prompts.aligned(model.config, tokens, mask)
    for name, value in (("max_length", max_length), ("chunk_size", chunk_size)):
        if value is not None:
            prompts.check_count(name, value)
    width, chunk = ids.shape[1], chunk_size or ids.shape[1]
    mode: Mode = "continue" if cache is not None or chunk < width else "start"
    cache, before = _with_room(model, cache, counts, width, max_length, spare)
    ends = before + counts if is_whole and has_dense_end(model.attention) else None
    if ends is not None and width <= BLOCK:
        model, ends = model.with_attention(None), None

    xp: Any = jnp if prompts.is_traced(ids, counts, before) else np
    # Each sequence is cut at multiples of the chunk size, counting its prefix.
    behind = before % chunk if chunk < width else 0 * before
    most_behind = chunk - 1 if prompts.is_traced(behind) else int(behind.max())
    pieces = ceil_div(width + most_behind, chunk) if chunk < width else 1
    size = (
        chunk if chunk < width else min(prompts.bucket(width), chunk_size or prompts.bucket(width))
    )
    logits = None
    for number in range(pieces):
        low = xp.maximum(number * chunk - behind, 0)
        here = xp.maximum(xp.minimum((number + 1) * chunk - behind, counts) - low, 0)
        piece = xp.take_along_axis(ids, xp.minimum(low[:, None] + xp.arange(size), width - 1), 1)
        latest, cache = prefill_step(model, piece, here, cache, mode, ends)
        logits = latest if logits is None else jnp.where(here[:, None] > 0, latest, logits)
    assert logits is not None
    return logits, cache


def _with_room(
    model: "Llama",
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
        shape = caches.shape_for(config, batch_size, capacity)
        cache = caches.empty(shape, model.dtype, model.mesh)
    elif cache.capacity < min(max_length or needed + spare, context):
        cache = caches.grown(cache, capacity)
    return cache, before
