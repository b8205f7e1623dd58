"""The op: causal attention over a sink, a window and the selected stripes."""

import dataclasses
import functools
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from anchor_jax import backends
from anchor_jax.backends import Implementation
from anchor_jax.backends.tasks import (
    Attend,
    Attended,
    AttendOnStripes,
    Plan,
    Select,
    SelectAndAttend,
)
from anchor_jax.core.mask import Mask
from anchor_jax.core.scoring import Scoring
from anchor_jax.core.stripes import Stripes
from anchor_jax.op import checks, gradient, quarantine
from anchor_jax.op.lookahead import checked_lookahead, is_differentiated
from anchor_jax.pallas_kernels.blocks import BLOCK, pad_to
from anchor_jax.selection.config import AnchorConfig, by_budget, limit_of, with_defaults
from anchor_jax.selection.select import Selection


@overload
def anchor_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: None = ...,
    mask: None = ...,
    *,
    config: AnchorConfig = ...,
    scale: float | None = ...,
    q_offset: ArrayLike | None = ...,
    query_seq_lengths: ArrayLike | None = ...,
    key_value_seq_lengths: ArrayLike | None = ...,
    is_causal: bool = ...,
    segment_ids: ArrayLike | None = ...,
    local_window_size: int | tuple[int, int] | None = ...,
    logits_soft_cap: float | None = ...,
    sink_logits: ArrayLike | None = ...,
    head_thetas: ArrayLike | None = ...,
    head_budgets: ArrayLike | None = ...,
    lookahead: bool | None = ...,
    stripes: Stripes | None = ...,
    implementation: Implementation = ...,
    return_residual: Literal[False] = ...,
) -> jax.Array: ...


@overload
def anchor_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: None = ...,
    mask: None = ...,
    *,
    config: AnchorConfig = ...,
    scale: float | None = ...,
    q_offset: ArrayLike | None = ...,
    query_seq_lengths: ArrayLike | None = ...,
    key_value_seq_lengths: ArrayLike | None = ...,
    is_causal: bool = ...,
    segment_ids: ArrayLike | None = ...,
    local_window_size: int | tuple[int, int] | None = ...,
    logits_soft_cap: float | None = ...,
    sink_logits: ArrayLike | None = ...,
    head_thetas: ArrayLike | None = ...,
    head_budgets: ArrayLike | None = ...,
    lookahead: bool | None = ...,
    stripes: Stripes | None = ...,
    implementation: Implementation = ...,
    return_residual: Literal[True],
) -> tuple[jax.Array, jax.Array]: ...


