"""How far sparse prefill moves a model's predictions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.core import bits
from anchor_jax.core.mask import Mask
from anchor_jax.evaluation.store import Store
from anchor_jax.models import Llama
from anchor_jax.models.calibration import config_of, warn_if_longer
from anchor_jax.models.decoder.forward import forward, logits_of
from anchor_jax.models.decoder.strategy import Strategy, has_dense_end, sparse
from anchor_jax.models.runtime import cache as caches
from anchor_jax.models.runtime.compiling import PrefillJit
from anchor_jax.op.attention import attend, attend_on, select
from anchor_jax.op.dense import EVERYTHING
from anchor_jax.pallas_kernels.blocks import BLOCK, pad_to
from anchor_jax.selection.config import AnchorConfig, at_nats, limit_of, with_defaults
from anchor_jax.system import progress

_ROWS = 256  # Of logits at a time.


@dataclasses.dataclass(frozen=True)
class Prefill:
    hidden: jax.Array  # [T, hidden]
    density: np.ndarray  # [global layers, N]
    next_token: int
    seconds: float
    compile_seconds: float


@PrefillJit
def whole_prefill(model: Llama, tokens: jax.Array, limit: jax.Array | None = None) -> Any:
    """All the work of `model.prefill` on [T], keeping the hidden states and the densities too.

    A `limit`, a scalar or [layers, N], stands in for the model's theta or budgets.
    """
    config, counts = model.config, jnp.array([len(tokens)])
    cache = caches.empty(config, 1, len(tokens), model.dtype, model.mesh)
    strategy = None if model.attention is None else sparse(model, counts, limit)
    hidden, cache, density = forward(model, tokens[None], counts, cache, strategy=strategy)
    if density is None:
        density = jnp.ones((config.num_hidden_layers, 1, config.num_attention_heads), jnp.float32)
    return hidden[0], of_global_layers(model, density[:, 0]), logits_of(model, hidden[0, -1]), cache


def of_global_layers(model: Llama, density: Any) -> Any:
    """Sliding layers drop nothing, so they only count in a model that has no others."""
    layers = model.config.global_layers
    return density[np.array(layers)] if 0 < len(layers) < len(density) else density


def timed_prefill(model: Llama, tokens: np.ndarray, name: str) -> Prefill:
    warn_if_longer(model.attention, len(tokens))
    with progress.stage(f"Compiling the {name} prefill"):
        clock = progress.Stopwatch()
        compiled = whole_prefill.lower(model, tokens).compile()
        compile_seconds = clock.seconds
    with progress.stage(f"Prefilling {len(tokens):,} tokens, {name}"):
        for _ in range(2):  # A first run also loads the kernels, which matters if it is short.
            clock = progress.Stopwatch()
            hidden, density, logits = jax.block_until_ready(compiled(model, tokens))[:3]
            if (seconds := clock.seconds) > 5 and jax.process_count() == 1:
                break
    if not np.isfinite(logits).all():
        raise FloatingPointError(f"the {name} prefill's logits are not finite in {model.dtype}")
    return Prefill(hidden, np.asarray(density), int(logits.argmax()), seconds, compile_seconds)


class Judge:
    """Compares settings with dense attention on one text. The dense pass is run once, and kept."""

    def __init__(self, model: Llama, tokens: np.ndarray, store: Store) -> None:
        def dense_pass() -> np.ndarray:
            with progress.stage(f"Prefilling {len(tokens):,} tokens, dense"):
                hidden = whole_prefill(model.with_attention(None), tokens)[0]
                return np.asarray(hidden, np.float32)

        warn_if_longer(model.attention, len(tokens))
        self.model, self.tokens = model, tokens
        self._dense = store.array(("hidden", tokens.tolist()), dense_pass).astype(model.dtype)

    def compare(self, hidden: jax.Array) -> dict[str, Any]:
        return compare(self.model, self.tokens, hidden, self._dense)

    def quickly(self, config: AnchorConfig | None = None) -> dict[str, Any]:
        """Without the recall. Settings of the model's own kind share one compile."""
        limit = config and np.float32(limit_of(config))
        hidden, density = whole_prefill(self.model, self.tokens, limit)[:2]
        return {"density": float(density.mean()), **self.compare(hidden)}

    def fully(self) -> dict[str, Any]:
        """The model's own setting."""
        with progress.stage(f"Prefilling {len(self.tokens):,} tokens, sparse, with the recall"):
            hidden, density, recall, error = jax.device_get(_with_recall(self.model, self.tokens))
        first = first_position(len(self.tokens))
        recall = recall[:, :, first:]
        rows = _rows(self.model, self.tokens, hidden, self._dense, 0)
        blocks = np.split(rows[0], range(BLOCK, len(self.tokens), BLOCK))
        by_head, faintest = recall.mean(-1, np.float64), max(1, recall.size // 100)
        layer, head = np.unravel_index(by_head.argmin(), by_head.shape)
        return {
            "density": float(of_global_layers(self.model, density).mean()),
            **_averages(rows[:, first:], first),
            "recall": {
                "mean": float(by_head.mean()),
                "worst_head": float(by_head.min()),
                "worst_head_at": {"layer": int(layer), "head": int(head)},
                "worst_1_percent": float(
                    np.partition(recall, faintest - 1, None)[:faintest].mean()
                ),
            },
            "density_by_head": density.astype(float).round(4).tolist(),
            "error_by_head": error.astype(float).round(5).tolist(),
            "kl_by_block": [max(float(x.mean()), 0.0) for x in blocks],
        }

    def sparsest(self, max_kl: float) -> tuple[AnchorConfig, dict[str, Any]]:
        """Bisects in steps of 1/4 nat. What it returns was measured, and met `max_kl`."""
        assert isinstance(self.model.attention, AnchorConfig)
        config = with_defaults(self.model.attention)
        best = None
        low, high = (0, 128) if config.budget is None else (0, 64)
        while high - low > 1:
            middle = (low + high) // 2
            tried = at_nats(config, middle / 4)
            if tried.budget is not None:  # As it will be printed.
                tried = dataclasses.replace(tried, budget=float(f"{tried.budget:.2g}"))
            scores = self.quickly(tried)
            progress.note(
                f"{limit_of(tried):g}: density {scores['density']:.3f}, KL {scores['kl']:.2g}"
            )
            if scores["kl"] <= max_kl:
                best, high = (tried, scores), middle
            else:
                low = middle
        if best is None:
            raise ValueError(
                f"no setting reached KL {max_kl:g} in {self.model.dtype}; ask for more"
            )
        return best


@PrefillJit
def _with_recall(model: Llama, tokens: jax.Array) -> tuple[jax.Array, ...]:
    """The hidden states; and for each head its density, its rows' recall and its relative error.

    A row's recall is the share of its dense attention that it kept, before any weighting.
    """
    assert model.attention is not None
    config, counts = config_of(model.attention), jnp.array([len(tokens)])
    own, first = sparse(model, counts), first_position(len(tokens))
    is_dense = has_dense_end(model.attention) & (np.arange(len(tokens)) >= len(tokens) - BLOCK)

    def both(query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, limit: Any) -> Any:
        out, density = own.attend(query, key, value, mask, limit)
        stripes = select(
            query, key, mask, config, limit, None, model.implementation, lookahead=True
        )
        unweighted = dataclasses.replace(stripes, _planes=bits.union(stripes._planes)[..., None, :])
        kept = attend_on(unweighted, query, key, value, mask, None, model.implementation)
        dense = attend(query, key, value, mask, EVERYTHING, implementation=model.implementation)
        recall = jnp.where(
            is_dense, 1, jnp.exp(jnp.minimum(kept.lse - dense.lse, 0)).swapaxes(1, 2)
        )
        want = dense.out.astype(jnp.float32)
        error, size = (
            jnp.square(x[:, first:]).sum((1, 3)) for x in (out.astype(jnp.float32) - want, want)
        )
        return out, (density, recall, jnp.sqrt(error / jnp.maximum(size, 1e-30)))

    hidden, _, records = forward(
        model, tokens[None], counts, strategy=Strategy(both, own.per_layer)
    )
    return hidden[0], *(x[:, 0] for x in records)


def first_position(length: int) -> int:
    """Early rows have few candidates or none, and would flatter any setting."""
    return min(2048, length // 4)


def compare(
    model: Llama, tokens: np.ndarray, sparse: jax.Array, dense: jax.Array | np.ndarray
) -> dict[str, Any]:
    """KL(dense || sparse), top-1 agreement and perplexities, from final hidden states."""
    first = first_position(len(tokens))
    return _averages(_rows(model, tokens, sparse, dense, first), first)


def _rows(model: Llama, tokens: np.ndarray, sparse: Any, dense: Any, first: int) -> np.ndarray:
    """From row `first` on: the KL, whether the likeliest tokens agree, and the two surprises."""
    rows = _by_row(model, sparse[first:], dense[first:], np.roll(tokens, -1)[first:])
    if not np.isfinite(rows[0]).all():
        raise FloatingPointError(f"the model's logits are not finite in {model.dtype}")
    return np.array(rows, np.float64)


def _averages(rows: np.ndarray, first: int) -> dict[str, Any]:
    """Of `_rows` that start at `first`."""
    kl, agrees, *surprises = rows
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
        ours, theirs = (jax.nn.log_softmax(logits_of(model, x)) for x in rows[:2])
        kl = (jnp.exp(theirs) * (theirs - ours)).sum(-1)
        surprises = (-x[jnp.arange(_ROWS), rows[2]] for x in (ours, theirs))
        return [kl, ours.argmax(-1) == theirs.argmax(-1), *surprises]

    count = len(targets)
    padded = (pad_to(x, 0, count + -count % _ROWS) for x in (sparse, dense, targets))
    results = jax.lax.map(some_rows, [x.reshape(-1, _ROWS, *x.shape[1:]) for x in padded])
    return [x.ravel()[:count] for x in results]
