"""Stripes that depend on no later token.

A group's rows choose stripes together, so each row's result depends on the later ones. That is
harmless in a prefill, whose prompt is given, and a leak where a row predicts the next token. With
no lookahead, each group hands the stripes that it chose on to the next one.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.interpreters import ad, partial_eval
from jax.extend.core import take_current_trace

from anchor_jax.backends.tasks import Plan
from anchor_jax.core import bits
from anchor_jax.core.mask import Mask
from anchor_jax.pallas_kernels.blocks import BLOCK


def checked_lookahead(lookahead: object, mask: Mask) -> bool | None:
    """The caller's choice. None remains only where it is not yet known: see `gradient.py`."""
    if not isinstance(lookahead, bool | np.bool_ | None):
        raise TypeError(
            f"lookahead must be True, False or None, known when tracing, got {lookahead!r}"
        )
    if mask.sliding_window is not None:
        return True  # There are no candidates, so there is nothing to choose.
    if lookahead is None:
        return False if _is_tracing_a_derivative() else None
    return bool(lookahead)


def _is_tracing_a_derivative() -> bool:
    """Also if no tangent reaches this call, as in a frozen first layer.

    It looks no further out than a `jit` or a loop, whose trace JAX reuses for plain calls.
    """
    with take_current_trace() as current:
        trace: object = current
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        if isinstance(trace, ad.JVPTrace | ad.LinearizeTrace):
            return True
        trace = getattr(trace, "parent_trace", None)
    return False


@jax.custom_jvp
def is_differentiated(query: jax.Array, key: jax.Array) -> jax.Array:
    """A constant, which turns true when JAX differentiates a program that it has traced."""
    return jnp.bool_(False)


@is_differentiated.defjvp
def _under_differentiation(primals: object, tangents: object) -> tuple[jax.Array, Any]:
    return jnp.bool_(True), np.zeros((), jax.dtypes.float0)  # A bool has no tangent.


def for_next_group(plan: Plan) -> Plan:
    """The plan of the selection whose result goes to `handed_on`."""
    selection = dataclasses.replace(plan.selection, is_for_next_group=True)
    return dataclasses.replace(plan, selection=selection)


def handed_on(chosen: jax.Array, mask: Mask, step: int) -> jax.Array:
    """Each group's planes [B, N, groups, planes, W], from those that each group has `chosen`.

    A group keeps every candidate that the one before it did not judge: those that were in its
    window; or all, if it is not whole in this call, or starts in another segment.
    """
    groups, planes, width = chosen.shape[2:]
    starts = mask.group_starts(step, jnp.arange(groups))  # [B, groups], as are the ranges below.
    low, high = mask.candidates(step, starts)

    previous_starts = starts - step * BLOCK
    previous_low, previous_high = mask.candidates(step, previous_starts)
    has_voters = (previous_starts >= mask.start[:, None]) & (previous_low == low)
    judged_until = jnp.where(has_voters, jnp.minimum(previous_high, high), low)
    # Sets of keys, [B, 1, groups, 1, W].
    judged = bits.between(low, judged_until, width)[:, None, :, None]
    unjudged = bits.between(judged_until, high, width)[:, None, :, None]

    previous = jnp.pad(chosen[:, :, :-1], [(0, 0), (0, 0), (1, 0), (0, 0), (0, 0)])
    code_of_weight_1 = (np.arange(planes) == 0).astype(np.uint32).reshape(1, 1, 1, planes, 1)
    return (previous & judged) | (unjudged * code_of_weight_1)
