"""Joins the forward and the backward pass. The stripes are held constant.

JAX runs `_attend` in a plain call and `_forward` under differentiation. That is how a `lookahead`
of None comes to mean True in the one, and False in the other.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends import Implementation
from anchor_jax.backends.tasks import Attend, AttendOnStripes, Backward, Plan, Select
from anchor_jax.op import primitive, quarantine
from anchor_jax.op.lookahead import for_next_group, handed_on


def select(task: Select, plan: Plan, implementation: Implementation, lookahead: bool) -> jax.Array:
    """The planes of `Stripes`."""
    chosen: Any = primitive.run(task, plan if lookahead else for_next_group(plan), implementation)
    return chosen if lookahead else handed_on(chosen, task.mask, plan.step)


def attend(task: Attend, plan: Plan, implementation: Implementation, lookahead: bool | None) -> Any:
    # In a `shard_map`, the gradient of what several devices share is a sum, which this cast adds.
    varying = frozenset().union(*map(_varying, jax.tree.leaves(task)))
    query, key, value = (
        lax.pcast(x, tuple(axes), to="varying") if (axes := varying - _varying(x)) else x
        for x in task[:3]
    )
    rest = lax.stop_gradient(task._replace(query=None, key=None, value=None))  # type: ignore[arg-type]
    return _attend((query, key, value), rest, plan, implementation, lookahead)


def _varying(x: jax.Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _attend(
    arrays: Any, rest: Any, plan: Plan, implementation: Implementation, lookahead: bool | None
) -> Any:
    if lookahead is False:
        return _forward(arrays, rest, plan, implementation, lookahead)[0]
    return primitive.run(type(rest)(*arrays, *rest[3:]), plan, implementation)


def _forward(
    arrays: Any, rest: Any, plan: Plan, implementation: Implementation, lookahead: bool | None
) -> Any:
    query, key, value = arrays
    if isinstance(rest, AttendOnStripes):
        planes: Any = rest.planes
    else:
        planes = select(Select(query, key, *rest[3:]), plan, implementation, lookahead is True)
    task = AttendOnStripes(query, key, value, rest.mask, planes)
    attended: Any = primitive.run(task, plan, implementation)
    return attended, (task, attended.out, attended.lse)


def _backward(
    plan: Plan, implementation: Implementation, _: bool | None, saved: Any, cotangents: Any
) -> Any:
    (task, out, lse), (d_out, d_lse, _) = saved, cotangents
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1) - d_lse
    backward = quarantine.contained(Backward._make((*task, lse, d_out, delta)))
    found = primitive.run(backward, plan, implementation)
    return tuple(map(_placed_like, found, task[:3])), None


def _placed_like(x: jax.Array, like: jax.Array) -> jax.Array:
    x, sharding = x.astype(like.dtype), jax.typeof(like).sharding
    return jax.reshard(x, sharding) if sharding.mesh.explicit_axes else x


_attend.defvjp(_forward, _backward)
