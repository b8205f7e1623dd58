"""The portable backend: plain XLA loops that gather the stripes and never touch a dropped key.

It takes one KV head of one sequence at a time, and of that a few groups at a time, a *round*:

1. `_exact_regions`: each group's softmax over its sink and window, which gives the anchors.
2. `_stripes`: selection. It has few rows a group, so it takes the whole round at once.
3. `_over_stripes`: each query head carries its softmax on over its own stripes.

Steps 1 and 3 take one group at a time, so that their tiles stay in a CPU's cache. In the shapes
here, G counts a round's groups, R the rows of one, H the query heads of one KV head, and W the
32-bit words that hold a bit for each key.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends import tiles
from anchor_jax.backends.interface import Backend
from anchor_jax.backends.tasks import Attend, Attended, AttendOnStripes, Plan, Select
from anchor_jax.backends.xla_exact import exact_region, scores_under
from anchor_jax.backends.xla_sweep import Keys
from anchor_jax.core import bits
from anchor_jax.core.geometry import by_kv_head, ceil_div, spanned
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import Softmax
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD
from anchor_jax.selection import estimate
from anchor_jax.selection.estimate import Blocks, Moments
from anchor_jax.selection.select import tests_for

_ROUND_BLOCKS = 16


class _Call(NamedTuple):
    """What is the same for all heads and rounds."""

    task: Select | Attend
    plan: Plan
    query: jax.Array  # [B, T, K, H, D]
    groups: int  # G
    blocks: int  # R / 128. A short call has fewer than a whole group's.
    words: int  # W

    @classmethod
    def of(cls, task: Select | Attend, plan: Plan) -> "_Call":
        keys, kv_heads = task.key.shape[1:3]
        rounds = ceil_div(plan.groups * plan.step, max(_ROUND_BLOCKS, plan.step))
        return cls(
            task,
            plan,
            query=by_kv_head(task.query, kv_heads),
            groups=ceil_div(plan.groups, rounds),
            blocks=min(plan.step, spanned(task.query.shape[1], BLOCK)),
            words=ceil_div(keys, WORD),
        )

    @property
    def heads_per_kv(self) -> int:
        return self.query.shape[3]

    @property
    def by_block(self) -> tuple[int, int, int, int]:
        """The shape [G, R, H], with its rows split into blocks."""
        return self.groups, self.blocks, BLOCK, self.heads_per_kv


class _Head(NamedTuple):
    """One KV head of one sequence, with what selection needs of its keys."""

    sequence: jax.Array  # Its index in B.
    kv_head: jax.Array  # Its index in K.
    mask: Mask  # With no batch axis.
    keys: jax.Array  # [S, D]
    values: jax.Array | None  # [S, D], unless the task only selects.
    moments: Moments  # [S // 128 + 1, 1, D]
    swept: Keys


class _Round(NamedTuple):
    """A few groups of one `_Head`."""

    starts: jax.Array  # [G]: the position at which each starts.
    low: jax.Array  # [G]: its candidates are the keys `[low, high)`.
    high: jax.Array
    live_groups: jax.Array  # How many of them have a real row. Those come first.
    positions: jax.Array  # [G, R]: of the rows, in the sequence.
    indices: jax.Array  # [G, R]: of the rows, in the query array. T for one that is not real.
    has_say: jax.Array  # bool [G, R]
    rows: jax.Array  # float32 [G, R, H, D], scaled.
    lists: tuple[jax.Array, jax.Array, jax.Array]  # Takes [G, H] out of an array [B, N, groups].


@dataclasses.dataclass(frozen=True)
class Xla(Backend):
    def select(self, task: Select, plan: Plan) -> jax.Array:
        call = _Call.of(task, plan)

        def one_round(head: _Head, round_: _Round, planes: jax.Array) -> jax.Array:
            exact = _exact_regions(call, head, round_)
            return planes.at[round_.lists].set(_stripes(call, head, round_, exact), mode="drop")

        batch_size, _, heads, _ = task.query.shape
        shape = (batch_size, heads, plan.groups, plan.selection.planes, call.words)
        return _over_rounds(call, one_round, jnp.zeros(shape, jnp.uint32))

    def attend(self, task: Attend, plan: Plan) -> Attended:
        call = _Call.of(task, plan)

        def one_round(head: _Head, round_: _Round, so_far: Attended) -> Attended:
            exact = _exact_regions(call, head, round_)
            planes = _stripes(call, head, round_, exact)
            softmax = _over_stripes(call, head, round_, planes, exact)

            out = softmax.out.reshape(*call.by_block, -1)
            lse = softmax.lse.reshape(call.by_block)
            # Rows that are not real have an index past the end, so they stay zeros.
            rows = (head.sequence, round_.indices.reshape(call.by_block[:3]), head.kv_head)
            return Attended(
                out=so_far.out.at[rows].set(out.astype(task.query.dtype), mode="drop"),
                lse=so_far.lse.at[rows].set(lse, mode="drop"),
                kept=so_far.kept.at[round_.lists].set(bits.count(bits.union(planes)), mode="drop"),
            )

        batch_size, _, heads, _ = task.query.shape
        zeros = Attended(
            kept=jnp.zeros((batch_size, heads, plan.groups), jnp.int32),
            lse=jnp.zeros(call.query.shape[:4], jnp.float32),  # [B, T, K, H]
            out=jnp.zeros_like(call.query),  # [B, T, K, H, D]
        )
        out, lse, kept = _over_rounds(call, one_round, zeros)
        return Attended(lax.collapse(out, 2, 4), lax.collapse(lse, 2, 4), kept)  # K * H is N.

    def anchors(self, task: Select, plan: Plan) -> jax.Array:
        group_rows = plan.step * BLOCK

        def one_head(query: jax.Array, keys: jax.Array) -> jax.Array:
            """From [T, H, D] and [S, D]."""

            def one_group(start: jax.Array) -> jax.Array:
                positions = start + jnp.arange(group_rows)
                mask = task.mask.of_sequence(0)
                rows = query[positions].astype(jnp.float32) * plan.scoring.scale
                exact = exact_region(keys, None, mask, rows, start, positions, plan)
                return plan.selection.rule.anchors(exact)

            return lax.map(one_group, jnp.arange(0, len(query), group_rows))

        query = by_kv_head(task.query, task.key.shape[2])[0].swapaxes(0, 1)  # [K, T, H, D]
        key = task.key[0].swapaxes(0, 1)  # [K, S, D]
        return lax.map(lambda head: one_head(*head), (query, key))


def _over_rounds[T](call: _Call, visit: Callable[[_Head, _Round, T], T], answer: T) -> T:
    """Has `visit` write each round of each head into the answer, if the round has a real row."""
    batch_size, _, kv_heads, _ = call.task.key.shape
    group_rows = call.plan.step * BLOCK

    def one_head(index: jax.Array, answer: T) -> T:
        head = _head(call.task, *jnp.divmod(index, kv_heads))
        start, stop = head.mask.start, head.mask.stop
        last_group = (stop - 1) // group_rows - start // group_rows  # From the first query's.
        rounds = last_group // call.groups + 1

        def one_round(number: jax.Array, answer: T) -> T:
            return visit(head, _round(call, head, number), answer)

        return lax.fori_loop(0, jnp.where(stop > start, rounds, 0), one_round, answer)

    return lax.fori_loop(0, batch_size * kv_heads, one_head, answer)


def _head(task: Select | Attend, sequence: jax.Array, kv_head: jax.Array) -> _Head:
    mask = task.mask.of_sequence(sequence)
    keys = task.key[sequence, :, kv_head]
    values = None if isinstance(task, Select) else task.value[sequence, :, kv_head]
    # `estimate` wants an axis of KV heads.
    moments = estimate.moments_of(keys[:, None], mask.segments)
    centred = estimate.centred(keys[:, None], moments)[:, 0]
    return _Head(sequence, kv_head, mask, keys, values, moments, Keys.of(centred, keys.dtype))


def _round(call: _Call, head: _Head, number: jax.Array) -> _Round:
    mask = head.mask
    step = call.plan.step
    groups = number * call.groups + jnp.arange(call.groups)  # Counted from the first query's.
    starts = mask.group_starts(step, groups)
    low, high = mask.candidates(step, starts)
    live_groups = (starts < mask.stop).sum()

    # A short call takes only those blocks of a group that can hold its rows.
    first_block = mask.start // BLOCK * BLOCK
    first_rows = jnp.clip(first_block, starts, starts + (step - call.blocks) * BLOCK)
    positions = first_rows[:, None] + jnp.arange(call.blocks * BLOCK)
    is_real = mask.is_real(positions)
    has_say = mask.has_say(step, positions.ravel()).reshape(positions.shape)

    # The query array starts at the position `mask.start`.
    indices = jnp.where(is_real, positions - mask.start, call.query.shape[1])
    rows = call.query.at[head.sequence, indices, head.kv_head].get(mode="clip")
    rows = rows.astype(jnp.float32) * call.plan.scoring.scale

    query_heads = head.kv_head * call.heads_per_kv + jnp.arange(call.heads_per_kv)  # Indices in N.
    lists = (head.sequence, query_heads, groups[:, None])
    return _Round(starts, low, high, live_groups, positions, indices, has_say, rows, lists)


def _exact_regions(call: _Call, head: _Head, round_: _Round) -> Softmax:
    """Each row's softmax over its sink and window: [G, R, H]."""

    def one_group(group: jax.Array, softmax: Softmax) -> Softmax:
        found = exact_region(
            head.keys,
            head.values,
            head.mask,
            round_.rows[group],
            round_.starts[group],
            round_.positions[group],
            call.plan,
        )
        return jax.tree.map(lambda x, new: x.at[group].set(new), softmax, found)

    return lax.fori_loop(0, round_.live_groups, one_group, Softmax.empty(round_.rows))


