"""Joins the forward and the backward pass. The stripes are held constant.

JAX runs `_attend` in a plain call and `_forward` under differentiation. That is how a `lookahead`
of None comes to mean True in the one, and False in the other.

What is costly to find again has a name, by which a policy of `jax.checkpoint` can keep it.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import Partial

from anchor_jax.backends import Implementation
from anchor_jax.backends.tasks import (
    Attend,
    Attended,
    AttendOnStripes,
    Backward,
    Plan,
    Select,
    SelectAndAttend,
)
from anchor_jax.core import folding
from anchor_jax.op import primitive, quarantine
from anchor_jax.op.lookahead import for_next_group, handed_on
from anchor_jax.op.sharding import varying_axes, varying_over
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD

STRIPES = "anchor_stripes"  # With these, a recomputed call selects nothing.
OUTPUT = "anchor_output"  # And its log-sum-exp. With these too, it does not attend.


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
    task: Attend,
    plan: Plan,
    implementation: Implementation,
    lookahead: bool | None,
    naming: Partial | None = None,
) -> Attended:
    """`naming` returns the output that it is given, and calls some smaller form of it `OUTPUT`."""
    axes = varying_axes(task)
    operands = _Operands(*(varying_over(x, axes) for x in (task.query, task.key, task.value)))
    return _attend(operands, lax.stop_gradient(task), naming, plan, implementation, lookahead)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _attend(
    operands: _Operands,
    task: Attend,
    naming: Partial | None,
    plan: Plan,
    implementation: Implementation,
    lookahead: bool | None,
) -> Attended:
    """`operands` take the place of the task's own. All else in it is a constant."""
    del naming
    task = task._replace(**operands._asdict())
    if lookahead is False and isinstance(task, SelectAndAttend):
        task = AttendOnStripes(*operands, task.mask, _chosen(task, plan, implementation, False))
    # Otherwise a backend selects and attends in one pass, and so never holds all the stripes.
    return primitive.run(task, plan, implementation)


def _chosen(
    task: SelectAndAttend, plan: Plan, implementation: Implementation, lookahead: bool
) -> jax.Array:
    selecting = Select(task.query, task.key, task.mask, task.limit, task.sink_logits)
    return select(selecting, plan, implementation, lookahead)


def _forward(
    operands: _Operands,
    task: Attend,
    naming: Partial | None,
    plan: Plan,
    implementation: Implementation,
    lookahead: bool | None,
) -> tuple[Attended, _Saved]:
    """In two passes, which leaves the stripes in memory."""
    task = task._replace(**operands._asdict())
    if isinstance(task, AttendOnStripes):
        planes = task.planes
    else:
        planes = _chosen(task, plan, implementation, lookahead is True)
        if task.mask.sliding_window is None:  # Otherwise they are zeros.
            planes = _named(planes, plan)
    on_stripes = AttendOnStripes(*operands, task.mask, planes)
    out, lse, kept = primitive.run(on_stripes, plan, implementation)
    out = checkpoint_name(out, OUTPUT) if naming is None else naming(out)
    lse = checkpoint_name(lse, OUTPUT)
    return Attended(out, lse, kept), _Saved(on_stripes, out, lse)


def _named(planes: jax.Array, plan: Plan) -> jax.Array:
    """They grow as the square of the length, so a policy gets them folded where that can be."""
    has_keys_for_all = (plan.groups - 1) * plan.step * BLOCK < planes.shape[-1] * WORD
    if not (plan.starts_at_zero and has_keys_for_all):
        return checkpoint_name(planes, STRIPES)
    return folding.unfolded(checkpoint_name(folding.folded(planes), STRIPES), plan.groups)


def _backward(
    plan: Plan, implementation: Implementation, _: bool | None, saved: _Saved, cotangents: Attended
) -> tuple[_Operands, None, None]:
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
    return d_operands, None, None


def _placed_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """With its dtype and, on explicit mesh axes, its sharding."""
    x = x.astype(like.dtype)
    sharding = jax.typeof(like).sharding
    return jax.reshard(x, sharding) if sharding.mesh.explicit_axes else x


_attend.defvjp(_forward, _backward)
