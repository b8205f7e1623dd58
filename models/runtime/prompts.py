"""Checks token ids and masks, and brings them to the few shapes that get compiled."""

from types import ModuleType
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from anchor_jax.core.mask import Integers
from anchor_jax.models.config import LlamaConfig
from anchor_jax.op.checks import known_value

type Tokens = ArrayLike | list[list[int]]
type Known = np.ndarray | list[list[int]]  # Tokens that are not traced.


def bucket(length: int) -> int:
    """64, 256, 512, 1024; then two sizes for each doubling, and four from 16k on."""
    length = int(length)
    power = 1 << (length - 1).bit_length()
    if power <= 1024:
        return 64 if length <= 64 else max(power, 256)
    grain = power // (4 if power <= 16384 else 8)
    return -(-length // grain) * grain


def is_traced(*trees: object) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))


def numpy_for(*trees: object) -> ModuleType:
    """NumPy for known values, where a new length costs no compile; otherwise `jax.numpy`."""
    return jnp if is_traced(*trees) else np


@overload
def aligned(
    config: LlamaConfig, tokens: Known, mask: Known | None
) -> tuple[np.ndarray, np.ndarray]: ...


@overload
def aligned(
    config: LlamaConfig, tokens: Tokens, mask: Tokens | None
) -> tuple[Integers, Integers]: ...


def aligned(config: LlamaConfig, tokens: Tokens, mask: Tokens | None) -> tuple[Integers, Integers]:
    """Moves each sequence's real tokens to the front. Returns them [B, T] and their counts [B]."""
    xp = numpy_for(tokens, mask)
    ids = xp.asarray(checked_tokens(tokens))
    counts: Integers = np.full(len(ids), ids.shape[1])
    if mask is not None:
        ids, counts = _without_padding(ids, xp.asarray(checked_like(ids, "mask", mask)), xp)
    if xp is np:
        if not counts.all():
            raise ValueError(f"mask leaves sequence {counts.argmin()} with no token")
        check_vocabulary(config, ids)
        ids = ids[:, : counts.max()]
    return ids.astype(np.int32), counts.astype(np.int32)


def _without_padding(ids: Integers, mask: Integers, xp: ModuleType) -> tuple[Integers, Integers]:
    if xp is np:
        check_mask(mask)
    is_valid = ((mask == 0) | (mask == 1)).all(1)  # [B]
    is_real = mask != 0
    # A traced mask cannot be refused. A sequence with no tokens gets NaN for its logits.
    counts = xp.where(is_valid, is_real.sum(1), 0)
    real_first = xp.argsort(~is_real, axis=1, stable=True)
    return xp.take_along_axis(xp.where(is_real, ids, 0), real_first, axis=1), counts


def checked_tokens(tokens: Tokens) -> Integers:
    """Integers [B, T], in NumPy if they are known."""
    ids = _as_array(tokens, "tokens must have rows of one length: pad them, and pass mask")
    if ids.ndim != 2 or 0 in ids.shape:
        raise ValueError(f"tokens must be [batch, length], neither 0, got shape {ids.shape}")
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"tokens must be integers, got {ids.dtype}")
    return ids


def checked_like(ids: Integers, name: str, given: Tokens) -> Integers:
    """An argument that has a number for each token."""
    wanted = f"{name} must have the shape of tokens, {ids.shape}"
    array = _as_array(given, f"{wanted}, got rows of several lengths")
    if array.shape != ids.shape:
        raise ValueError(f"{wanted}, got {array.shape}")
    return array


def _as_array(given: Tokens, if_ragged: str) -> Integers:
    try:
        known = known_value(given)  # type: ignore[arg-type]
        return jnp.asarray(given) if known is None and given is not None else np.asarray(known)
    except ValueError as error:
        raise ValueError(if_ragged) from error


def check_mask(mask: Integers) -> None:
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError("mask must be 1 or True for a real token, and 0 or False for padding")


def check_vocabulary(config: LlamaConfig, ids: Integers) -> None:
    if (outside := ids[(ids < 0) | (ids >= config.vocab_size)]).size:
        raise ValueError(f"tokens must be from 0 to {config.vocab_size - 1}, got {outside[0]}")


def check_fits(config: LlamaConfig, length: int) -> None:
    if length > config.max_position_embeddings:
        raise ValueError(
            f"{length:,} tokens are more than the model's context of "
            f"{config.max_position_embeddings:,}; use fewer, or override max_position_embeddings"
        )


def check_count(name: str, value: object, most: int | None = None) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value}")