def _stripes(call: _Call, head: _Head, round_: _Round, exact: Softmax) -> jax.Array:
    """The planes of the round's lists, uint32 [G, H, planes, W]."""
    task = call.task
    selection = call.plan.selection
    if isinstance(task, AttendOnStripes):
        planes = task.planes.at[round_.lists].get(mode="clip")
    elif task.mask.sliding_window is not None:  # There are no candidates.
        shape = (call.groups, call.heads_per_kv, selection.planes, call.words)
        planes = jnp.zeros(shape, jnp.uint32)
    else:
        # [G, 1, 1, D], of each group's candidates.
        moments = jax.tree.map(lambda x: x[estimate.last_block_of(round_.high), None], head.moments)
        blocks = Blocks.of(
            rows=round_.rows.reshape(*call.by_block, -1),
            has_say=round_.has_say.reshape(call.by_block[:3]),
            keys=moments,
            scoring=call.plan.scoring,
        )
        heads = round_.lists[:2]  # Takes [H] out of an array [B, N].
        tests = tests_for(
            selection,
            blocks,
            anchors=selection.rule.anchors(exact).reshape(call.by_block),
            candidates=(round_.low, round_.high),
            limit=task.limit[heads],
            sink_logits=None if task.sink_logits is None else task.sink_logits[heads],
        )
        planes = head.swept.sweep(round_.low, round_.high, tests)
    planes = planes[..., : call.words]  # A sweep covers whole tiles, candidates or not.
    return planes & bits.between(round_.low, round_.high, call.words)[:, None, None]


