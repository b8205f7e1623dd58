"""The portable backend: plain XLA loops that gather the stripes and never touch a dropped key.

It takes a few groups of one KV head at a time, a *round*. Each group's softmax over its exact
region gives the anchors, and each query head then carries it on over its own stripes: those tiles
stay in a CPU's cache. Selection has few rows a group, so it takes the whole round at once.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends import tiles
from anchor_jax.backends.interface import Backend
from anchor_jax.backends.tasks import Answer, Attend, Attended, AttendOnStripes, Plan, Select
from anchor_jax.backends.xla_sweep import Keys
from anchor_jax.core import bits
from anchor_jax.core.geometry import ceil_div, spanned
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import Softmax, query_scores
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD
from anchor_jax.selection import estimate
from anchor_jax.selection.estimate import Blocks, Moments
from anchor_jax.selection.select import tests_for

_ROUND = 16  # Blocks.
_STRIPS = 4  # The exact region is a triangle; this many strips of rows leave out most of the rest.


class _Head(NamedTuple):
    """One KV head of one sequence, with what selection needs of its keys."""

    mask: Mask
    keys: jax.Array  # [S, D]
    values: jax.Array | None
    moments: Moments  # [S // 128 + 1, 1, D]
    swept: Keys


@dataclasses.dataclass(frozen=True)
class Xla(Backend):
    def select(self, task: Select, plan: Plan) -> jax.Array:
        return _run(task, plan)

    def attend(self, task: Attend, plan: Plan) -> Attended:
        return _run(task, plan)

    def anchors(self, task: Select, plan: Plan) -> jax.Array:
        length, size = task.query.shape[1], plan.step * BLOCK

        def one_head(arrays: list[jax.Array]) -> jax.Array:
            def one_group(start: jax.Array) -> jax.Array:
                positions, mask = start + jnp.arange(size), task.mask.of_sequence(0)
                rows = arrays[0][positions].astype(jnp.float32) * plan.scoring.scale
                state = _exact_region(arrays[1], None, mask, rows, start, positions, plan)
                return plan.selection.rule.anchors(state)

            return lax.map(one_group, jnp.arange(0, length, size))

        kv_heads = task.key.shape[2]
        by_head = [x[0].swapaxes(0, 1) for x in (_by_kv_head(task.query, kv_heads), task.key)]
        return lax.map(one_head, by_head)


def _by_kv_head(x: jax.Array, kv_heads: int) -> jax.Array:
    """[B, T, N, ...] to [B, T, K, N / K, ...]."""
    return x.reshape(*x.shape[:2], kv_heads, -1, *x.shape[3:])


def _run(task: Select | Attend, plan: Plan) -> Any:
    key, mask = task.key, task.mask
    value = None if isinstance(task, Select) else task.value
    (batch_size, length, heads, _), (keys, kv_heads) = task.query.shape, key.shape[1:3]
    query = _by_kv_head(task.query, kv_heads)
    shared, step, width = heads // kv_heads, plan.step, ceil_div(keys, WORD)
    blocks = min(step, spanned(length, BLOCK))  # A short call has fewer than a group's.
    groups = ceil_div(plan.groups, ceil_div(plan.groups * step, max(_ROUND, step)))
    by_block = (groups, blocks, BLOCK, shared)

    def one_round(
        batch: jax.Array, kv: jax.Array, head: _Head, number: jax.Array, answer: Any
    ) -> Answer:
        numbers = number * groups + jnp.arange(groups)
        starts = head.mask.group_starts(step, numbers)
        (low, high), live = head.mask.candidates(step, starts), (starts < head.mask.stop).sum()
        first = jnp.clip(head.mask.start // BLOCK * BLOCK, starts, starts + (step - blocks) * BLOCK)
        positions = first[:, None] + jnp.arange(blocks * BLOCK)
        is_real = head.mask.is_real(positions)
        has_say = head.mask.has_say(step, positions.ravel()).reshape(positions.shape)
        at = jnp.where(is_real, positions - head.mask.start, length)  # Past the end is dropped.
        rows = query.at[batch, at, kv].get(mode="clip").astype(jnp.float32) * plan.scoring.scale
        lists = (batch, kv * shared + jnp.arange(shared), numbers[:, None])

        def start_group(i: jax.Array, state: Softmax) -> Softmax:
            where = (head.mask, rows[i], starts[i], positions[i], plan)
            found = _exact_region(head.keys, head.values, *where)
            return jax.tree.map(lambda x, new: x.at[i].set(new), state, found)

        state = lax.fori_loop(0, live, start_group, Softmax.empty(rows))
        if isinstance(task, AttendOnStripes):
            planes = task.planes.at[lists].get(mode="clip")
        elif mask.sliding_window is not None:
            planes = jnp.zeros((groups, shared, plan.selection.planes, width), jnp.uint32)
        else:
            moments = jax.tree.map(lambda x: x[estimate.entries_for(high), None], head.moments)
            tests = tests_for(
                plan.selection,
                Blocks.of(
                    rows.reshape(*by_block, -1),
                    has_say.reshape(by_block[:3]),
                    moments,
                    plan.scoring,
                ),
                plan.selection.rule.anchors(state).reshape(by_block),
                (low, high),
                task.limit[lists[:2]],
                None if task.sink_logits is None else task.sink_logits[lists[:2]],
            )
            planes = head.swept.sweep(low, high, tests)
        planes = planes[..., :width] & bits.between(low, high, width)[:, None, None]
        if not isinstance(answer, Attended):
            return answer.at[lists].set(planes, mode="drop")

        def finish_list(index: jax.Array, state: Softmax) -> Softmax:
            i, n = jnp.divmod(index, shared)
            mine = jax.tree.map(lambda x: x[i, :, n], state)
            found = _stripes(head, rows[i, :, n], planes[i, n], low[i] - BLOCK, plan, mine)
            if mask.segments is not None:
                found = jax.tree.map(
                    lambda *x: jnp.where(has_say[i], x[0].T, x[1].T).T, found, mine
                )
            return jax.tree.map(lambda x, new: x.at[i, :, n].set(new), state, found)

        state = lax.fori_loop(0, live * shared, finish_list, state)
        out, lse = state.out.reshape(*by_block, -1), state.lse.reshape(by_block)
        where = (batch, at.reshape(by_block[:3]), kv)
        return Attended(
            answer.out.at[where].set(out.astype(query.dtype), mode="drop"),
            answer.lse.at[where].set(lse, mode="drop"),
            answer.kept.at[lists].set(bits.count(bits.union(planes)), mode="drop"),
        )

    def one_head(index: jax.Array, answer: Answer) -> Answer:
        batch, kv = jnp.divmod(index, kv_heads)
        head = _prepare(
            mask.of_sequence(batch),
            key[batch, :, kv],
            None if value is None else value[batch, :, kv],
        )
        size = step * BLOCK
        rounds = ((head.mask.stop - 1) // size - head.mask.start // size) // groups + 1
        rounds = jnp.where(head.mask.stop > head.mask.start, rounds, 0)
        return lax.fori_loop(0, rounds, functools.partial(one_round, batch, kv, head), answer)

    over_heads = functools.partial(lax.fori_loop, 0, batch_size * kv_heads, one_head)
    kept = jnp.zeros((batch_size, heads, plan.groups), jnp.int32)
    if value is None:
        return over_heads(jnp.zeros((*kept.shape, plan.selection.planes, width), jnp.uint32))
    lse = jnp.zeros(query.shape[:4], jnp.float32)
    out, lse, kept = over_heads(Attended(jnp.zeros_like(query), lse, kept))
    return Attended(lax.collapse(out, 2, 4), lax.collapse(lse, 2, 4), kept)


def _prepare(mask: Mask, keys: jax.Array, values: jax.Array | None) -> _Head:
    moments = estimate.moments_of(keys[:, None], mask.segments)
    swept = Keys.of(estimate.centred(keys[:, None], moments)[:, 0], keys.dtype)
    return _Head(mask, keys, values, moments, swept)


def _gather(x: jax.Array | None, ids: jax.Array) -> jax.Array | None:
    return None if x is None else tiles.gather(x, ids)


def _exact_region(
    keys: jax.Array,
    values: jax.Array | None,
    mask: Mask,
    rows: jax.Array,
    start: jax.Array,
    positions: jax.Array,
    plan: Plan,
) -> Softmax:
    """The softmax of rows [R, heads, D] over the sink and the window."""
    if not mask.is_plain:
        return _ragged_region(keys, values, mask, rows, positions, plan)
    count, shared, head_dim = rows.shape
    entries = jnp.arange((2 + plan.step) * BLOCK)
    ids = entries + jnp.where(entries < BLOCK, 0, jnp.maximum(start - 2 * BLOCK, 0))
    readable = jnp.minimum(ids, mask.stop - 1)  # Padding may hold NaN: never read it.
    keys, values = keys[readable], _gather(values, readable)

    strips = []
    height = ceil_div(count // BLOCK, _STRIPS) * BLOCK
    for low in range(0, count, height):
        high = min(low + height, count)
        width = len(entries) - (count - high)
        strip = rows[low:high].reshape(-1, head_dim)
        is_visible = ids[:width] <= jnp.repeat(positions[low:high], shared)[:, None]
        scores = jnp.where(is_visible, _scores(strip, keys[:width], plan), -jnp.inf)
        state = Softmax.empty(strip).add(scores, None if values is None else values[:width])
        strips.append([x.reshape(high - low, shared, *x.shape[1:]) for x in state])
    return Softmax(*(jnp.concatenate(parts) for parts in zip(*strips, strict=True)))


def _ragged_region(
    keys: jax.Array,
    values: jax.Array | None,
    mask: Mask,
    rows: jax.Array,
    positions: jax.Array,
    plan: Plan,
) -> Softmax:
    """The same, where its width is not known when tracing."""
    count, shared, head_dim = rows.shape

    def one_block(block: jax.Array, first: jax.Array) -> Softmax:
        def add(ids: jax.Array, is_visible: Any, state: Softmax) -> Softmax:
            scores = _scores(block, tiles.gather(keys, ids), plan)
            scores = jnp.where(jnp.repeat(is_visible, shared, 0), scores, -jnp.inf)
            return state.add(scores, _gather(values, ids))

        return tiles.over_exact_region(mask, plan.step, first, add, Softmax.empty(block))

    blocks = (rows.reshape(count // BLOCK, -1, head_dim), positions[::BLOCK])
    state = lax.map(lambda x: one_block(*x), blocks)
    return Softmax(*(x.reshape(count, shared, *x.shape[2:]) for x in state))


def _scores(rows: jax.Array, keys: jax.Array, plan: Plan) -> jax.Array:
    return plan.scoring.capped(query_scores(rows, keys, plan.scoring.scale))


def _stripes(
    head: _Head, rows: jax.Array, planes: jax.Array, sink: jax.Array, plan: Plan, state: Softmax
) -> Softmax:
    """Carries one query head's softmax on over its stripes."""

    def add(ids: jax.Array, log_weights: jax.Array, state: Softmax) -> Softmax:
        scores = _scores(rows, tiles.gather(head.keys, ids), plan)
        return state.add(scores, _gather(head.values, ids), log_weights)

    # Every row has met the sink, so it cannot move a maximum, and only its weight needs a mask.
    return tiles.over_stripes(planes, sink, add, state)
