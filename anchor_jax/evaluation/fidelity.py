"""How far sparse prefill moves a model's predictions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax import progress
from anchor_jax.models import Llama
from anchor_jax.models import cache as caches
from anchor_jax.models.forward import forward
from anchor_jax.pallas_kernels.blocks import pad_to

_ROWS = 256  # Of logits at a time.


@dataclasses.dataclass(frozen=True)
class Prefill:
    hidden: jax.Array  # [T, hidden]
    density: np.ndarray  # [layers, N]
    next_token: int
    seconds: float
    compile_seconds: float


@jax.jit
def whole_prefill(model: Llama, tokens: jax.Array, limit: jax.Array | None = None) -> Any:
    """All the work of `model.prefill` on [T], keeping the hidden states and the densities too."""
    cache = caches.empty(caches.shape_for(model.config, 1, len(tokens)), model.dtype, model.mesh)
    done = forward(model, tokens[None], jnp.array([len(tokens)]), cache, limit=limit)
    return done.hidden[0], done.density[:, 0], model._logits(done.hidden[0, -1]), done.cache


def timed_prefill(model: Llama, tokens: np.ndarray, name: str) -> Prefill:
    with progress.stage(f"Compiling the {name} prefill"):
        clock = progress.Stopwatch()
        compiled = whole_prefill.lower(model, tokens).compile()
        compile_seconds = clock.seconds
    with progress.stage(f"Prefilling {len(tokens):,} tokens, {name}"):
        for _ in range(2):  # A first run also loads the kernels, which matters if it is short.
            clock = progress.Stopwatch()
            hidden, density, logits = jax.block_until_ready(compiled(model, tokens))[:3]
            if (seconds := clock.seconds) > 5:
                break
    if not np.isfinite(logits).all():
        raise FloatingPointError(f"the {name} prefill's logits are not finite in {model.dtype}")
    return Prefill(hidden, np.asarray(density), int(logits.argmax()), seconds, compile_seconds)


def first_position(length: int) -> int:
    """Early rows have few candidates or none, and would flatter any setting."""
    return min(2048, length // 4)


def compare(
    model: Llama, tokens: np.ndarray, sparse: jax.Array, dense: jax.Array
) -> dict[str, Any]:
    """KL(dense || sparse), top-1 agreement and perplexities, from final hidden states."""
    first = first_position(len(tokens))
    rows = _by_row(model, sparse[first:], dense[first:], np.roll(tokens, -1)[first:])
    kl, agrees, *surprises = (np.asarray(x, np.float64) for x in rows)
    # The last position has no next token.
    perplexities = [float(np.exp(x[:-1].mean())) if len(x) > 1 else None for x in surprises]
    return {
        "from_position": first,
        "kl": max(float(kl.mean()), 0.0),
        "top1_agreement": float(agrees.mean()),
        "perplexity": perplexities[0],
        "dense_perplexity": perplexities[1],
    }


@jax.jit
def _by_row(model: Llama, sparse: jax.Array, dense: jax.Array, targets: jax.Array) -> list[Any]:
    def some_rows(rows: list[jax.Array]) -> list[jax.Array]:
        ours, theirs = (jax.nn.log_softmax(model._logits(x)) for x in rows[:2])
        kl = (jnp.exp(theirs) * (theirs - ours)).sum(-1)
        surprises = (-x[jnp.arange(_ROWS), rows[2]] for x in (ours, theirs))
        return [kl, ours.argmax(-1) == theirs.argmax(-1), *surprises]

    count = len(targets)
    padded = (pad_to(x, 0, count + -count % _ROWS) for x in (sparse, dense, targets))
    results = jax.lax.map(some_rows, [x.reshape(-1, _ROWS, *x.shape[1:]) for x in padded])
    return [x.ravel()[:count] for x in results]
