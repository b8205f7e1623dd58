"""AnchorAttention for JAX: sparse causal attention for prefilling long prompts."""

import importlib
from typing import TYPE_CHECKING, Any

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.core.stripes import Stripes
from anchor_jax.op.attention import anchor_attention, select_stripes
from anchor_jax.selection.config import AnchorConfig

if TYPE_CHECKING:
    from anchor_jax.nn import AnchorAttention, make_attention_fn

__version__ = "0.4.0"
__all__ = [
    "AnchorAttention",
    "AnchorConfig",
    "KVCache",
    "Stripes",
    "anchor_attention",
    "make_attention_fn",
    "select_stripes",
]


def __getattr__(name: str) -> Any:
    """The Flax names are imported on first use, so that the op alone does not need Flax."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("anchor_jax.nn"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
