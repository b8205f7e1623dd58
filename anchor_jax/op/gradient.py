"""Joins the forward and the backward pass. The stripes are held constant.

JAX runs `_attend` in a plain call and `_forward` under differentiation. That is how a `lookahead`
of None comes to mean True in the one, and False in the other.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends import Implementation
from anchor_jax.backends.tasks import Attend, Attended, AttendOnStripes, Backward, Plan, Select
from anchor_jax.op import primitive, quarantine
from anchor_jax.op.lookahead import for_next_group, handed_on
from anchor_jax.op.sharding import varying_axes, varying_over


class _Operands(NamedTuple):
    """The arrays of a task that have gradients; or those gradients."""

    query: jax.Array
    key: jax.Array
    value: jax.Array


class _Saved(NamedTuple):
    """From the forward pass, for the backward one."""

    task: AttendOnStripes
    out: jax.Array
    lse: jax.Array


def select(task: Select, plan: Plan, implementation: Implementation, lookahead: bool) -> jax.Array:
    """The planes of `Stripes`."""
    if lookahead:
        return primitive.run(task, plan, implementation)
    chosen = primitive.run(task, for_next_group(plan), implementation)
    return handed_on(chosen, task.mask, plan.step)


def attend(
    task: Attend, plan: Plan, implementation: Implementation, lookahead: bool | None
) -> Attended:
    axes = varying_axes(task)
    operands = _Operands(*(varying_over(x, axes) for x in (task.query, task.key, task.value)))
    return _attend(operands, lax.stop_gradient(task), plan, implementation, lookahead)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _attend(
    operands: _Operands,
    task: Attend,
    plan: Plan,
    implementation: Implementation,
    lookahead: bool | None,
) -> Attended:
    """`operands` take the place of the task's own. All else in it is a constant."""
    if lookahead is False:
        return _forward(operands, task, plan, implementation, lookahead)[0]
    # A backend selects and attends in one pass, and so never holds all the stripes.
    return primitive.run(task._replace(**operands._asdict()), plan, implementation)


def _forward(
    operands: _Operands,
    task: Attend,
    plan: Plan,
    implementation: Implementation,
    lookahead: bool | None,
) -> tuple[Attended, _Saved]:
    """In two passes, which leaves the stripes in memory."""
    query, key, value = operands
    if isinstance(task, AttendOnStripes):
        planes = task.planes
    else:
        selecting = Select(query, key, task.mask, task.limit, task.sink_logits)
        planes = select(selecting, plan, implementation, lookahead is True)
    on_stripes = AttendOnStripes(query, key, value, task.mask, planes)
    attended = primitive.run(on_stripes, plan, implementation)
    return attended, _Saved(on_stripes, attended.out, attended.lse)


def _backward(
    plan: Plan, implementation: Implementation, _: bool | None, saved: _Saved, cotangents: Attended
) -> tuple[_Operands, None]:
    task = saved.task
    d_out = cotangents.out
    delta = (saved.out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1) - cotangents.lse
    backward = Backward(*task, lse=saved.lse, d_out=d_out, delta=delta)
    found = primitive.run(quarantine.contained(backward), plan, implementation)
    d_operands = _Operands(
        query=_placed_like(found.query, task.query),
        key=_placed_like(found.key, task.key),
        value=_placed_like(found.value, task.value),
    )
    return d_operands, None


def _placed_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """With its dtype and, on explicit mesh axes, its sharding."""
    x = x.astype(like.dtype)
    sharding = jax.typeof(like).sharding
    return jax.reshard(x, sharding) if sharding.mesh.explicit_axes else x


_attend.defvjp(_forward, _backward)
