"""What `measure` and `calibrate` need of a model: a pass with an instrument in every layer.

A *subject* is the model under study: a `Llama`, or a user's `logits(tokens, attend)`. An
*instrument* takes the place of each layer's attention, and records what it finds there.
"""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from anchor_jax.backends import Implementation
from anchor_jax.backends.tasks import Attended
from anchor_jax.core.mask import Mask
from anchor_jax.core.scoring import Scoring
from anchor_jax.models.calibration import Shape
from anchor_jax.op.dense import dense_attention
from anchor_jax.op.sparse import attend
from anchor_jax.selection.config import AnchorConfig


@dataclasses.dataclass(frozen=True)
class Call:
    """One layer's checked arguments. On a mesh, a `Llama` gives each device its own heads."""

    query: jax.Array  # [B, T, N, D]
    key: jax.Array  # [B, S, K, D]
    value: jax.Array  # [B, S, K, value size]
    mask: Mask
    scoring: Scoring
    implementation: Implementation
    lookahead: bool = True  # As in a prefill.

    @property
    def is_real(self) -> jax.Array:
        """bool [B, T]: the rows that are not padding."""
        return self.mask.is_real(self.mask.positions(self.query.shape[1]))

    def dense(self) -> jax.Array:
        """[B, T, N, value size], with zeros for padding, as from the op."""
        out = dense_attention(
            self.query, self.key, self.value, self.mask, self.implementation, self.scoring
        )
        return jnp.where(self.is_real[:, :, None, None], out, 0)

    def sparse(self, config: AnchorConfig, limit: ArrayLike | None = None) -> Attended:
        """The op, with `limit` in place of the config's theta or budget."""
        return attend(
            self.query,
            self.key,
            self.value,
            self.mask,
            config,
            scoring=self.scoring,
            implementation=self.implementation,
            limit=limit,
            lookahead=self.lookahead,
        )


# `instrument(call, given)` returns the layer's output, and a record: a pytree of [B, N, ...].
# `given` is the layer's slice of the pass's `per_layer`, a pytree of [L, 1 or B, N, ...]. An
# instrument is a static pytree, so that passes with equal ones share a compile.
type Instrument[Given, Record] = Callable[[Call, Given], tuple[jax.Array, Record]]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a subject attends over one batch of tokens."""

    shape: Shape
    value_size: int  # The largest of any layer.
    global_layers: list[int]  # Those that can drop keys: the ones with no sliding window.
    mask: Mask  # That of a global layer, in NumPy.
    dense_rows: int  # How many of a prompt's last rows keep every key under a budget.

    @property
    def layers_and_heads(self) -> tuple[int, int]:
        return self.shape.num_hidden_layers, self.shape.num_attention_heads

    @property
    def lengths(self) -> np.ndarray:
        """[B]: each sequence's real rows, which come first."""
        return np.asarray(self.mask.stop - self.mask.start)

    @property
    def longest(self) -> int:
        return int(self.lengths.max())

    def mean_density(self, densities: np.ndarray) -> float:
        """Of [L, N]. Sliding layers drop nothing, so they only count if there are no others."""
        return float(densities[self.global_layers or slice(None)].mean())


class Subject(Protocol):
    """Tokens are int32 [B, T]. A pass's *outputs* are [B, T, ...], and `head` makes them logits."""

    @property
    def head(self) -> jax.tree_util.Partial:
        """From some rows of outputs to their logits. Its leaves are the weights that it needs."""

    def layout(self, tokens: np.ndarray) -> Layout:
        """Raises if the subject cannot be measured on `tokens`. It runs no attention."""

    def dense(self, tokens: np.ndarray) -> np.ndarray:
        """The outputs under dense attention."""

    def sparse(
        self, tokens: np.ndarray, layout: Layout, config: AnchorConfig, limits: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """The outputs and the density, as the subject runs with the thetas or budgets [L, N]."""

    def run[Given, Record](
        self, tokens: np.ndarray, instrument: Instrument[Given, Record], per_layer: Given
    ) -> tuple[np.ndarray, Record]:
        """The outputs, and the instrument's records, stacked in NumPy: [L, B, N, ...]."""

    def differentiable(
        self,
        tokens: np.ndarray,
        instrument: Instrument[jax.Array, None],
        per_layer: jax.ShapeDtypeStruct,
    ) -> jax.tree_util.Partial:
        """A pure function from tokens and a `per_layer` of these shapes to logits [B, T, V]."""
