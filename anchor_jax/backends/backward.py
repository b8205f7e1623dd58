"""The backward pass in plain XLA, over the tiles of the forward pass.

A row with the weight `p = exp(score - lse)` for a value `v` gives that score the gradient
`p * (d_out . v - delta)`. A stripe's weight is a constant in its score.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends import tiles
from anchor_jax.backends.tasks import Backward, Gradients, Plan
from anchor_jax.core import bits
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import precision_for, scores_of
from anchor_jax.core.scoring import Scoring
from anchor_jax.pallas_kernels.blocks import BLOCK


class _Rows(NamedTuple):
    """All float32. A row that is not real has zeros, and an infinite log-sum-exp."""

    query: jax.Array  # [..., D], scaled.
    d_out: jax.Array
    lse: jax.Array  # [...]
    delta: jax.Array


class _Group(NamedTuple):
    """Of one KV head of one sequence."""

    mask: Mask
    keys: jax.Array  # [S, D]
    values: jax.Array
    start: jax.Array
    rows: _Rows  # [step * 128, heads, ...]
    has_say: jax.Array
    low: jax.Array
    planes: jax.Array  # [heads, planes, W]


type _Sums = tuple[jax.Array, ...]  # The gradients of some scaled rows, the keys and the values.


def gradients(task: Backward, plan: Plan) -> Gradients:
    """In float32."""
    (batch_size, length, heads, _), kv_heads = task.query.shape, task.key.shape[2]
    shared, size = heads // kv_heads, plan.step * BLOCK
    query, d_out, lse, delta = (
        x.reshape(batch_size, length, kv_heads, shared, *x.shape[3:])
        for x in (task.query, task.d_out, task.lse, task.delta)
    )

    def one_head(index: jax.Array, found: _Sums) -> _Sums:
        batch, kv = jnp.divmod(index, kv_heads)
        mask, arrays = task.mask.of_sequence(batch), [x[batch, :, kv] for x in task[1:3]]

        def one_group(number: jax.Array, sums: _Sums) -> _Sums:
            starts = mask.group_starts(plan.step, number[None])
            positions = starts + jnp.arange(size)
            at = jnp.where(mask.is_real(positions), positions - mask.start, length)

            def take(x: jax.Array, fill: float = 0) -> jax.Array:
                return x.at[batch, at, kv].get(mode="fill", fill_value=fill).astype(jnp.float32)

            rows = _Rows(
                take(query) * plan.scoring.scale, take(d_out), take(lse, math.inf), take(delta)
            )
            low, high = (x[0] for x in mask.candidates(plan.step, starts))
            planes = task.planes[batch, kv * shared + jnp.arange(shared), number]
            planes &= bits.between(low, high, planes.shape[2])
            has_say = mask.has_say(plan.step, positions)
            group = _Group(mask, arrays[0], arrays[1], starts[0], rows, has_say, low, planes)
            d_rows, *rest = _through_keys(group, plan, (jnp.zeros_like(rows.query), *sums[1:]))
            return sums[0].at[batch, at, kv].set(d_rows * plan.scoring.scale, mode="drop"), *rest

        groups = jnp.where(
            mask.stop > mask.start, (mask.stop - 1) // size - mask.start // size + 1, 0
        )
        zeros = jnp.zeros(arrays[0].shape, jnp.float32)
        d_query, *rest = lax.fori_loop(0, groups, one_group, (found[0], zeros, zeros))
        return d_query, *(
            x.at[batch, :, kv].set(new) for x, new in zip(found[1:], rest, strict=True)
        )

    empty = tuple(jnp.zeros(x.shape, jnp.float32) for x in (query, task.key, task.value))
    d_query, d_key, d_value = lax.fori_loop(0, batch_size * kv_heads, one_head, empty)
    return Gradients(lax.collapse(d_query, 2, 4), d_key, d_value)


def _through_keys(group: _Group, plan: Plan, sums: _Sums) -> _Sums:
    shared = len(group.planes)

    def one_block(block: jax.Array, sums: _Sums) -> _Sums:
        mine = (lax.dynamic_slice_in_dim(x, block * BLOCK, BLOCK) for x in group.rows)
        rows = _Rows(*(lax.collapse(x, 0, 2) for x in mine))

        def add(ids: jax.Array, is_visible: Any, sums: _Sums) -> _Sums:
            biases = jnp.where(jnp.repeat(is_visible, shared, 0), 0, -jnp.inf)
            return _tile(group, plan.scoring, rows, ids, biases, sums)

        first, empty = group.start + block * BLOCK, (jnp.zeros_like(rows.query), *sums[1:])
        d_rows, *rest = tiles.over_exact_region(group.mask, plan.step, first, add, empty)
        d_rows = d_rows.reshape(BLOCK, shared, -1)
        return lax.dynamic_update_slice_in_dim(sums[0], d_rows, block * BLOCK, 0), *rest

    def one_list(head: jax.Array, sums: _Sums) -> _Sums:
        rows = _Rows(*(x[:, head] for x in group.rows))
        rows = rows._replace(lse=jnp.where(group.has_say, rows.lse, jnp.inf))
        add = functools.partial(_tile, group, plan.scoring, rows)
        mine = (sums[0][:, head], *sums[1:])
        d_rows, *rest = tiles.over_stripes(group.planes[head], group.low - BLOCK, add, mine)
        return sums[0].at[:, head].set(d_rows), *rest

    return lax.fori_loop(0, shared, one_list, lax.fori_loop(0, plan.step, one_block, sums))


def _tile(
    group: _Group,
    scoring: Scoring,
    rows: _Rows,
    ids: jax.Array,
    biases: jax.Array,
    sums: _Sums,
) -> _Sums:
    keys, values = tiles.gather(group.keys, ids), tiles.gather(group.values, ids)
    matmul = functools.partial(jnp.matmul, precision=precision_for(keys.dtype))
    scores = scoring.capped(scores_of(rows.query, keys))
    # Minus infinity, or a weight of 0, would not cancel a NaN from a pair that is not attended.
    is_attended = (biases > -jnp.inf) & (rows.lse[:, None] != jnp.inf)
    weights = jnp.where(is_attended, jnp.exp(scores + biases - rows.lse[:, None]), 0)
    slopes = weights * (scores_of(rows.d_out, values) - rows.delta[:, None])
    if scoring.cap is not None:
        slopes *= 1 - jnp.square(scores * (1 / scoring.cap))
    slopes = jnp.where(is_attended, slopes, 0)
    d_rows, d_keys, d_values = sums
    return (
        d_rows + matmul(slopes, keys.astype(jnp.float32)),
        d_keys.at[ids].add(matmul(slopes.T, rows.query), mode="promise_in_bounds"),
        d_values.at[ids].add(matmul(weights.T, rows.d_out), mode="promise_in_bounds"),
    )
