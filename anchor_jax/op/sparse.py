"""The op on checked arrays: query [B, T, N, D], and key and value [B, S, K, D].

A call is split into a *task*, which holds its arrays, and a *plan*, which holds all that is known
while tracing. These two then go down through:

    quarantine.py      keeps one segment's NaN from the others
    traced_window.py   finds out whether there is a sliding window
    gradient.py        joins the forward and the backward pass, and settles the lookahead
    primitive.py       follows the arrays' sharding, and picks a backend when it is lowered
    Backend.answer     `backends/xla.py`, or `backends/driver.py` and the kernels
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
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
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.mask import Mask
from anchor_jax.core.scoring import Scoring
from anchor_jax.core.stripes import Stripes
from anchor_jax.op import checks, gradient, head_sizes, quarantine, traced_window
from anchor_jax.op.lookahead import checked_lookahead, is_differentiated
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, pad_to
from anchor_jax.selection.config import AnchorConfig, by_budget, limit_of, with_defaults
from anchor_jax.selection.select import Selection


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    config: AnchorConfig,
    *,
    scoring: Scoring | None = None,
    implementation: Implementation = None,
    limit: ArrayLike | None = None,
    lookahead: bool | None = None,
    naming: Partial | None = None,
) -> Attended:
    """Selects stripes and attends to them.

    A `limit`, a scalar or [N] that may be traced, stands in for the config's theta or budget.
    For `naming`, see `gradient.attend`.
    """
    scoring = scoring or Scoring.usual(query.shape[-1])
    value_dim = value.shape[-1]
    query, key, value = head_sizes.equalised(query, key, value, implementation)

    plan = plan_for(query, mask, config, scoring, implementation)
    limits = _for_each_head(query, limit_of(config) if limit is None else limit)
    task = SelectAndAttend(query, key, value, mask, limits, _sink_logits(query, scoring))
    lookahead = checked_lookahead(lookahead, mask)
    attended = _attend(task, scoring, plan, implementation, lookahead, naming)
    return attended._replace(out=head_sizes.trimmed(attended.out, value_dim))


def select(
    query: jax.Array,
    key: jax.Array,
    mask: Mask,
    config: AnchorConfig,
    limit: ArrayLike,
    scoring: Scoring | None = None,
    implementation: Implementation = None,
    lookahead: bool | None = None,
) -> Stripes:
    """The first half of `attend`."""
    scoring = scoring or Scoring.usual(query.shape[-1])
    plan = plan_for(query, mask, config, scoring, implementation)
    task = Select(query, key, mask, _for_each_head(query, limit), _sink_logits(query, scoring))
    planes = _select(task, plan, implementation, checked_lookahead(lookahead, mask))
    return Stripes(planes, mask, plan.step, query.shape[1], key.shape[1])


def attend_on(
    stripes: Stripes,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    scoring: Scoring | None,
    implementation: Implementation,
) -> Attended:
    """The second half of `attend`."""
    checks.check_stripes(stripes, query, key)
    scoring = scoring or Scoring.usual(query.shape[-1])
    value_dim = value.shape[-1]
    query, key, value = head_sizes.equalised(query, key, value, implementation)

    plan = plan_for(query, mask, AnchorConfig(step=stripes._step), scoring, implementation)
    # One call may have known its offset while the other traced it, and so allowed a group more.
    planes = pad_to(stripes._planes[:, :, : plan.groups], 2, plan.groups)
    differs = checks.mask_differs(stripes._mask, mask)
    task = AttendOnStripes(query, key, value, mask, planes)
    attended = _attend(task, scoring, plan, implementation)
    if differs is not None:
        attended = traced_window.with_nans(attended, differs)
    return attended._replace(out=head_sizes.trimmed(attended.out, value_dim))


def attend_to_all(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: Mask,
    scoring: Scoring,
    implementation: Implementation,
) -> Attended:
    """Dense attention: every candidate is a stripe, so nothing is selected."""
    value_dim = value.shape[-1]
    query, key, value = head_sizes.equalised(query, key, value, implementation)

    plan = plan_for(query, mask, AnchorConfig(), scoring, implementation)
    shape = (len(query), query.shape[2], 1, 1, ceil_div(key.shape[1], WORD))
    planes = ~jnp.zeros(shape, jnp.uint32)  # One group's, for all, or they would be quadratic.
    task = AttendOnStripes(query, key, value, mask, planes)
    attended = _attend(task, scoring, plan, implementation)
    return attended._replace(out=head_sizes.trimmed(attended.out, value_dim))


def limit_for(
    query: jax.Array,
    config: AnchorConfig,
    head_thetas: ArrayLike | None,
    head_budgets: ArrayLike | None,
) -> tuple[AnchorConfig, jax.Array | float]:
    """The `config` and the `limit` to give `attend`, for a caller's arguments of these names."""
    config = with_defaults(config)
    heads = query.shape[-2]
    if head_thetas is not None and head_budgets is not None:
        raise ValueError("give head_thetas or head_budgets, not both")
    if head_thetas is not None:
        thetas = checks.checked_per_head("head_thetas", head_thetas, heads)
        return dataclasses.replace(config, theta=0.0, budget=None), thetas
    if head_budgets is not None:
        return by_budget(config), checks.checked_budgets(head_budgets, heads)
    return config, limit_of(config)


