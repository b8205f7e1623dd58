"""Checks the arguments of a model's call and of its loss, as far as their values are known."""

import jax.numpy as jnp
import numpy as np

from anchor_jax.core.mask import Integers
from anchor_jax.models import calibration
from anchor_jax.models.decoder.model import Decoder
from anchor_jax.models.decoder.sequences import Sequences
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.prompts import Tokens

_IGNORED_LABEL = -100  # To transformers.


def checked(
    model: Decoder,
    tokens: Tokens,
    mask: Tokens | None,
    segment_ids: Tokens | None,
    weights: Tokens | None = None,
) -> Sequences:
    """What is known is in NumPy."""
    ids = prompts.checked_tokens(tokens)

    def like_tokens(name: str, given: Tokens | None) -> Integers | None:
        return None if given is None else prompts.checked_like(ids, name, given)

    real = like_tokens("mask", mask)
    if real is None:
        real = np.ones(ids.shape, bool)
    elif isinstance(real, np.ndarray):
        prompts.check_mask(real)
        real = real != 0

    segments = like_tokens("segment_ids", segment_ids)
    if segments is not None and not jnp.isdtype(segments.dtype, ("integral", "bool")):
        raise TypeError(f"segment_ids must be integers, got {segments.dtype}")
    if isinstance(segments, np.ndarray):  # Renumbered, since JAX would cut a hash to 32 bits.
        segments = np.unique(segments, return_inverse=True)[1].reshape(ids.shape)
    factors = like_tokens("weights", weights)
    if factors is not None:
        factors = factors.astype(np.float32)

    sequences = Sequences(ids, real, segments, factors)
    if isinstance(real, np.ndarray):
        _check_values(model, sequences, real)
    return sequences._replace(tokens=ids.astype(np.int32))


def check_has_target(sequences: Sequences) -> None:
    """A mean needs one."""
    _, real, segments, weights = sequences
    if not isinstance(real, np.ndarray) or not isinstance(segments, np.ndarray | None):
        return
    is_target = ~_starts_segment(real, segments)
    if not is_target.any():
        raise ValueError("the loss has no target: no sequence or segment has two real tokens")
    if isinstance(weights, np.ndarray) and not weights[real][is_target].any():
        raise ValueError(
            "weights are 0 for every target. weights[b, t] is for the prediction of tokens[b, t], "
            "and nothing predicts the first token of a sequence or segment"
        )


def _check_values(model: Decoder, sequences: Sequences, real: np.ndarray) -> None:
    """Padding may hold anything."""
    ids, _, segments, weights = sequences
    if isinstance(ids, np.ndarray):
        if np.isin(_IGNORED_LABEL, ids[real]):
            raise ValueError(
                f"tokens has {_IGNORED_LABEL}, as transformers' labels do. Pass the real ids, "
                f"and give the loss weights=labels != {_IGNORED_LABEL}"
            )
        prompts.check_vocabulary(model.config, ids[real])

    if isinstance(weights, np.ndarray):
        wrong = weights[real & ~(np.isfinite(weights) & (weights >= 0))]
        if wrong.size:
            raise ValueError(f"weights must be finite and at least 0, got {wrong[0]}")

    if isinstance(segments, np.ndarray | None):
        starts = np.flatnonzero(_starts_segment(real, segments))
        longest = int(np.diff(starts, append=real.sum()).max(initial=0))
        prompts.check_fits(model.config, longest)
        calibration.warn_if_longer(model.attention, longest)


def _starts_segment(real: np.ndarray, segments: np.ndarray | None) -> np.ndarray:
    """bool [real tokens], of all the sequences end to end."""
    starts = np.diff(np.nonzero(real)[0], prepend=-1) != 0
    if segments is not None:
        ids = segments[real]
        starts[1:] |= ids[1:] != ids[:-1]
    return starts