def anchor_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: None = None,
    mask: None = None,
    *,
    config: AnchorConfig = AnchorConfig(),
    scale: float | None = None,
    q_offset: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    is_causal: bool = True,
    segment_ids: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sink_logits: ArrayLike | None = None,
    head_thetas: ArrayLike | None = None,
    head_budgets: ArrayLike | None = None,
    lookahead: bool | None = None,
    stripes: Stripes | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Sparse causal attention, in place of `jax.nn.dot_product_attention(..., is_causal=True)`.

        out = anchor_attention(query, key, value)

    The gradient is that of attention over the chosen stripes, which are held constant.

    Args:
        query: [B, T, N, D] or [T, N, D], in float32, bfloat16 or float16.
        key: [B, S, K, D], where K divides N.
        value: [B, S, K, D].
        bias, mask, is_causal: Only their defaults are taken.
        config: How stripes are selected.
        scale: Multiplies the scores. The default is `1 / sqrt(D)`.
        q_offset: The position of the first query, a scalar or [B]. Needed if T != S.
        query_seq_lengths: [B], counted from the array's first row.
        key_value_seq_lengths: [B], counted from position 0. Rows past either length come out as
            zeros, and nothing past either is read.
        segment_ids: Integers [B, S]. A row sees only its own run of equal ids.
        local_window_size: `left` or `(left, right)`. A row sees its own key and `left` before it,
            exactly: such a call drops nothing.
        logits_soft_cap: Scores become `cap * tanh(score / cap)`.
        sink_logits: [N], one more term in each head's softmax, with no value.
        head_thetas: [N], a theta for each query head, in place of the config's theta or budget.
            It may be traced.
        head_budgets: Likewise, a budget for each query head. One may be over 1.
        lookahead: Whether a group's own rows choose its stripes, which suits a prompt. With False,
            the group before it does, and no row depends on a later one: that is for rows that
            predict the next token. None is True in a plain call, and False under differentiation.
        stripes: From `select_stripes`, for the same shapes and offset. Skips selection, so
            `config` is not used.
        implementation: "mosaic", "mosaic_mma" (or "triton") or "xla". None takes the best that
            fits and has passed its check on this GPU.
        return_residual: Also return the log-sum-exp of the scores, float32 [B, T, N].

    Returns:
        [B, T, N, D], in the dtype of `query`.
    """
    if value is None:
        raise TypeError("value must be an array, got None; select_stripes needs no value")
    checks.check_is_causal(bias, mask, is_causal)
    rows, keys, values = checks.batched(query, key, value)
    checks.check_arrays(rows, keys, values)
    lengths = (query_seq_lengths, key_value_seq_lengths)
    seen = checks.checked_mask(query, key, q_offset, *lengths, segment_ids, local_window_size)
    scoring = checks.checked_scoring(query, scale, logits_soft_cap, sink_logits)
    options: Any = {"mask": seen, "scoring": scoring, "implementation": implementation}
    if stripes is None:
        config, limit = limit_for(query, config, head_thetas, head_budgets)
        out, lse, _ = attend(
            rows, keys, values, config=config, limit=limit, lookahead=lookahead, **options
        )
    else:
        unused = {"head_thetas": head_thetas, "head_budgets": head_budgets, "lookahead": lookahead}
        for name, given in unused.items():
            if given is not None:
                raise ValueError(f"{name} selects stripes, so give it to select_stripes instead")
        out, lse, _ = attend_on(stripes, rows, keys, values, **options)
    if query.ndim == 3:
        out, lse = out[0], lse[0]
    return (out, lse) if return_residual else out


def select_stripes(
    query: jax.Array,
    key: jax.Array,
    *,
    config: AnchorConfig = AnchorConfig(),
    scale: float | None = None,
    q_offset: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sink_logits: ArrayLike | None = None,
    head_thetas: ArrayLike | None = None,
    head_budgets: ArrayLike | None = None,
    lookahead: bool | None = None,
    implementation: Implementation = None,
) -> Stripes:
    """The stripes that `anchor_attention` would use, given the same arguments.

    stripes = select_stripes(query, key, config=AnchorConfig(theta=8.0))
    out = anchor_attention(query, key, value, stripes=stripes)
    """
    rows, keys = checks.batched(query, key)
    checks.check_arrays(rows, keys, None)
    lengths = (query_seq_lengths, key_value_seq_lengths)
    mask = checks.checked_mask(query, key, q_offset, *lengths, segment_ids, local_window_size)
    scoring = checks.checked_scoring(query, scale, logits_soft_cap, sink_logits)
    config, limit = limit_for(query, config, head_thetas, head_budgets)
    return select(rows, keys, mask, config, limit, scoring, implementation, lookahead)


def select(
    query: jax.Array,
    key: jax.Array,
    mask: Mask,
    config: AnchorConfig,
    limit: Any,
    scoring: Scoring | None = None,
    implementation: Implementation = None,
    lookahead: bool | None = None,
) -> Stripes:
    """`select_stripes` on checked arrays, with a `limit` as in `attend`."""
    plan = plan_for(query, mask, config, scoring, implementation)
    task = Select(query, key, mask, *_for_selection(query, limit, scoring))
    planes = _select(task, plan, implementation, checked_lookahead(lookahead, mask))
    return Stripes(planes, mask, plan.step, query.shape[1], key.shape[1])


def limit_for(
    query: jax.Array,
    config: AnchorConfig,
    head_thetas: ArrayLike | None,
    head_budgets: ArrayLike | None,
) -> tuple[AnchorConfig, Any]:
    """The config, and the `limit` of `attend`."""
    config, heads = with_defaults(config), query.shape[-2]
    if head_thetas is not None and head_budgets is not None:
        raise ValueError("give head_thetas or head_budgets, not both")
    if head_thetas is not None:
        thetas = checks.checked_per_head("head_thetas", head_thetas, heads)
        return dataclasses.replace(config, theta=0.0, budget=None), thetas
    if head_budgets is not None:
        return by_budget(config), checks.checked_budgets(head_budgets, heads)
    return config, limit_of(config)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    config: AnchorConfig,
    *,
    scoring: Scoring | None = None,
    implementation: Implementation = None,
    limit: jax.Array | None = None,
    lookahead: bool | None = None,
) -> Attended:
    """`anchor_attention` on checked arrays, with all its results.

    A `limit`, a scalar or [N] that may be traced, stands in for the config's theta or budget.
    """
    plan = plan_for(query, mask, config, scoring, implementation)
    given = _for_selection(query, limit_of(config) if limit is None else limit, scoring)
    task = SelectAndAttend(query, key, value, mask, *given)
    return _attend(task, scoring, plan, implementation, checked_lookahead(lookahead, mask))


def plan_for(
    query: jax.Array,
    mask: Mask,
    config: AnchorConfig,
    scoring: Scoring | None = None,
    implementation: Implementation = None,
) -> Plan:
    backends.check(implementation, query.dtype, query.shape[-1])
    config = with_defaults(config)
    groups = checks.count_groups(query.shape[1], mask, config.step * BLOCK)
    scoring = dataclasses.replace(scoring or Scoring.usual(query.shape[-1]), sink_logits=None)
    return Plan(Selection.of(config), config.step, scoring, groups)


def attend_on(
    stripes: Stripes,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    scoring: Scoring | None,
    implementation: Implementation,
) -> Attended:
    if not isinstance(stripes, Stripes):
        raise TypeError(f"stripes must come from select_stripes, got {type(stripes).__name__}")
    plan = plan_for(query, mask, AnchorConfig(step=stripes._step), scoring, implementation)
    planes = stripes._planes
    made_for = (planes.shape[0], stripes._queries, planes.shape[1], stripes._keys)
    if made_for != (wanted := (*query.shape[:3], key.shape[1])):
        raise ValueError(f"stripes were selected for (B, T, N, S) = {made_for}, got {wanted}")
    # One call may have known its offset while the other traced it, and so allowed a group more.
    planes = pad_to(planes[:, :, : plan.groups], 2, plan.groups)
    differs = checks.mask_differs(stripes._mask, mask)
    attended = _attend(
        AttendOnStripes(query, key, value, mask, planes), scoring, plan, implementation
    )
    if differs is None:
        return attended
    # A traced call cannot be refused, but must not look right.
    factor = jnp.where(differs, jnp.nan, 1)[:, None, None]
    out = attended.out * factor[..., None].astype(query.dtype)
    return Attended(out, attended.lse * factor, attended.kept)


def _for_selection(query: jax.Array, limit: Any, scoring: Scoring | None) -> Any:
    """The limit and the sink logits, for each sequence and head."""
    given = (limit, None if scoring is None else scoring.sink_logits)
    shape = (len(query), query.shape[2])
    return [None if x is None else jnp.full(shape, x, jnp.float32) for x in given]


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _select(
    task: Select, plan: Plan, implementation: Implementation, lookahead: bool | None
) -> jax.Array:
    constant = quarantine.cleaned(lax.stop_gradient(task))
    planes = functools.partial(gradient.select, constant, plan, implementation)
    if lookahead is not None:
        return planes(lookahead)
    # The condition is a constant by the time that XLA sees it, so only one of the two is run.
    return lax.cond(
        is_differentiated(task.query, task.key), lambda: planes(False), lambda: planes(True)
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _attend(
    task: Attend,
    scoring: Scoring | None,
    plan: Plan,
    implementation: Implementation,
    lookahead: bool | None = None,
) -> Attended:
    out, lse, kept = gradient.attend(quarantine.cleaned(task), plan, implementation, lookahead)
    if scoring is not None and scoring.sink_logits is not None:
        is_real = task.mask.is_real(task.mask.positions(out.shape[1]))
        out, lse = scoring.with_sink_logits(out, lse)
        lse = jnp.where(is_real[..., None], lse, 0)
    return quarantine.spoilt(task, Attended(out, lse, kept))
