"""The backward pass in plain XLA, over the tiles of the forward pass.

A row with the weight `p = exp(score - lse)` for a value `v` gives that score the gradient
`p * (d_out . v - delta)`. A stripe's weight is a constant in its score.

It takes one group of one KV head at a time. R counts the group's rows, H the query heads of the KV
head, and C the keys of a tile. Each level carries `Gradients` of just the rows that it covers.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends import tiles
from anchor_jax.backends.tasks import Backward, Gradients, Plan
from anchor_jax.core import bits
from anchor_jax.core.geometry import by_kv_head
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import precision_for, scores_of
from anchor_jax.core.scoring import Scoring
from anchor_jax.pallas_kernels.blocks import BLOCK


class _Rows(NamedTuple):
    """All that is known of some rows."""

    query: jax.Array  # [..., D]
    d_out: jax.Array  # [..., D]
    lse: jax.Array  # [...]
    delta: jax.Array  # [...]


class _Columns(NamedTuple):
    """The query and `d_out` of some rows, transposed.

    On a CPU, XLA's matmul is twice as fast if it need not transpose its left operand. So the
    gradients of a tile's keys and values come from these, and not from the transposed scores.
    """

    query: jax.Array  # [D, rows]
    d_out: jax.Array

    @classmethod
    def of(cls, rows: _Rows) -> "_Columns":
        return lax.optimization_barrier(cls(rows.query.T, rows.d_out.T))


class _Head(NamedTuple):
    """One KV head of one sequence."""

    sequence: jax.Array  # Its index in B.
    kv_head: jax.Array  # Its index in K.
    mask: Mask  # With no batch axis.
    keys: jax.Array  # [S, D]
    values: jax.Array  # [S, D]


class _Group(NamedTuple):
    start: jax.Array  # The position of its first row.
    indices: jax.Array  # [R]: of the rows, in the query array. T for one that is not real.
    # float32 [R, H], with the query scaled. A row that is not real has zeros, and an infinite lse.
    rows: _Rows
    has_say: jax.Array  # bool [R]
    low: jax.Array  # Its first candidate.
    planes: jax.Array  # [H, planes, W]


def gradients(task: Backward, plan: Plan) -> Gradients:
    """In float32."""
    batch_size, _, kv_heads, _ = task.key.shape
    group_rows = plan.step * BLOCK
    by_head = (by_kv_head(x, kv_heads) for x in (task.query, task.d_out, task.lse, task.delta))
    all_rows = _Rows(*by_head)  # [B, T, K, H]

    def one_head(index: jax.Array, total: Gradients) -> Gradients:
        sequence, kv_head = jnp.divmod(index, kv_heads)
        mask = task.mask.of_sequence(sequence)
        at_head = (sequence, slice(None), kv_head)
        head = _Head(sequence, kv_head, mask, task.key[at_head], task.value[at_head])

        def one_group(number: jax.Array, sums: Gradients) -> Gradients:
            """`sums` has all the queries' gradients, and this head's keys' and values'."""
            group = _group(task, plan, all_rows, head, number)
            own = sums._replace(query=jnp.zeros_like(group.rows.query))
            own = _through_exact_region(head, group, plan, own)
            own = _through_stripes(head, group, plan, own)
            d_rows = own.query * plan.scoring.scale  # From the scaled rows to the query.
            d_query = sums.query.at[sequence, group.indices, kv_head].set(d_rows, mode="drop")
            return own._replace(query=d_query)

        has_rows = mask.stop > mask.start
        groups = (mask.stop - 1) // group_rows - mask.start // group_rows + 1
        groups = jnp.where(has_rows, groups, 0)
        zeros = jnp.zeros(head.keys.shape, jnp.float32)
        sums = lax.fori_loop(0, groups, one_group, Gradients(total.query, zeros, zeros))
        return Gradients(
            sums.query, total.key.at[at_head].set(sums.key), total.value.at[at_head].set(sums.value)
        )

    zeros = (jnp.zeros(x.shape, jnp.float32) for x in (all_rows.query, task.key, task.value))
    total = lax.fori_loop(0, batch_size * kv_heads, one_head, Gradients(*zeros))
    return total._replace(query=lax.collapse(total.query, 2, 4))  # K * H is N.


def _group(task: Backward, plan: Plan, all_rows: _Rows, head: _Head, number: jax.Array) -> _Group:
    """`number` counts from the first query's group."""
    _, length, _, heads = all_rows.lse.shape
    mask = head.mask
    starts = mask.group_starts(plan.step, number[None])  # [1]
    positions = starts + jnp.arange(plan.step * BLOCK)
    # The query array starts at the position `mask.start`.
    indices = jnp.where(mask.is_real(positions), positions - mask.start, length)

    def take(x: jax.Array, fill: float = 0) -> jax.Array:
        taken = x.at[head.sequence, indices, head.kv_head].get(mode="fill", fill_value=fill)
        return taken.astype(jnp.float32)

    rows = _Rows(
        query=take(all_rows.query) * plan.scoring.scale,
        d_out=take(all_rows.d_out),
        lse=take(all_rows.lse, fill=math.inf),
        delta=take(all_rows.delta),
    )
    low, high = (x[0] for x in mask.candidates(plan.step, starts))
    query_heads = head.kv_head * heads + jnp.arange(heads)  # Indices in N.
    planes = task.planes.at[head.sequence, query_heads, number].get(mode="clip")
    planes &= bits.between(low, high, planes.shape[2])
    has_say = mask.has_say(plan.step, positions)
    return _Group(starts[0], indices, rows, has_say, low, planes)


