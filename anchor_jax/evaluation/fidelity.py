"""A `Llama`'s whole prefill of one text: to time it, and to compare it with another."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.evaluation import divergence
from anchor_jax.evaluation.divergence import Divergence
from anchor_jax.models import Llama
from anchor_jax.models.calibration import warn_if_longer
from anchor_jax.models.decoder.forward import forward, logits_of
from anchor_jax.models.decoder.model import has_dense_end
from anchor_jax.models.runtime import cache as caches
from anchor_jax.models.runtime.compiling import PrefillJit
from anchor_jax.system import progress

_LONG_ENOUGH = 5  # Seconds of a run, beside which loading its kernels does not show.


class WholePrefill(NamedTuple):
    hidden: jax.Array  # [T, hidden], before the final norm.
    density: jax.Array  # [global layers, N]
    logits: jax.Array  # [V], after the last token.
    cache: KVCache | None


@dataclasses.dataclass(frozen=True)
class TimedPrefill:
    hidden: jax.Array  # [T, hidden]
    density: np.ndarray  # [global layers, N]
    next_token: int
    seconds: float
    compile_seconds: float


@PrefillJit
def whole_prefill(model: Llama, tokens: jax.Array, limit: jax.Array | None = None) -> WholePrefill:
    """All the work of `model.prefill` on [T], keeping the hidden states and the densities too.

    A `limit`, a scalar or [L, N], stands in for the model's theta or budgets.
    """
    config, counts = model.config, jnp.array([len(tokens)])
    cache = caches.empty(config, 1, len(tokens), model.dtype, model.mesh)
    ends = counts if has_dense_end(model.attention) else None
    hidden, cache, density = forward(
        model, tokens[None], counts, cache, ends=ends, limit=limit, lookahead=True, densities=True
    )
    density = of_global_layers(model, density[:, 0])
    return WholePrefill(hidden[0], density, logits_of(model, hidden[0, -1]), cache)


def of_global_layers(model: Llama, density: jax.Array) -> jax.Array:
    """Sliding layers drop nothing, so they only count in a model that has no others."""
    layers = model.config.global_layers
    return density[np.array(layers)] if 0 < len(layers) < len(density) else density


def timed_prefill(model: Llama, tokens: np.ndarray, name: str) -> TimedPrefill:
    warn_if_longer(model.attention, len(tokens))
    with progress.stage(f"Compiling the {name} prefill"):
        clock = progress.Stopwatch()
        compiled = whole_prefill.lower(model, tokens).compile()
        compile_seconds = clock.seconds
    with progress.stage(f"Prefilling {len(tokens):,} tokens, {name}"):
        for _ in range(2):  # A first run also loads the kernels.
            clock = progress.Stopwatch()
            hidden, density, logits = jax.block_until_ready(compiled(model, tokens))[:3]
            seconds = clock.seconds
            # Several processes must all take the same steps, whatever their clocks say.
            if seconds > _LONG_ENOUGH and jax.process_count() == 1:
                break
    if not np.isfinite(logits).all():
        raise FloatingPointError(f"the {name} prefill's logits are not finite in {model.dtype}")
    return TimedPrefill(hidden, np.asarray(density), int(logits.argmax()), seconds, compile_seconds)


def head_of(model: Llama) -> jax.tree_util.Partial:
    """From hidden states to logits. Every setting of the model shares its compiles."""
    return jax.tree_util.Partial(logits_of, model.with_attention(None))


def compare(model: Llama, tokens: np.ndarray, sparse: ArrayLike, dense: ArrayLike) -> Divergence:
    """Of two prefills of `tokens` [T], from their hidden states."""
    batch = (np.asarray(x)[None] for x in (tokens, len(tokens), sparse, dense))
    return divergence.between(head_of(model), *batch)
