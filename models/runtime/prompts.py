"""Checks token ids and masks, and brings them to the few shapes that get compiled."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from anchor_jax.models.config import LlamaConfig

type Tokens = ArrayLike | list[list[int]]


def bucket(length: int) -> int:
    """64, 256, 512, 1024; then two sizes for each doubling, and four from 16k on."""
    length = int(length)
    power = 1 << (length - 1).bit_length()
    if power <= 1024:
        return 64 if length <= 64 else max(power, 256)
    grain = power // (4 if power <= 16384 else 8)
    return -(-length // grain) * grain


def is_traced(*trees: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))


def aligned(config: LlamaConfig, tokens: Tokens, mask: Tokens | None) -> tuple[Any, Any]:
    """Moves each sequence's real tokens to the front. Returns them [B, T] and their counts [B].

    Known values stay in NumPy, where a new length costs no compile.
    """
    traced = is_traced(tokens, mask)
    xp: Any = jnp if traced else np
    try:
        ids = xp.asarray(tokens)
    except ValueError as error:
        raise ValueError("tokens must have rows of one length: pad them, and pass mask") from error
    if ids.ndim != 2 or 0 in ids.shape:
        raise ValueError(f"tokens must be [batch, length], neither 0, got shape {ids.shape}")
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"tokens must be integers, got {ids.dtype}")
    counts = np.full(len(ids), ids.shape[1])
    if mask is not None:
        flags = xp.asarray(mask)
        if flags.shape != ids.shape:
            raise ValueError(f"mask must have the shape of tokens, {ids.shape}, got {flags.shape}")
        if not traced and not np.isin(flags, (0, 1)).all():
            raise ValueError("mask must be 1 or True for a real token, and 0 or False for padding")
        counts, order = (flags != 0).sum(1), xp.argsort(flags == 0, axis=1, stable=True)
        # A traced mask cannot be refused. A sequence with no tokens gets NaN for its logits.
        counts = xp.where(((flags == 0) | (flags == 1)).all(1), counts, 0)
        ids = xp.take_along_axis(xp.where(flags != 0, ids, 0), order, axis=1)
    if not traced:
        if not counts.all():
            raise ValueError(f"mask leaves sequence {counts.argmin()} with no token")
        if (outside := ids[(ids < 0) | (ids >= config.vocab_size)]).size:
            raise ValueError(f"tokens must be from 0 to {config.vocab_size - 1}, got {outside[0]}")
        ids = ids[:, : counts.max()]
    return ids.astype(np.int32), counts.astype(np.int32)


def check_fits(config: LlamaConfig, length: int) -> None:
    if length > config.max_position_embeddings:
        raise ValueError(
            f"{length:,} tokens are more than the model's context of "
            f"{config.max_position_embeddings:,}; use fewer, or override max_position_embeddings"
        )


def check_count(name: str, value: Any, most: int | None = None) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value}")
