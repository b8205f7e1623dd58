"""How far one pass's predictions are from a dense pass's."""

from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

_TILE = 256  # Rows of logits at a time.


class Divergence(TypedDict):
    """Means over the real rows from `from_position` on."""

    from_position: int
    kl: float  # KL(dense || sparse), in nats.
    top1_agreement: float
    perplexity: float | None  # None if no row has a next token.
    dense_perplexity: float | None


class ByRow(NamedTuple):
    """Each is [B, T]."""

    kl: np.ndarray
    agrees: np.ndarray  # Whether the likeliest tokens are the same.
    surprise: np.ndarray  # Minus the log-probability of the next token.
    dense_surprise: np.ndarray


def first_position(length: int) -> int:
    """Early rows have few candidates or none, and would flatter any setting."""
    return min(2048, length // 4)


def rows_between(first: int, stops: np.ndarray, length: int) -> np.ndarray:
    """bool [B, length]: those from `first` to each sequence's stop."""
    rows = np.arange(length)
    return (rows >= first) & (rows < stops[:, None])


def between(
    head: jax.tree_util.Partial,
    tokens: np.ndarray,
    lengths: np.ndarray,
    sparse: np.ndarray,
    dense: np.ndarray,
) -> Divergence:
    """Of two passes' outputs [B, T, ...], on tokens [B, T] of which `lengths` [B] are real."""
    first = first_position(int(lengths.max()))
    return averaged(by_row(head, tokens, lengths, sparse, dense, first), lengths)


def by_row(
    head: jax.tree_util.Partial,
    tokens: np.ndarray,
    lengths: np.ndarray,
    sparse: np.ndarray,
    dense: np.ndarray,
    first: int = 0,
) -> ByRow:
    """As in `between`. It holds zeros for padding, and for the rows before `first`."""
    next_tokens = np.roll(tokens, -1, axis=1)
    found = np.zeros((len(ByRow._fields), *tokens.shape))
    for sequence, length in enumerate(lengths):
        for start in range(first, length, _TILE):
            stop = min(start + _TILE, length)
            tiles = (_padded(x[sequence, start:stop]) for x in (sparse, dense, next_tokens))
            compared = np.array(jax.device_get(_compare_tile(head, *tiles)))  # [fields, _TILE]
            found[:, sequence, start:stop] = compared[:, : stop - start]
    rows = ByRow(*found)
    if not np.isfinite(rows.kl).all():
        raise FloatingPointError(f"the model's logits are not finite in {sparse.dtype}")
    return rows


def averaged(rows: ByRow, lengths: np.ndarray) -> Divergence:
    first = first_position(int(lengths.max()))
    is_counted = rows_between(first, lengths, rows.kl.shape[1])
    has_next_token = rows_between(first, lengths - 1, rows.kl.shape[1])

    def perplexity(surprise: np.ndarray) -> float | None:
        if not has_next_token.any():
            return None
        with np.errstate(over="ignore"):  # That of random weights may be infinite.
            return float(np.exp(surprise[has_next_token].mean()))

    return {
        "from_position": first,
        "kl": max(float(rows.kl[is_counted].mean()), 0.0),
        "top1_agreement": float(rows.agrees[is_counted].mean()),
        "perplexity": perplexity(rows.surprise),
        "dense_perplexity": perplexity(rows.dense_surprise),
    }


def _padded(rows: np.ndarray) -> np.ndarray:
    """Every length shares one compile."""
    return np.pad(rows, [(0, _TILE - len(rows))] + [(0, 0)] * (rows.ndim - 1))


@jax.jit
def _compare_tile(
    head: jax.tree_util.Partial, sparse: jax.Array, dense: jax.Array, next_tokens: jax.Array
) -> tuple[jax.Array, ...]:
    """The fields of `ByRow`, each [_TILE]."""
    log_sparse = jax.nn.log_softmax(head(sparse).astype(jnp.float32))  # [_TILE, V]
    log_dense = jax.nn.log_softmax(head(dense).astype(jnp.float32))
    terms = jnp.exp(log_dense) * (log_dense - log_sparse)
    kl = jnp.where(log_dense == -jnp.inf, 0, terms).sum(-1)  # A model may rule tokens out.
    agrees = log_sparse.argmax(-1) == log_dense.argmax(-1)
    rows = jnp.arange(_TILE)
    return kl, agrees, -log_sparse[rows, next_tokens], -log_dense[rows, next_tokens]
