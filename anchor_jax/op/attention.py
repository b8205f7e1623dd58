"""The op as a user calls it. These check their arguments, and hand on to `sparse` or `dense`."""

from typing import Literal, overload

import jax
from jax.typing import ArrayLike

from anchor_jax.backends import Implementation
from anchor_jax.core.stripes import Stripes
from anchor_jax.op import checks
from anchor_jax.op.checks import WindowSize
from anchor_jax.op.dense import EVERYTHING, dense_with_padding
from anchor_jax.op.lookahead import checked_lookahead
from anchor_jax.op.sparse import attend, attend_on, attend_to_all, limit_for, select
from anchor_jax.selection.config import AnchorConfig


@overload
def anchor_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: None = ...,
    mask: None = ...,
    *,
    config: AnchorConfig | None = ...,
    scale: float | None = ...,
    q_offset: ArrayLike | None = ...,
    query_seq_lengths: ArrayLike | None = ...,
    key_value_seq_lengths: ArrayLike | None = ...,
    is_causal: bool = ...,
    segment_ids: ArrayLike | None = ...,
    local_window_size: WindowSize = ...,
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
    config: AnchorConfig | None = ...,
    scale: float | None = ...,
    q_offset: ArrayLike | None = ...,
    query_seq_lengths: ArrayLike | None = ...,
    key_value_seq_lengths: ArrayLike | None = ...,
    is_causal: bool = ...,
    segment_ids: ArrayLike | None = ...,
    local_window_size: WindowSize = ...,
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
    config: AnchorConfig | None = AnchorConfig(),
    scale: float | None = None,
    q_offset: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    is_causal: bool = True,
    segment_ids: ArrayLike | None = None,
    local_window_size: WindowSize = None,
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
        value: [B, S, K, Dv]. Its head size need not be D.
        bias, mask, is_causal: Only their defaults are taken.
        config: How stripes are selected. None is dense attention.
        scale: Multiplies the scores. The default is `1 / sqrt(D)`.
        q_offset: The position of the first query, a scalar or [B]. Needed if T != S.
        query_seq_lengths: [B], counted from the array's first row.
        key_value_seq_lengths: [B], counted from position 0. Rows past either length come out as
            zeros, and nothing past either is read.
        segment_ids: Integers [B, S]. A row sees only its own run of equal ids.
        local_window_size: `left` or `(left, right)`. A row sees its own key and `left` before it,
            exactly: such a call drops nothing. `left` may be a scalar array, traced or not, for
            scanned layers that alternate. An array that covers all the keys, being `S - 1` or more,
            is the same as None, and so is sparse. A negative one that is traced gives NaN.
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
        implementation: "mosaic", "mosaic_mma" or "xla". None takes the best that fits and
            has passed its check on this GPU.
        return_residual: Also return the log-sum-exp of the scores, float32 [B, T, N].

    Returns:
        [B, T, N, Dv], in the dtype of `query`. With `return_residual`, that and the log-sum-exp.
    """
    if value is None:
        raise TypeError("value must be an array, got None; select_stripes needs no value")
    checks.check_is_causal(bias, mask, is_causal)
    rows, keys, values = checks.batched(query, key, value)  # [B, T, N, D], [B, S, K, D], ...
    checks.check_arrays(rows, keys, values)
    seen = checks.checked_mask(
        query,
        key,
        q_offset,
        query_seq_lengths,
        key_value_seq_lengths,
        segment_ids,
        local_window_size,
    )
    scoring = checks.checked_scoring(query, scale, logits_soft_cap, sink_logits)

    def like_query(x: jax.Array) -> jax.Array:
        return x[0] if query.ndim == 3 else x

    if stripes is not None:
        _refuse(
            "selects stripes, so give it to select_stripes instead",
            head_thetas=head_thetas,
            head_budgets=head_budgets,
            lookahead=lookahead,
        )
        out, lse, _ = attend_on(stripes, rows, keys, values, seen, scoring, implementation)
    else:
        setting, limit = config_and_limit(query, config, head_thetas, head_budgets)
        lookahead = checked_lookahead(lookahead, seen)
        if config is None and not return_residual:
            return like_query(dense_with_padding(rows, keys, values, seen, scoring, implementation))
        if config is None:
            out, lse, _ = attend_to_all(rows, keys, values, seen, scoring, implementation)
        else:
            out, lse, _ = attend(
                rows,
                keys,
                values,
                seen,
                setting,
                scoring=scoring,
                implementation=implementation,
                limit=limit,
                lookahead=lookahead,
            )
    return (like_query(out), like_query(lse)) if return_residual else like_query(out)


def select_stripes(
    query: jax.Array,
    key: jax.Array,
    *,
    config: AnchorConfig | None = AnchorConfig(),
    scale: float | None = None,
    q_offset: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    local_window_size: WindowSize = None,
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

    Args:
        query: [B, T, N, D] or [T, N, D], in float32, bfloat16 or float16.
        key: [B, S, K, D], where K divides N.
        config: How stripes are selected. None keeps every candidate.
        scale, q_offset, query_seq_lengths, key_value_seq_lengths: As in `anchor_attention`.
        segment_ids, local_window_size, logits_soft_cap, sink_logits: Likewise.
        head_thetas, head_budgets, lookahead, implementation: Likewise.

    Returns:
        The `Stripes` of each sequence, query head and group. They always have a batch axis.
    """
    rows, keys = checks.batched(query, key)
    checks.check_arrays(rows, keys, None)
    mask = checks.checked_mask(
        query,
        key,
        q_offset,
        query_seq_lengths,
        key_value_seq_lengths,
        segment_ids,
        local_window_size,
    )
    scoring = checks.checked_scoring(query, scale, logits_soft_cap, sink_logits)
    config, limit = config_and_limit(query, config, head_thetas, head_budgets)
    return select(rows, keys, mask, config, limit, scoring, implementation, lookahead)


def config_and_limit(
    query: jax.Array,
    config: AnchorConfig | None,
    head_thetas: ArrayLike | None,
    head_budgets: ArrayLike | None,
) -> tuple[AnchorConfig, jax.Array | float]:
    """As `limit_for`, where None stands for the config that keeps every key."""
    if config is None:
        _refuse(
            "drops keys, and config=None is dense attention; give it with an AnchorConfig",
            head_thetas=head_thetas,
            head_budgets=head_budgets,
        )
    return limit_for(query, EVERYTHING if config is None else config, head_thetas, head_budgets)


def _refuse(reason: str, **arguments: object) -> None:
    """Raises for the first of the arguments that was given."""
    for name, given in arguments.items():
        if given is not None:
            raise ValueError(f"{name} {reason}")