def _through_exact_region(head: _Head, group: _Group, plan: Plan, sums: Gradients) -> Gradients:
    """Sets `sums.query` [R, H, D], a block at a time, and adds to the other two."""
    heads = len(group.planes)

    def one_block(block: jax.Array, sums: Gradients) -> Gradients:
        sliced = (lax.dynamic_slice_in_dim(x, block * BLOCK, BLOCK) for x in group.rows)
        rows = _Rows(*(lax.collapse(x, 0, 2) for x in sliced))  # [128 * H]
        columns = _Columns.of(rows)

        def add(ids: jax.Array, is_visible: jax.Array, sums: Gradients) -> Gradients:
            biases = jnp.where(jnp.repeat(is_visible, heads, 0), 0, -jnp.inf)
            return _add_tile(head, plan.scoring, rows, columns, ids, biases, sums)

        first_position = group.start + block * BLOCK
        own = sums._replace(query=jnp.zeros_like(rows.query))
        own = tiles.over_exact_region(head.mask, plan.step, first_position, add, own)
        d_rows = own.query.reshape(BLOCK, heads, -1)
        d_query = lax.dynamic_update_slice_in_dim(sums.query, d_rows, block * BLOCK, 0)
        return own._replace(query=d_query)

    return lax.fori_loop(0, plan.step, one_block, sums)


def _through_stripes(head: _Head, group: _Group, plan: Plan, sums: Gradients) -> Gradients:
    """Adds to all three, a query head at a time."""

    def one_list(query_head: jax.Array, sums: Gradients) -> Gradients:
        rows = _Rows(*(x[:, query_head] for x in group.rows))  # [R]
        # Rows of a later segment do not see these stripes.
        rows = rows._replace(lse=jnp.where(group.has_say, rows.lse, jnp.inf))
        add = functools.partial(_add_tile, head, plan.scoring, rows, _Columns.of(rows))
        own = sums._replace(query=sums.query[:, query_head])
        own = tiles.over_stripes(group.planes[query_head], group.low - BLOCK, add, own)
        return own._replace(query=sums.query.at[:, query_head].set(own.query))

    return lax.fori_loop(0, len(group.planes), one_list, sums)


def _add_tile(
    head: _Head,
    scoring: Scoring,
    rows: _Rows,
    columns: _Columns,
    ids: jax.Array,
    biases: jax.Array,
    sums: Gradients,
) -> Gradients:
    """Adds what the keys `ids` [C] give. `biases`, [rows, C] or [C], are added to their scores."""
    keys = tiles.gather(head.keys, ids)  # [C, D]
    values = tiles.gather(head.values, ids)
    scores = scoring.capped(scores_of(rows.query, keys))  # [rows, C]
    # Minus infinity, or a weight of 0, would not cancel a NaN from a pair that is not attended.
    is_attended = (biases > -jnp.inf) & (rows.lse[:, None] != jnp.inf)
    weights = jnp.where(is_attended, jnp.exp(scores + biases - rows.lse[:, None]), 0)

    d_scores = weights * (scores_of(rows.d_out, values) - rows.delta[:, None])
    if scoring.cap is not None:
        d_scores *= 1 - jnp.square(scores * (1 / scoring.cap))  # The slope of tanh.
    d_scores = jnp.where(is_attended, d_scores, 0)

    matmul = functools.partial(jnp.matmul, precision=precision_for(keys.dtype))
    # [D, C]. The barrier keeps XLA from folding the transposes below back into the matmuls.
    d_keys, d_values = lax.optimization_barrier(
        (matmul(columns.query, d_scores), matmul(columns.d_out, weights))
    )
    return Gradients(
        query=sums.query + matmul(d_scores, keys.astype(jnp.float32)),
        key=sums.key.at[ids].add(d_keys.T, mode="promise_in_bounds"),
        value=sums.value.at[ids].add(d_values.T, mode="promise_in_bounds"),
    )