def plan_for(
    query: jax.Array,
    mask: Mask,
    config: AnchorConfig,
    scoring: Scoring | None = None,
    implementation: Implementation = None,
) -> Plan:
    """Raises if a named backend cannot serve this query."""
    backends.check(implementation, query.dtype, query.shape[-1])
    config = with_defaults(config)
    scoring = scoring or Scoring.usual(query.shape[-1])
    return Plan(
        selection=Selection.of(config),
        step=config.step,
        scoring=dataclasses.replace(scoring, sink_logits=None),
        groups=checks.count_groups(query.shape[1], mask, config.step * BLOCK),
        starts_at_zero=mask.starts_at_zero,
    )


def _for_each_head(query: jax.Array, x: ArrayLike) -> jax.Array:
    """float32 [B, N]. With a batch axis, it can be mapped and sharded as the query is."""
    return jnp.full((len(query), query.shape[2]), x, jnp.float32)


def _sink_logits(query: jax.Array, scoring: Scoring) -> jax.Array | None:
    return None if scoring.sink_logits is None else _for_each_head(query, scoring.sink_logits)


@functools.partial(jax.jit, static_argnames=("plan", "implementation", "lookahead"))
def _attend(
    task: Attend,
    scoring: Scoring,
    plan: Plan,
    implementation: Implementation,
    lookahead: bool | None = None,
    naming: Partial | None = None,
) -> Attended:
    clean = quarantine.cleaned(task)

    def attend_under(mask: Mask) -> Attended:
        looks_ahead = checked_lookahead(lookahead, mask)
        return gradient.attend(clean._replace(mask=mask), plan, implementation, looks_ahead, naming)

    out, lse, kept = traced_window.decided(attend_under, task.mask)
    if scoring.sink_logits is not None:
        is_real = task.mask.is_real(task.mask.positions(out.shape[1]))  # [B, T]
        out, lse = scoring.with_sink_logits(out, lse)
        lse = jnp.where(is_real[..., None], lse, 0)
    return quarantine.spoilt(task, Attended(out, lse, kept))


@functools.partial(jax.jit, static_argnames=("plan", "implementation", "lookahead"))
def _select(
    task: Select, plan: Plan, implementation: Implementation, lookahead: bool | None
) -> jax.Array:
    """The planes of `Stripes`."""
    constant = quarantine.cleaned(lax.stop_gradient(task))

    def select_under(mask: Mask) -> jax.Array:
        masked = constant._replace(mask=mask)
        planes = functools.partial(gradient.select, masked, plan, implementation)
        if (looks_ahead := checked_lookahead(lookahead, mask)) is not None:
            return planes(looks_ahead)
        # The condition is a constant by the time that XLA sees it, so only one of the two is run.
        return lax.cond(
            is_differentiated(task.query, task.key), lambda: planes(False), lambda: planes(True)
        )

    return traced_window.decided(select_under, constant.mask)