def _over_stripes(
    call: _Call, head: _Head, round_: _Round, planes: jax.Array, exact: Softmax
) -> Softmax:
    """Carries the softmax [G, R, H] on over the stripes, one group and query head at a time."""
    values = head.values
    assert values is not None

    def one_list(index: jax.Array, softmax: Softmax) -> Softmax:
        group, query_head = jnp.divmod(index, call.heads_per_kv)
        before = jax.tree.map(lambda x: x[group, :, query_head], softmax)  # [R]
        rows = round_.rows[group, :, query_head]  # [R, D]
        own_planes = planes[group, query_head]

        def add(ids: jax.Array, log_weights: jax.Array, state: Softmax) -> Softmax:
            scores = scores_under(call.plan.scoring, rows, tiles.gather(head.keys, ids))
            return state.add(scores, tiles.gather(values, ids), log_weights)

        def if_it_has_a_say(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(round_.has_say[group], new.T, old.T).T

        # The sink's first key fills up the last tile. Every row has met it, so it cannot move a
        # maximum, and only its weight needs a mask.
        sink = round_.low[group] - BLOCK
        after = tiles.over_stripes(own_planes, sink, add, before)
        if head.mask.segments is not None:  # Rows of a later segment do not see these stripes.
            after = jax.tree.map(if_it_has_a_say, after, before)
        return jax.tree.map(lambda x, new: x.at[group, :, query_head].set(new), softmax, after)

    return lax.fori_loop(0, round_.live_groups * call.heads_per_kv, one_list, exact)
