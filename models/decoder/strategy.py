"""What a pass does in place of each layer's own attention."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.backends import Implementation
from anchor_jax.core.mask import Mask
from anchor_jax.models import parallel
from anchor_jax.models.calibration import Calibration, Setting, config_of
from anchor_jax.models.decoder.model import Decoder
from anchor_jax.op.attention import attend
from anchor_jax.op.dense import dense_attention
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import AnchorConfig, limit_of, with_defaults


class Strategy(NamedTuple):
    """Replaces every layer's attention.

    `attend(query, key, value, mask, given)` gets the rotated query and key, and its layer's slice
    of `per_layer`. It returns the output and any records. Both of those have the heads as axis 1.
    Arrays that every layer needs go in a `jax.tree_util.Partial`. On a mesh that splits the
    tokens, every device gets all the rows, unless it `takes_shares`: see `Mask.axis`.
    """

    attend: Callable[[jax.Array, jax.Array, jax.Array, Mask, Any], tuple[jax.Array, Any]]
    per_layer: Any = None
    takes_shares: bool = False


def has_dense_end(setting: Setting | None) -> bool:
    """Whether a prompt's last 128 rows, which matter most, keep every key."""
    return setting is not None and with_defaults(config_of(setting)).budget is not None


def limits_of(model: Decoder, limit: Any = None) -> jax.Array:
    """[layers, 1, N]: the model's theta or budgets; or `limit`, a scalar or [layers, N]."""
    if limit is None:
        setting = model.attention
        assert setting is not None
        limit = np.array(setting.budgets) if isinstance(setting, Calibration) else limit_of(setting)
    shape = (model.config.num_hidden_layers, model.config.num_attention_heads)
    return jnp.full(shape, limit, jnp.float32)[:, None]


def sparse(
    model: Decoder, ends: jax.Array | None = None, limit: Any = None, *, lookahead: bool = True
) -> Strategy:
    """The model's own setting, for prompts that end at `ends` [B]. It records the densities."""
    assert model.attention is not None
    dense_from = ends - BLOCK if ends is not None and has_dense_end(model.attention) else None
    bound = functools.partial(_sparse, config_of(model.attention), model.implementation, lookahead)
    return Strategy(jax.tree_util.Partial(bound, dense_from), limits_of(model, limit), True)


def _sparse(
    config: AnchorConfig,
    implementation: Implementation,
    lookahead: bool,
    dense_from: jax.Array | None,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    limit: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    out, _, kept = attend(
        query,
        key,
        value,
        mask,
        config,
        implementation=implementation,
        limit=limit,
        lookahead=lookahead,
    )
    has_candidates = key.shape[1] > max(config.step, 2) * BLOCK and mask.sliding_window is None
    if dense_from is not None and has_candidates:
        length, last = query.shape[1] * mask.shares, Mask(mask.before(dense_from).stop, mask.stop)
        positions = last.positions(min(BLOCK, length))
        rows = jnp.where(last.is_real(positions), positions - mask.start[:, None], length)
        exact = dense_attention(
            parallel.rows_of(query, rows, mask.axis), key, value, last, implementation
        )
        out = out.at[parallel.own_rows(rows, query.shape[1], mask.axis)].set(exact, mode="drop")
    return out, mask.density(config.step, kept, dense_from)
