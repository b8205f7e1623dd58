"""The arguments that `measure` and `calibrate` share."""

import jax
import numpy as np
from jax.typing import ArrayLike

from anchor_jax.evaluation.function_subject import FunctionSubject, Logits
from anchor_jax.evaluation.llama_subject import LlamaSubject
from anchor_jax.evaluation.subject import Subject
from anchor_jax.models import Calibration, Llama
from anchor_jax.models.calibration import Setting
from anchor_jax.selection.config import AnchorConfig

type Tokens = ArrayLike | list[int] | list[list[int]]

# The default of `attention`. It is told from a caller's `AnchorConfig()` by its identity.
UNLESS_ITS_OWN = AnchorConfig()


def subject_of(model: Logits | Llama, tokens: Tokens) -> Subject:
    if isinstance(model, Llama):
        return LlamaSubject(model)
    if not callable(model):
        raise TypeError(
            f"model must be a function logits(tokens, attend), or a Llama, got {model!r:.80}"
        )
    sharding = getattr(tokens, "sharding", None)
    is_on_a_mesh = isinstance(sharding, jax.NamedSharding) and np.ndim(tokens) == 2
    return FunctionSubject(model, sharding if is_on_a_mesh else None)


def setting_of(model: Logits | Llama, attention: Setting) -> Setting:
    if not isinstance(attention, AnchorConfig | Calibration):
        raise TypeError(
            f"attention must be an AnchorConfig or a Calibration, got {attention!r:.80}"
        )
    if attention is UNLESS_ITS_OWN and isinstance(model, Llama):
        return model.attention or attention
    return attention


def checked_tokens(name: str, tokens: Tokens) -> np.ndarray:
    """int32 [B, T], from that or [T]."""
    wanted = f"{name} must be ids of shape [T] or [B, T]"
    try:
        ids = np.asarray(tokens)
    except ValueError as error:
        raise ValueError(f"{wanted}, got rows of several lengths") from error
    if ids.ndim not in (1, 2) or not ids.size:
        got = f"shape {ids.shape}" if ids.ndim else f"{tokens!r:.40}"
        raise ValueError(f"{wanted}, and not empty, got {got}")
    if not np.issubdtype(ids.dtype, np.integer):
        raise TypeError(f"{name} must be integers, got {ids.dtype}")
    if (outside := ids[ids != ids.astype(np.int32)]).size:
        raise ValueError(f"{name} must fit in 32 bits, got {outside[0]}")
    return np.atleast_2d(ids).astype(np.int32)
