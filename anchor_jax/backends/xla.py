"""The portable backend: plain XLA loops that gather the stripes and never touch a dropped key.

It takes one group of one KV head at a time, so its tiles stay in a CPU's cache. The softmax over
the exact region gives the anchors, and each query head then carries it on over its own stripes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends.interface import Backend
from anchor_jax.core import bits, estimate
from anchor_jax.core.estimate import Blocks, Moments
from anchor_jax.core.geometry import ceil_div, spanned
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import Softmax, scores_of
from anchor_jax.core.summary import Summary
from anchor_jax.core.tasks import (
    Answer,
    Attend,
    Attended,
    AttendOnStripes,
    Plan,
    Select,
    Task,
)
from anchor_jax.pallas_kernels import histogram
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, pad_to

# Keys in one step over the stripes: wide while they last, since XLA's matmuls run fastest there,
# then narrow, so that little of the last tile is wasted.
_WIDE, _NARROW = 512, 256
_CHUNK = 1024  # Candidates in one step of selection.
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
        (_, length, heads, head_dim), size = task.query.shape, plan.step * BLOCK

        def one_head(arrays: tuple[jax.Array, jax.Array]) -> jax.Array:
            def one_group(start: jax.Array) -> jax.Array:
                positions, stop = start + jnp.arange(size), task.mask.stop[0]
                rows = arrays[0][:, positions].astype(jnp.float32) * plan.scoring.scale
                state = _exact_region(arrays[1], None, stop, rows, start, positions, plan.step)
                return state.lse if plan.rule == "variance" else state.top

            return lax.map(one_group, jnp.arange(0, length, size))

        shape = (-1, heads // task.key.shape[2], length, head_dim)
        by_head = task.query[0].swapaxes(0, 1).reshape(shape), task.key[0].swapaxes(0, 1)
        return lax.map(one_head, by_head)


def _run(task: Task, plan: Plan) -> Any:
    query, key, mask = task.query, task.key, task.mask
    value = None if isinstance(task, Select) else task.value
    batch_size, length, heads, _ = query.shape
    keys, kv_heads = key.shape[1:3]
    shared, step, width = heads // kv_heads, plan.step, ceil_div(keys, WORD)
    blocks = min(step, spanned(length, BLOCK))  # A short call has fewer than a group's.

    def one_group(
        batch: jax.Array, kv: jax.Array, head: _Head, group: jax.Array, answer: Answer
    ) -> Answer:
        start = head.mask.group_starts(step, group[None])
        candidates, start = head.mask.candidates(step, start)[0], start[0]
        first = jnp.clip(head.mask.start // BLOCK * BLOCK, start, start + (step - blocks) * BLOCK)
        positions = first + jnp.arange(blocks * BLOCK)
        is_real = (positions >= head.mask.start) & (positions < head.mask.stop)
        at = jnp.where(is_real, positions - head.mask.start, length)  # Past the end is dropped.
        my_heads = kv * shared + jnp.arange(shared)
        rows = query.at[batch, at[None], my_heads[:, None]].get(mode="clip")
        rows = rows.astype(jnp.float32) * plan.scoring.scale

        state = _exact_region(head.keys, head.values, head.mask.stop, rows, start, positions, step)
        by_block = (shared, blocks, BLOCK, 1)
        pooling = Blocks(
            rows.reshape(*by_block, -1),
            is_real.reshape(blocks, BLOCK),
            jax.tree.map(lambda x: x[candidates // BLOCK], head.moments),
        )
        if isinstance(task, AttendOnStripes):
            kept = task.words[batch, my_heads, group]
        else:
            anchors = (state.top if plan.rule == "mean" else state.lse).reshape(by_block)
            limit = task.limit[batch, my_heads]
            kept = _select(head, pooling, anchors, candidates, limit, plan)[:, :width]
        kept &= bits.between(BLOCK, BLOCK + candidates, width)
        if not isinstance(answer, Attended):
            return answer.at[batch, my_heads, group].set(kept)

        state = lax.map(lambda x: _stripes(head, *x), (rows, kept, state))
        out, lse = state.out, state.lse
        if plan.summaries:
            dropped = ~kept & bits.between(BLOCK, BLOCK + candidates, width)
            out, lse = _summarise(head, pooling, dropped, candidates).added_to(
                *(x.reshape(*by_block[:3], *x.shape[2:]) for x in (rows, out, lse))
            )
            out, lse = out.reshape(rows.shape), lse.reshape(rows.shape[:2])
        where = (batch, at[None], my_heads[:, None])
        return Attended(
            answer.out.at[where].set(out.astype(query.dtype), mode="drop"),
            answer.lse.at[where].set(lse, mode="drop"),
            answer.kept.at[batch, my_heads, group].set(bits.count(kept)),
        )

    def one_head(index: jax.Array, answer: Answer) -> Answer:
        batch, kv = jnp.divmod(index, kv_heads)
        head = _prepare(
            Mask(mask.start[batch], mask.stop[batch]),
            key[batch, :, kv],
            None if value is None else value[batch, :, kv],
        )
        size = step * BLOCK
        live = (head.mask.stop - 1) // size - head.mask.start // size + 1
        live = jnp.where(head.mask.stop > head.mask.start, live, 0)
        return lax.fori_loop(0, live, functools.partial(one_group, batch, kv, head), answer)

    lists = (batch_size, heads, plan.groups)
    answer: Answer
    if value is None:
        answer = jnp.zeros((*lists, width), jnp.uint32)
    else:
        lse = jnp.zeros(query.shape[:3], jnp.float32)
        answer = Attended(jnp.zeros_like(query), lse, jnp.zeros(lists, jnp.int32))
    return lax.fori_loop(0, batch_size * kv_heads, one_head, answer)


def _prepare(mask: Mask, keys: jax.Array, values: jax.Array | None) -> _Head:
    moments = estimate.moments_of(keys[:, None])
    chunk = min(_CHUNK, ceil_div(len(keys), WORD) * WORD)

    def by_chunk(x: jax.Array) -> jax.Array:
        padded = pad_to(x.astype(jnp.float32), 0, len(x) + -len(x) % chunk)
        return padded.reshape(-1, chunk, x.shape[1])

    centred, pairs = by_chunk(keys) - moments.origin[0], None
    if values is not None:
        pairs = by_chunk(jnp.concatenate([keys, values], 1))
        pairs = jnp.where(jnp.isfinite(pairs), pairs, 0)
    return _Head(mask, keys, values, moments, jnp.stack([centred, jnp.square(centred)], 1), pairs)


def _over_chunks[T](
    head: _Head, candidates: jax.Array, body: Callable[[jax.Array, T], T], initial: T
) -> T:
    chunks = -(-(BLOCK + candidates) // head.powers.shape[2])
    return lax.fori_loop(0, jnp.where(candidates > 0, chunks, 0), body, initial)


def _gather(x: jax.Array | None, ids: jax.Array) -> jax.Array | None:
    return None if x is None else x.at[ids].get(mode="promise_in_bounds")


def _exact_region(
    keys: jax.Array,
    values: jax.Array | None,
    stop: jax.Array,
    rows: jax.Array,
    start: jax.Array,
    positions: jax.Array,
    step: int,
) -> Softmax:
    """The softmax of rows [heads, R, D] over the sink and the window."""
    shared, count, head_dim = rows.shape
    entries = jnp.arange((2 + step) * BLOCK)
    ids = entries + jnp.where(entries < BLOCK, 0, jnp.maximum(start - 2 * BLOCK, 0))
    readable = jnp.minimum(ids, stop - 1)  # Padding may hold NaN: never read it.
    keys, values = keys[readable], _gather(values, readable)

    strips = []
    height = ceil_div(count // BLOCK, _STRIPS) * BLOCK
    for low in range(0, count, height):
        high = min(low + height, count)
        width = len(entries) - (count - high)
        strip = rows[:, low:high].reshape(-1, head_dim)
        is_visible = ids[:width] <= jnp.tile(positions[low:high], shared)[:, None]
        scores = jnp.where(is_visible, scores_of(strip, keys[:width]), -jnp.inf)
        state = Softmax.empty(strip).add(scores, None if values is None else values[:width])
        strips.append([x.reshape(shared, high - low, *x.shape[1:]) for x in state])
    return Softmax(*(jnp.concatenate(parts, 1) for parts in zip(*strips, strict=True)))


def _select(
    head: _Head,
    pooling: Blocks,
    anchors: jax.Array,
    candidates: jax.Array,
    limit: jax.Array,
    plan: Plan,
) -> jax.Array:
    """The words [heads, W] of the keys that the rule keeps, right for the candidates."""
    (chunks, _, chunk, head_dim), shared = head.powers.shape, len(limit)
    pooled = pooling.pooled(plan.rule, anchors, plan.weighs_rows)

    def estimates(test: estimate.Test, i: jax.Array) -> jax.Array:
        """[heads, tests, chunk]"""
        terms = (
            scores_of(weights.reshape(-1, head_dim), head.powers[i, power])
            for power, weights in enumerate(test.weights)
        )
        return functools.reduce(jnp.add, terms).reshape(shared, -1, chunk)

    def weigh(i: jax.Array, mass: jax.Array) -> jax.Array:
        ids, margins = i * chunk + jnp.arange(chunk), estimates(pooled, i) - pooled.level
        return mass + histogram.mass_by_bin(margins, (ids >= BLOCK) & (ids < BLOCK + candidates))

    theta = limit
    if plan.by_budget:
        empty = jnp.zeros((shared, histogram.BINS, pooled.level.shape[1]))
        theta = histogram.theta_for(_over_chunks(head, candidates, weigh, empty), limit[:, None])
    tests = [(pooled, pooled.thresholds(theta[:, None, None]))]
    if plan.probes:
        probes = pooling.probes(anchors, plan.probes)
        nats = estimate.probe_theta(limit, plan.by_budget)[:, None, None, None]
        tests.append((probes, probes.thresholds(nats).reshape(shared, -1, 1)))

    def keep(i: jax.Array, words: jax.Array) -> jax.Array:
        # "Not below", rather than "above", so that a NaN keeps its key.
        drops = [(estimates(test, i) < thresholds).all(1) for test, thresholds in tests]
        return words.at[:, i].set(bits.pack(~functools.reduce(jnp.logical_and, drops)))

    words = jnp.zeros((shared, chunks, chunk // WORD), jnp.uint32)
    return _over_chunks(head, candidates, keep, words).reshape(shared, -1)


def _summarise(head: _Head, pooling: Blocks, dropped: jax.Array, candidates: jax.Array) -> Summary:
    """[heads, blocks, 1, ...], of the keys in the words `dropped` [heads, W]."""
    pairs = head.pairs
    assert pairs is not None
    (chunks, chunk, width), means = pairs.shape, pooling.mean
    rows = means.reshape(-1, width // 2)
    dropped = pad_to(dropped, 1, chunks * chunk // WORD).reshape(len(means), chunks, -1)

    def add(i: jax.Array, state: Softmax) -> Softmax:
        scores = scores_of(rows, head.powers[i, 0]).reshape(len(means), -1, chunk)
        scores = jnp.where(bits.unpack(dropped[:, i, None], chunk), scores, -jnp.inf)
        return state.add(scores.reshape(-1, chunk), pairs[i])

    state = _over_chunks(head, candidates, add, Softmax.empty(jnp.tile(rows, 2)))
    state = state._replace(top=state.top + (rows * pooling.keys.origin).sum(-1))
    state = jax.tree.map(lambda x: x.reshape(*means.shape[:3], *x.shape[1:]), state)
    return Summary.of(means, state, pooling.keys.variance)


def _stripes(head: _Head, rows: jax.Array, words: jax.Array, state: Softmax) -> Softmax:
    """Carries one query head's softmax on over its stripes."""
    counts = lax.population_count(words).astype(jnp.int32)
    ends = jnp.cumsum(counts)
    count = ends[-1]

    def add(first: jax.Array, width: int, state: Softmax) -> Softmax:
        ranks = first + jnp.arange(width)
        ids = jnp.where(ranks < count, _nth_key(words, ends, ranks), 0)
        scores = scores_of(rows, head.keys.at[ids].get(mode="promise_in_bounds"))
        if width == _NARROW:
            scores = jnp.where(ranks < count, scores, -jnp.inf)
        return state.add(scores, _gather(head.values, ids))

    wide = count // _WIDE
    state = lax.fori_loop(0, wide, lambda i, s: add(i * _WIDE, _WIDE, s), state)
    narrow = (wide * (_WIDE // _NARROW), -(-count // _NARROW))
    return lax.fori_loop(*narrow, lambda i, s: add(i * _NARROW, _NARROW, s), state)


def _nth_key(words: jax.Array, ends: jax.Array, ranks: jax.Array) -> jax.Array:
    """The key of each rank among the set bits: find its word, then halve the word five times."""
    index = jnp.minimum(jnp.searchsorted(ends, ranks, "right", method="scan"), len(words) - 1)
    word, left = words[index], (ends[index] - ranks).astype(jnp.uint32)  # Set bits from it upwards.
    bit = jnp.zeros_like(word)
    for half in (16, 8, 4, 2, 1):
        bit = jnp.where(lax.population_count(word >> (bit + half)) >= left, bit + half, bit)
    return index * WORD + bit.astype(jnp.int32)
