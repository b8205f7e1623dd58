"""The portable backend: plain XLA loops that gather the stripes and never touch a dropped key.

It takes a few groups of one KV head at a time, a *round*. Each group's softmax over its exact
region gives the anchors, and each query head then carries it on over its own stripes: those tiles
stay in a CPU's cache. Selection has few rows a group, so it takes the whole round at once.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends import tiles
from anchor_jax.backends.interface import Backend
from anchor_jax.core import bits, estimate
from anchor_jax.core.estimate import Blocks, Moments, Test
from anchor_jax.core.geometry import ceil_div, spanned
from anchor_jax.core.mask import Mask, hull
from anchor_jax.core.online_softmax import Softmax, scores_of
from anchor_jax.core.summary import Summary
from anchor_jax.core.tasks import (
    Answer,
    Attend,
    Attended,
    AttendOnStripes,
    Plan,
    Select,
)
from anchor_jax.pallas_kernels import histogram
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, pad_to

_CHUNK = 1024  # Candidates in one step of selection.
_ROUND = 16  # Blocks.
_STRIPS = 4  # The exact region is a triangle; this many strips of rows leave out most of the rest.


class _Head(NamedTuple):
    """One KV head of one sequence, with what selection needs of its keys."""

    mask: Mask
    keys: jax.Array  # [S, D]
    values: jax.Array | None
    moments: Moments  # [S // 128 + 1, 1, D]
    powers: jax.Array  # [chunks, 2, chunk, D]: the keys less the origin, and their squares.
    pairs: jax.Array | None  # [chunks, chunk, 2 * D]: keys and values, with zeros for NaN.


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
                return state.lse if plan.rule == "variance" else state.top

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
        pooling = Blocks(
            rows.reshape(*by_block, -1),
            has_say.reshape(by_block[:3]),
            jax.tree.map(lambda x: x[estimate.entries_for(high), None], head.moments),
            plan.scoring,
        )
        if isinstance(task, AttendOnStripes):
            kept = task.words.at[lists].get(mode="clip")
        elif mask.sliding_window is not None:
            kept = jnp.zeros((groups, shared, width), jnp.uint32)
        else:
            anchors = (state.top if plan.rule == "mean" else state.lse).reshape(by_block)
            if task.sink_logits is not None:
                anchors = estimate.with_sink_logits(anchors, task.sink_logits[lists[:2]], plan.rule)
            kept = _select(head, pooling, anchors, low, high, task.limit[lists[:2]], plan)
        is_candidate = bits.between(low[:, None], high[:, None], width)
        kept = kept[..., :width] & is_candidate
        if not isinstance(answer, Attended):
            return answer.at[lists].set(kept, mode="drop")

        def finish_list(index: jax.Array, state: Softmax) -> Softmax:
            i, n = jnp.divmod(index, shared)
            mine = jax.tree.map(lambda x: x[i, :, n], state)
            found = _stripes(head, rows[i, :, n], kept[i, n], low[i] - BLOCK, plan, mine)
            if mask.segments is not None:
                found = jax.tree.map(
                    lambda *x: jnp.where(has_say[i], x[0].T, x[1].T).T, found, mine
                )
            return jax.tree.map(lambda x, new: x.at[i, :, n].set(new), state, found)

        state = lax.fori_loop(0, live * shared, finish_list, state)
        out, lse = state.out.reshape(*by_block, -1), state.lse.reshape(by_block)
        if plan.summaries:
            summary = _summarise(head, pooling, ~kept & is_candidate, low, high)
            summary = jax.tree.map(lambda x: x[:, :, None], summary)
            scores = summary.scores(pooling.rows, pooling.has_say[..., None], plan.scoring)
            out, lse = summary.added_to(scores, out, lse)
        where = (batch, at.reshape(by_block[:3]), kv)
        return Attended(
            answer.out.at[where].set(out.astype(query.dtype), mode="drop"),
            answer.lse.at[where].set(lse, mode="drop"),
            answer.kept.at[lists].set(bits.count(kept), mode="drop"),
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
        return over_heads(jnp.zeros((*kept.shape, width), jnp.uint32))
    lse = jnp.zeros(query.shape[:4], jnp.float32)
    out, lse, kept = over_heads(Attended(jnp.zeros_like(query), lse, kept))
    return Attended(lax.collapse(out, 2, 4), lax.collapse(lse, 2, 4), kept)


def _prepare(mask: Mask, keys: jax.Array, values: jax.Array | None) -> _Head:
    moments = estimate.moments_of(keys[:, None], mask.segments)
    chunk = min(_CHUNK, ceil_div(len(keys), WORD) * WORD)

    def by_chunk(x: jax.Array) -> jax.Array:
        padded = pad_to(x.astype(jnp.float32), 0, len(x) + -len(x) % chunk)
        return padded.reshape(-1, chunk, x.shape[1])

    centred, pairs = by_chunk(estimate.centred(keys[:, None], moments)[:, 0]), None
    if values is not None:
        pairs = by_chunk(jnp.concatenate([keys, values], 1))
        pairs = jnp.where(jnp.isfinite(pairs), pairs, 0)
    return _Head(mask, keys, values, moments, jnp.stack([centred, jnp.square(centred)], 1), pairs)


def _over_chunks[T](
    head: _Head, low: jax.Array, high: jax.Array, body: Callable[[jax.Array, T], T], initial: T
) -> T:
    (first, stop), chunk = hull(low, high), head.powers.shape[2]
    return lax.fori_loop(first // chunk, -(-stop // chunk), body, initial)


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
        scores = jnp.where(
            is_visible, plan.scoring.capped(scores_of(strip, keys[:width])), -jnp.inf
        )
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
            scores = plan.scoring.capped(scores_of(block, tiles.gather(keys, ids)))
            scores = jnp.where(jnp.repeat(is_visible, shared, 0), scores, -jnp.inf)
            return state.add(scores, _gather(values, ids))

        return tiles.over_exact_region(mask, plan.step, first, add, Softmax.empty(block))

    blocks = (rows.reshape(count // BLOCK, -1, head_dim), positions[::BLOCK])
    state = lax.map(lambda x: one_block(*x), blocks)
    return Softmax(*(x.reshape(count, shared, *x.shape[2:]) for x in state))


def _select(
    head: _Head,
    pooling: Blocks,
    anchors: jax.Array,
    low: jax.Array,
    high: jax.Array,
    limit: jax.Array,
    plan: Plan,
) -> jax.Array:
    """The words [groups, heads, W] of the keys that the rule keeps, right for the candidates."""
    (chunks, _, chunk, head_dim), lists = head.powers.shape, (len(low), len(limit))

    def by_list(test: Test) -> Test:
        """Weights [powers, groups * heads * tests, D], and the level [groups, heads, tests, 1]."""
        weights = test.weights.reshape(len(test.weights), lists[0], -1, lists[1], head_dim)
        per_test = jax.tree.map(
            lambda x: x.reshape(weights.shape[1:4]).swapaxes(1, 2)[..., None], test[1:]
        )
        return Test(lax.collapse(weights.swapaxes(2, 3), 1, 4), *per_test)

    def estimates(test: Test, i: jax.Array) -> jax.Array:
        terms = (scores_of(x, head.powers[i, power]) for power, x in enumerate(test.weights))
        sums = functools.reduce(jnp.add, terms).reshape(*lists, -1, chunk)
        return sums if test.offset is None else plan.scoring.capped(sums + test.offset)

    def weigh(i: jax.Array, mass: jax.Array) -> jax.Array:
        ids, margins = i * chunk + jnp.arange(chunk), estimates(pooled, i) - pooled.level
        is_candidate = (ids >= low[:, None, None]) & (ids < high[:, None, None])
        return mass + histogram.mass_by_bin(margins, is_candidate)

    pooled, theta = by_list(pooling.pooled(plan.rule, anchors, plan.weighs_rows)), limit
    if plan.by_budget:
        empty = jnp.zeros((*lists, histogram.BINS, pooled.level.shape[2]))
        theta = histogram.theta_for(_over_chunks(head, low, high, weigh, empty), limit[:, None])
    tests = [(pooled, pooled.thresholds(theta[..., None, None]))]
    if plan.probes:
        probes = by_list(pooling.probes(anchors, plan.probes))
        nats = estimate.probe_theta(limit, plan.by_budget)
        tests.append((probes, probes.thresholds(nats[:, None, None])))

    def keep(i: jax.Array, words: jax.Array) -> jax.Array:
        # "Not below", rather than "above", so that a NaN keeps its key. XLA fuses and vectorises
        # a chain of slices, but not a reduction of booleans.
        belows = (estimates(test, i) < thresholds for test, thresholds in tests)
        dropped = functools.reduce(
            jnp.logical_and, (y for x in belows for y in jnp.unstack(x, axis=2))
        )
        return words.at[:, :, i].set(bits.pack(lax.optimization_barrier(~dropped)))

    words = jnp.zeros((*lists, chunks, chunk // WORD), jnp.uint32)
    return _over_chunks(head, low, high, keep, words).reshape(*lists, -1)


def _summarise(
    head: _Head, pooling: Blocks, dropped: jax.Array, low: jax.Array, high: jax.Array
) -> Summary:
    """[groups, blocks, heads, ...], of the keys in the words `dropped` [groups, heads, W]."""
    pairs = head.pairs
    assert pairs is not None
    (chunks, chunk, width), means = pairs.shape, pooling.mean
    rows = means.reshape(-1, width // 2)
    dropped = pad_to(dropped, 2, chunks * chunk // WORD).reshape(*dropped.shape[:2], chunks, -1)

    def add(i: jax.Array, state: Softmax) -> Softmax:
        scores = scores_of(rows, head.powers[i, 0]).reshape(*means.shape[:3], chunk)
        scores = jnp.where(bits.unpack(dropped[:, None, :, i], chunk), scores, -jnp.inf)
        return state.add(scores.reshape(-1, chunk), pairs[i])

    state = _over_chunks(head, low, high, add, Softmax.empty(jnp.tile(rows, 2)))
    state = jax.tree.map(lambda x: x.reshape(*means.shape[:3], *x.shape[1:]), state)
    state = state._replace(top=state.top + (means * pooling.keys.origin).sum(-1))
    return Summary.of(means, state, pooling.keys.variance)


def _stripes(
    head: _Head, rows: jax.Array, words: jax.Array, sink: jax.Array, plan: Plan, state: Softmax
) -> Softmax:
    """Carries one query head's softmax on over its stripes."""

    def add(ids: jax.Array, counts: jax.Array | None, state: Softmax) -> Softmax:
        scores = plan.scoring.capped(scores_of(rows, tiles.gather(head.keys, ids)))
        return state.add(scores, _gather(head.values, ids), counts)

    # Every row has met the sink, so it cannot move a maximum, and only its weight needs a mask.
    return tiles.over_stripes(words, sink, add, state)
