"""`measure`: what a setting costs any model."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from anchor_jax.core import bits
from anchor_jax.evaluation import arguments, divergence
from anchor_jax.evaluation.arguments import Tokens
from anchor_jax.evaluation.function_subject import Logits
from anchor_jax.evaluation.report import Report
from anchor_jax.evaluation.subject import Call, Layout, Subject
from anchor_jax.models import Calibration, Llama
from anchor_jax.models.calibration import Setting, check_shape, config_of, warn_if_longer
from anchor_jax.op.dense import EVERYTHING
from anchor_jax.op.sparse import attend_on, select
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import AnchorConfig, by_budget, limit_of, with_defaults
from anchor_jax.system import progress


def measure(
    model: Logits | Llama, tokens: Tokens, attention: Setting = arguments.UNLESS_ITS_OWN
) -> Report:
    """Runs a model with dense attention and with sparse, and compares the two.

        def logits(tokens, attend):
            ...  # Each layer calls attend(query, key, value, layer=i).

        print(measure(logits, tokens, AnchorConfig(budget=0.01)))

    Args:
        model: A function from tokens [B, T] and `attend` to logits [B, T, V], or a `Llama`.
            Each layer calls `attend` once, in place of `anchor_attention`, with any of its
            arguments that describe the layer, and with `layer`: its number from 0, which may be
            traced. The function must be one that `jax.jit` could trace. It may scan, jit,
            rematerialise and shard, but not call `attend` inside a `shard_map`.
        tokens: Ids [T] or [B, T], as long as the prompts will be.
        attention: An `AnchorConfig` or a `Calibration`. If none is given, a `Llama` is measured
            with its own.

    Returns:
        The `Report`. For a function, it describes what `anchor_attention` or the plan's `attend`
        gives; for a `Llama`, its prefill.
    """
    setting = arguments.setting_of(model, attention)
    ids = arguments.checked_tokens("tokens", tokens)
    subject = arguments.subject_of(model, tokens)
    layout = subject.layout(ids)
    check_shape(setting, layout.shape)
    warn_if_longer(setting, layout.longest)
    with progress.stage(f"Prefilling {layout.longest:,} tokens, dense"):
        dense = subject.dense(ids)
    return report_on(subject, ids, layout, setting, dense)


def report_on(
    subject: Subject, tokens: np.ndarray, layout: Layout, setting: Setting, dense: np.ndarray
) -> Report:
    """`measure`, given the outputs of the dense pass."""
    config = with_defaults(config_of(setting))
    first = divergence.first_position(layout.longest)
    dense_rows = 0 if config.budget is None else layout.dense_rows
    with progress.stage(f"Prefilling {layout.longest:,} tokens, sparse, with the recall"):
        instrument = _BesideDense(_without_limit(config), dense_rows, first)
        sparse, heads = subject.run(tokens, instrument, limits_of(setting, layout)[:, None])

    rows = divergence.by_row(subject.head, tokens, layout.lengths, sparse, dense)
    scores = divergence.averaged(rows, layout.lengths)

    densities = np.asarray(heads.density).mean(1, np.float64)  # [L, N]
    squared_sizes = np.maximum(heads.squared_size.sum(1, np.float64), 1e-30)
    errors = np.sqrt(heads.squared_error.sum(1, np.float64) / squared_sizes)
    is_counted = divergence.rows_between(first, layout.lengths, tokens.shape[1])  # [B, T]
    recalls = np.asarray(heads.recall).swapaxes(1, 2)[:, :, is_counted]  # [L, N, counted rows]
    worst = max(1, recalls.size // 100)
    return Report(
        attention=setting,
        tokens=layout.longest,
        from_position=first,
        kl=scores["kl"],
        top1=scores["top1_agreement"],
        density=layout.mean_density(densities),
        densities=densities,
        errors=errors,
        recalls=recalls.mean(-1, np.float64),
        worst_recall=float(np.partition(recalls, worst - 1, None)[:worst].mean()),
        kl_by_block=_by_block(rows.kl, layout),
        perplexity=scores["perplexity"],
        dense_perplexity=scores["dense_perplexity"],
    )


def limits_of(setting: Setting, layout: Layout) -> np.ndarray:
    """float32 [L, N]: each head's theta or budget."""
    limits = setting.budgets if isinstance(setting, Calibration) else limit_of(setting)
    return np.full(layout.layers_and_heads, limits, np.float32)


def _without_limit(config: AnchorConfig) -> AnchorConfig:
    """The limit is traced, so a `Llama` compiles once for all thetas, and once for all budgets."""
    return by_budget(config) if config.budget else dataclasses.replace(config, theta=0.0)


def _by_block(kl: np.ndarray, layout: Layout) -> np.ndarray:
    """The mean over each block's real rows, of [B, T] that holds zeros for the others."""
    is_real = divergence.rows_between(0, layout.lengths, kl.shape[1])
    starts = np.arange(0, layout.longest, BLOCK)
    sums = np.add.reduceat(kl.sum(0), starts)
    return np.maximum(sums / np.add.reduceat(is_real.sum(0), starts), 0)


class _Heads(NamedTuple):
    density: jax.Array  # [B, N]
    recall: jax.Array  # [B, N, T]: the share of a row's dense attention that lies on kept keys.
    squared_error: jax.Array  # [B, N], of the output, summed over the rows that count.
    squared_size: jax.Array  # Likewise, of the dense output.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _BesideDense:
    """An instrument: sparse attention, held against dense attention on the same inputs."""

    config: AnchorConfig
    dense_rows: int  # So many last rows keep every key.
    first: int  # The first row that counts.

    def __call__(self, call: Call, limits: ArrayLike) -> tuple[jax.Array, _Heads]:
        query, key, value, mask = call.query, call.key, call.value, call.mask
        how = (call.scoring, call.implementation)
        stripes = select(query, key, mask, self.config, limits, *how, call.lookahead)
        sparse = attend_on(stripes, query, key, value, mask, *how)
        dense = call.sparse(EVERYTHING)

        # One plane of bits is the same stripes, each with a weight of 1.
        unweighted = dataclasses.replace(stripes, _planes=bits.union(stripes._planes)[..., None, :])
        kept_lse = attend_on(unweighted, query, key, value, mask, *how).lse
        recall = jnp.exp(jnp.minimum(kept_lse - dense.lse, 0))  # [B, T, N]

        dense_from = mask.stop - self.dense_rows
        is_dense = (mask.positions(query.shape[1]) >= dense_from[:, None])[..., None]  # [B, T, 1]
        out = jnp.where(is_dense[..., None], dense.out, sparse.out)

        counts = (jnp.arange(query.shape[1]) >= self.first)[:, None, None]
        wanted = jnp.where(counts, dense.out.astype(jnp.float32), 0)
        error = jnp.where(counts, out.astype(jnp.float32) - wanted, 0)
        return out, _Heads(
            density=mask.density(self.config.step, sparse.kept, dense_from),
            recall=jnp.where(is_dense, 1, recall).swapaxes(1, 2),
            squared_error=jnp.square(error).sum((1, 3)),
            squared_size=jnp.square(wanted).sum((1, 3)),
        )
