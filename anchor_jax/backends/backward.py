"""The backward pass in plain XLA, over the tiles of the forward pass.

A row with the weight `p = exp(score - lse)` for a value `v` gives that score the gradient
`p * (d_out . v - delta)`. That holds for a summary as it does for a key.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends import tiles
from anchor_jax.core import bits
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import Softmax, precision_for, scores_of
from anchor_jax.core.scoring import Scoring
from anchor_jax.core.summary import Summary
from anchor_jax.core.tasks import Backward, Gradients, Plan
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
    high: jax.Array
    words: jax.Array  # [heads, W]


type _Sums = tuple[jax.Array, ...]  # The gradients of some scaled rows, the keys and the values.


def of_keys(task: Backward, plan: Plan) -> Gradients:
    """What passes through the exact region and the stripes, in float32."""
    return _over_groups(task, plan, _through_keys)


def of_summaries(task: Backward, plan: Plan) -> Gradients:
    return _over_groups(task, plan, _through_summaries)


def _over_groups(
    task: Backward, plan: Plan, through: Callable[[_Group, Plan, _Sums], _Sums]
) -> Gradients:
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
            words = task.words[batch, kv * shared + jnp.arange(shared), number]
            words &= bits.between(low, high, words.shape[1])
            has_say = mask.has_say(plan.step, positions)
            group = _Group(mask, arrays[0], arrays[1], starts[0], rows, has_say, low, high, words)
            d_rows, *rest = through(group, plan, (jnp.zeros_like(rows.query), *sums[1:]))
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
    shared = len(group.words)

    def one_block(block: jax.Array, sums: _Sums) -> _Sums:
        mine = (lax.dynamic_slice_in_dim(x, block * BLOCK, BLOCK) for x in group.rows)
        rows = _Rows(*(lax.collapse(x, 0, 2) for x in mine))

        def add(ids: jax.Array, is_visible: Any, sums: _Sums) -> _Sums:
            return _tile(group, plan.scoring, rows, ids, jnp.repeat(is_visible, shared, 0), sums)

        first, empty = group.start + block * BLOCK, (jnp.zeros_like(rows.query), *sums[1:])
        d_rows, *rest = tiles.over_exact_region(group.mask, plan.step, first, add, empty)
        d_rows = d_rows.reshape(BLOCK, shared, -1)
        return lax.dynamic_update_slice_in_dim(sums[0], d_rows, block * BLOCK, 0), *rest

    def one_list(head: jax.Array, sums: _Sums) -> _Sums:
        rows = _Rows(*(x[:, head] for x in group.rows))
        rows = rows._replace(lse=jnp.where(group.has_say, rows.lse, jnp.inf))
        add = functools.partial(_tile, group, plan.scoring, rows)
        mine = (sums[0][:, head], *sums[1:])
        d_rows, *rest = tiles.over_stripes(group.words[head], group.low - BLOCK, add, mine)
        return sums[0].at[:, head].set(d_rows), *rest

    return lax.fori_loop(0, shared, one_list, lax.fori_loop(0, plan.step, one_block, sums))


def _tile(
    group: _Group,
    scoring: Scoring,
    rows: _Rows,
    ids: jax.Array,
    counts: jax.Array | None,
    sums: _Sums,
) -> _Sums:
    keys, values = tiles.gather(group.keys, ids), tiles.gather(group.values, ids)
    matmul = functools.partial(jnp.matmul, precision=precision_for(keys.dtype))
    scores = scoring.capped(scores_of(rows.query, keys))
    weights = jnp.exp(scores - rows.lse[:, None])
    weights = weights if counts is None else jnp.where(counts, weights, 0)
    slopes = weights * (scores_of(rows.d_out, values) - rows.delta[:, None])
    if scoring.cap is not None:
        slopes *= 1 - jnp.square(scores * (1 / scoring.cap))
    d_rows, d_keys, d_values = sums
    return (
        d_rows + matmul(slopes, keys.astype(jnp.float32)),
        d_keys.at[ids].add(matmul(slopes.T, rows.query), mode="promise_in_bounds"),
        d_values.at[ids].add(matmul(weights.T, rows.d_out), mode="promise_in_bounds"),
    )


def _through_summaries(group: _Group, plan: Plan, sums: _Sums) -> _Sums:
    """A group has few mean queries, so they take all the keys at once."""
    rows = _Rows(*(x.reshape(plan.step, BLOCK, *x.shape[1:]) for x in group.rows))
    has_say, ids = group.has_say.reshape(plan.step, BLOCK, 1), jnp.arange(len(group.keys))
    is_candidate = (ids >= group.low) & (ids < group.high)
    is_dropped = is_candidate & ~bits.unpack(group.words, len(ids))

    def mean(x: jax.Array, where: jax.Array, axis: int) -> jax.Array:
        count = jnp.maximum(where.sum(axis, keepdims=True), 1)
        return jnp.where(where, x, 0).sum(axis, keepdims=True) / count

    def surrogate(query: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        """Its gradient is the summaries' share."""
        keys, values = (
            jnp.where(is_candidate[:, None] & jnp.isfinite(x), x, 0) for x in (keys, values)
        )
        means = mean(query, has_say[..., None], 1)
        spread = jnp.square(keys - mean(keys, is_candidate[:, None], 0))
        scores = jnp.where(is_dropped, scores_of(means, keys), -jnp.inf)
        state = Softmax.empty(jnp.tile(means, 2)).add(scores, jnp.concatenate([keys, values], 1))
        summary = Summary.of(means, state, mean(spread, is_candidate[:, None], 0))
        weights = jnp.exp(summary.scores(query, has_say, plan.scoring) - rows.lse)
        return (weights * ((rows.d_out * summary.value).sum(-1) - rows.delta)).sum()

    def add(sums: _Sums) -> _Sums:
        arrays = (x.astype(jnp.float32) for x in (rows.query, group.keys, group.values))
        d_rows, d_keys, d_values = jax.grad(surrogate, (0, 1, 2))(*arrays)
        return lax.collapse(d_rows, 0, 2), sums[1] + d_keys, sums[2] + d_values

    return lax.cond(group.high > group.low, add, lambda sums: sums, sums)
