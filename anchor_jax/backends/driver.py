"""Drives a set of GPU kernels: anchors, selection, lists, attention.

Lists of keys grow with the square of the length, so the groups are taken a launch at a time, and
each launch writes its rows of the output in place. XLA does the bookkeeping between the kernels.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends.interface import Backend
from anchor_jax.core import bits, estimate
from anchor_jax.core.config import MAX_STEP
from anchor_jax.core.estimate import Blocks, Moments, Test
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import Softmax
from anchor_jax.core.summary import Summary
from anchor_jax.core.tasks import (
    Attend,
    Attended,
    AttendOnStripes,
    Backward,
    Gradients,
    Plan,
    Select,
    SelectAndAttend,
    Task,
)
from anchor_jax.pallas_kernels import histogram
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, Operands, Residuals

# A launch's lists have room for every key. They may take 512 MiB, or up to 2 GiB where less would
# leave a launch with too few lists to fill the GPU.
_LIST_BYTES, _MOST_LIST_BYTES, _ENOUGH_LISTS = 1 << 29, 1 << 31, 512


class _Launch(NamedTuple):
    starts: jax.Array  # [B, groups]
    blocks: Blocks  # Rows [B, groups, step, 128, N, D]
    low: jax.Array  # [B, groups]: see `Mask.candidates`.
    high: jax.Array
    key: jax.Array  # What selection reads.
    origin: jax.Array  # [B, K, D]


@dataclasses.dataclass(frozen=True)
class Driver(Backend):
    """`kernels` is a package of `pallas_kernels`, and `options` one of its `Options`."""

    kernels: ModuleType
    options: Any
    groups_per_launch: int | None = None  # None: as many as the memory limits above allow.
    has_kernels = True

    @property
    def has_callbacks(self) -> bool:  # type: ignore[override]
        return self.options.interpret

    def select(self, task: Select, plan: Plan) -> jax.Array:
        launches, stripes_of = self._launches(task, plan)
        return _in_order(lax.map(lambda x: stripes_of(x)[1], launches))[:, :, : plan.groups]

    def attend(self, task: Attend, plan: Plan) -> Attended:
        (batch_size, length, heads, _), dtype = task.query.shape, task.query.dtype
        launches, stripes_of = self._launches(task, plan)

        def one_launch(out: jax.Array, number: jax.Array) -> tuple[jax.Array, Any]:
            launch, kept = stripes_of(number)
            operands = self._operands(task, plan, launch, kept, out)
            with jax.named_scope("attend"):
                out, lse = self.kernels.attend_lists(operands, **self._settings(plan))
            summary = self._summarise(task, plan, launch, kept) if plan.summaries else None
            return out, (lse.reshape(batch_size, heads, -1), bits.count(kept), summary)

        out, found = lax.scan(one_launch, lax.empty(task.query.shape, dtype), launches)
        lse, kept, summary = jax.tree.map(_in_order, found)
        rows = task.mask.start[:, None] % (plan.step * BLOCK) + jnp.arange(length)
        lse = jnp.take_along_axis(lse, rows[:, None], 2, mode="fill", fill_value=0).swapaxes(1, 2)
        if summary is not None:
            with jax.named_scope("summaries"):
                out, lse = _with_summaries(task, plan, summary, rows // BLOCK, out, lse)
        return Attended(out, lse, kept[:, :, : plan.groups])

    def gradients(self, task: Backward, plan: Plan) -> Gradients:
        if not hasattr(self.kernels, "key_gradients"):
            return super().gradients(task, plan)
        launches, stripes_of = self._launches(task, plan)

        def one_launch(sums: Gradients, number: jax.Array) -> tuple[Gradients, None]:
            launch, kept = stripes_of(number)
            operands = self._operands(task, plan, launch, kept, sums.query)
            positions = _positions(plan, launch.starts)
            is_real = task.mask.is_real(positions)[..., None]
            lse, delta = (
                jnp.where(is_real, _rows_at(x, task.mask, positions), fill)
                .swapaxes(1, 2)
                .reshape(len(operands.ids), -1)
                for x, fill in ((task.lse, jnp.inf), (task.delta, 0))
            )
            given, settings = (operands, Residuals(task.d_out, lse, delta)), self._settings(plan)
            with jax.named_scope("gradients"):
                d_keys = self.kernels.key_gradients(*given, sums.key, sums.value, **settings)
                return Gradients(self.kernels.query_gradients(*given, **settings), *d_keys), None

        zeros = jnp.zeros(task.key.shape, jnp.float32)
        empty = Gradients(lax.empty(task.query.shape, task.query.dtype), zeros, zeros)
        return lax.scan(one_launch, empty, launches)[0]

    def anchors(self, task: Select, plan: Plan) -> jax.Array:
        return self._anchors(task, plan, task.mask.group_starts(plan.step, jnp.arange(plan.groups)))

    def _launches(
        self, task: Task, plan: Plan
    ) -> tuple[jax.Array, Callable[[jax.Array], tuple[_Launch, jax.Array]]]:
        """Their numbers, and a function from one to the launch and its stripes."""
        (batch_size, _, heads, _), keys, mask = task.query.shape, task.key.shape[1], task.mask
        most = self.groups_per_launch or _groups_that_fit(batch_size * heads, keys, plan.step)
        launches = ceil_div(plan.groups, most)
        groups = ceil_div(plan.groups, launches)
        moments = estimate.moments_of(task.key, mask.segments)
        key, origin = task.key, moments.origin[:, 0]
        if mask.segments is not None:  # Each has its own origin, and the kernels take one.
            key, origin = estimate.centred(key, moments).astype(jnp.bfloat16), 0 * origin

        def stripes_of(number: jax.Array) -> tuple[_Launch, jax.Array]:
            numbers = number * groups + jnp.arange(groups)
            starts = mask.group_starts(plan.step, numbers)
            low, high = mask.candidates(plan.step, starts)
            blocks = _blocks(task, plan, starts, high, moments)
            launch, width = _Launch(starts, blocks, low, high, key, origin), ceil_div(keys, WORD)
            if isinstance(task, AttendOnStripes | Backward):
                kept = jnp.take(task.words, numbers, axis=2, mode="clip")
            elif mask.sliding_window is not None:
                kept = jnp.zeros((batch_size, heads, groups, width), jnp.uint32)
            else:
                kept = self._select_launch(task, plan, launch)
            return launch, kept & bits.between(low[:, None], high[:, None], width)

        return jnp.arange(launches), stripes_of

    def _settings(self, plan: Plan) -> dict[str, Any]:
        scoring = plan.scoring
        return {
            "step": plan.step,
            "scale": scoring.scale,
            "cap": scoring.cap,
            "options": self.options,
        }

    def _anchors(self, task: Task, plan: Plan, starts: jax.Array) -> jax.Array:
        low, high = task.mask.candidates(plan.step, starts)
        return self.kernels.score_anchors(
            *(task.query, task.key, _spans(task.mask, starts)),
            jnp.where(high > low, low - BLOCK, -1),
            log_sum_exp=plan.rule == "variance",
            **self._settings(plan),
        )

    def _select_launch(
        self, task: Select | SelectAndAttend, plan: Plan, launch: _Launch
    ) -> jax.Array:
        """The words [B, N, groups, W] of one launch, right for each group's candidates."""
        starts, blocks, low, high, key, origin = launch
        (batch_size, groups), kv_heads = starts.shape, key.shape[2]
        shared = task.query.shape[2] // kv_heads
        with jax.named_scope("anchor"):
            anchors = self._anchors(task, plan, starts).swapaxes(1, 2)
            if task.sink_logits is not None:
                anchors = estimate.with_sink_logits(anchors, task.sink_logits[:, None], plan.rule)
            anchors = anchors.reshape(blocks.rows.shape[:-1])

        # The kernels' lists run over (group, query head), so that neighbours stop together.
        def by_list(test: Test) -> Test:
            split = (batch_size, groups, -1, kv_heads, shared)
            weights = test.weights.reshape(len(test.weights), *split, key.shape[3])
            return Test(
                lax.collapse(weights.transpose(1, 4, 0, 3, 2, 5, 6), 4, 6),
                *jax.tree.map(
                    lambda x: lax.collapse(x.reshape(split).transpose(0, 3, 2, 1, 4), 3, 5),
                    test[1:],
                ),
            )

        stops = jnp.repeat(jnp.where(high > low, high, 0), shared, axis=1)
        lows = None if task.mask.is_plain else jnp.repeat(low, shared, axis=1)
        settings = {"cap": plan.scoring.cap, "options": self.options}
        limit = jnp.tile(task.limit.reshape(batch_size, kv_heads, shared), groups)

        def passing(test: Test, theta: jax.Array) -> jax.Array:
            thresholds = test.thresholds(theta[:, :, None])
            parts = (slice(i, i + MAX_STEP) for i in range(0, thresholds.shape[2], MAX_STEP))
            words = (
                self.kernels.select_keys(
                    *(key, origin, test.weights[:, :, :, x], thresholds[:, :, x], stops, lows),
                    None if test.offset is None else test.offset[:, :, x],
                    **settings,
                )
                for x in parts
            )
            return functools.reduce(jnp.bitwise_or, words)

        with jax.named_scope("select"):
            pooled = by_list(blocks.pooled(plan.rule, anchors, plan.weighs_rows))
            if plan.by_budget:
                mass, bins = self.kernels.weigh_keys(
                    key, origin, *pooled[:2], stops, lows, pooled.offset, **settings
                )
                lowest = histogram.bins_within(mass, limit[..., None])
                words = _keys_from_bin(bins, lowest, key.shape[1])
            else:
                words = passing(pooled, limit)
        if plan.probes:
            with jax.named_scope("probe"):
                probes = by_list(blocks.probes(anchors, plan.probes))
                words |= passing(probes, estimate.probe_theta(limit, plan.by_budget))
        words = words.reshape(batch_size, kv_heads, groups, shared, -1).swapaxes(2, 3)
        return lax.collapse(words, 1, 3)

    def _summarise(self, task: Attend, plan: Plan, launch: _Launch, kept: jax.Array) -> Summary:
        """[B, N, the launch's blocks, ...]."""
        (batch_size, heads, groups, width), kv_heads = kept.shape, task.key.shape[2]
        split = (batch_size, kv_heads, heads // kv_heads, groups, plan.step)
        low, high = launch.low[:, None], launch.high[:, None]
        dropped = ~kept & bits.between(low, high, width)

        # The kernel's rows run over (group, query head, block), so that neighbours stop together.
        def by_row(x: jax.Array) -> jax.Array:
            """From [B, N, groups, step or 1, ...]."""
            x = jnp.broadcast_to(x, (*kept.shape[:3], plan.step, *x.shape[4:]))
            return lax.collapse(x.reshape(*split, *x.shape[4:]).swapaxes(2, 3), 2, 5)

        def by_block(x: jax.Array) -> jax.Array:
            x = x.reshape(batch_size, kv_heads, groups, -1, plan.step, *x.shape[3:]).swapaxes(2, 3)
            return x.reshape(batch_size, heads, -1, *x.shape[5:])

        means, variance = (
            by_row(jnp.moveaxis(x, 3, 1)) for x in (launch.blocks.mean, launch.blocks.keys.variance)
        )
        # The tangent may touch anywhere, so it touches at the rounded mean.
        means = (means / plan.scoring.scale).astype(task.query.dtype)
        state = self.kernels.summarise_keys(
            *(means, task.key, task.value, by_row(dropped[:, :, :, None])),
            *(by_row(x[..., None])[:, 0] for x in (low, high)),
            scale=plan.scoring.scale,
            options=self.options,
        )
        means = means.astype(jnp.float32) * plan.scoring.scale
        return jax.tree.map(by_block, Summary.of(means, Softmax(*state), variance))

    def _operands(
        self, task: Attend | Backward, plan: Plan, launch: _Launch, kept: jax.Array, out: jax.Array
    ) -> Operands:
        """With each group's list of all that it sees."""
        query, key, value, mask = task[:4]
        starts, width, lists = launch.starts, kept.shape[-1], kept.shape[:3]
        with jax.named_scope("lists"):
            low, high = launch.low[:, None], launch.high[:, None]
            stops = jnp.minimum(starts + plan.step * BLOCK, mask.stop[:, None])[:, None]
            visible = bits.between(low - BLOCK, stops, width) & (
                kept | ~bits.between(low, high, width)
            )
            stops = jnp.broadcast_to(stops, lists).ravel()
            dropped = high - BLOCK - bits.count(kept)
            # A list is led in by entries that no row sees, so that the window's keys keep their
            # places in the tiles. Or one segment's stripes would change how another's sums round.
            lead = jnp.zeros_like(dropped) if mask.is_plain else dropped % BLOCK
            dropped, lows = dropped - lead, None
            ids = self.kernels.expand_lists(
                visible.reshape(-1, width), stops, lead.ravel(), options=self.options
            )
            if not mask.is_plain:
                is_lead = jnp.arange(BLOCK) < lead.reshape(-1, 1)
                ids = ids.at[:, :BLOCK].set(jnp.where(is_lead, 0, ids[:, :BLOCK]))
                firsts = mask.firsts(_positions(plan, starts)).reshape(len(query), 1, lists[2], -1)
                lows = jnp.maximum(firsts - dropped[..., None], lead[..., None])
                lows = lows.reshape(len(ids), -1)
            order = _schedule(stops - dropped.ravel(), lists[2] * query.shape[2] // key.shape[2])
        spans = _spans(mask, starts)
        return Operands(query, key, value, spans, ids, dropped.ravel(), order, out, lows)


def _positions(plan: Plan, starts: jax.Array) -> jax.Array:
    return starts[:, :1] + jnp.arange(starts.shape[1] * plan.step * BLOCK)


def _rows_at(x: jax.Array, mask: Mask, positions: jax.Array) -> jax.Array:
    at = (jnp.arange(len(x))[:, None], positions - mask.start[:, None])
    return x.at[at].get(mode="clip", wrap_negative_indices=False)


def _blocks(task: Task, plan: Plan, starts: jax.Array, high: jax.Array, moments: Moments) -> Blocks:
    query, mask, positions = task.query, task.mask, _positions(plan, starts)
    shape, rows = (*starts.shape, plan.step, BLOCK), _rows_at(query, mask, positions)
    at = (jnp.arange(len(query))[:, None], estimate.entries_for(high))
    shared = query.shape[2] // task.key.shape[2]
    return Blocks(
        rows.reshape(*shape, *query.shape[2:]).astype(jnp.float32) * plan.scoring.scale,
        mask.has_say(plan.step, positions).reshape(shape),
        Moments(*(jnp.repeat(x[at], shared, axis=2)[:, :, None] for x in moments)),
        plan.scoring,
    )


def _with_summaries(
    task: Attend, plan: Plan, summary: Summary, blocks: jax.Array, out: jax.Array, lse: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adds to each row the summary of its block, which `blocks` [B, T] numbers."""
    sequences = jnp.arange(len(out))[:, None]
    mine = Summary(*(x.swapaxes(1, 2).at[sequences, blocks].get(mode="clip") for x in summary))
    positions = task.mask.start[:, None] + jnp.arange(out.shape[1])
    has_say = task.mask.has_say(plan.step, positions)[..., None]
    rows = task.query.astype(jnp.float32) * plan.scoring.scale
    new, new_lse = mine.added_to(mine.scores(rows, has_say, plan.scoring), out, lse)
    return jnp.where(has_say[..., None], new, out).astype(out.dtype), jnp.where(
        has_say, new_lse, lse
    )


def _in_order(per_launch: jax.Array) -> jax.Array:
    """[launches, B, N, n, ...] to [B, N, launches * n, ...]."""
    return lax.collapse(jnp.moveaxis(per_launch, 0, 2), 2, 4)


def _groups_that_fit(lists_per_group: int, keys: int, step: int) -> int:
    list_bytes = 4 * keys * ceil_div(step, 16)  # A key's id; or its bin, once for each four blocks.
    lists = max(_LIST_BYTES // list_bytes, min(_ENOUGH_LISTS, _MOST_LIST_BYTES // list_bytes))
    return max(1, lists // lists_per_group)


def _keys_from_bin(bins: jax.Array, lowest: jax.Array, keys: int) -> jax.Array:
    """The words [B, K, lists, W] of the keys in bin `lowest` [B, K, lists] or above."""
    width = ceil_div(keys, WORD)
    bins = bins[:, :, : width * WORD // 4].reshape(*bins.shape[:2], width, WORD // 4, -1)
    first_bits = 4 * jnp.arange(WORD // 4, dtype=jnp.uint32)[:, None]
    words = jnp.uint32(0)
    for byte in range(4):
        is_kept = (bins >> 8 * byte) & 0xFF >= lowest[:, :, None, None]
        words |= is_kept.astype(jnp.uint32) << (first_bits + byte)
    return words.sum(3, dtype=jnp.uint32).swapaxes(2, 3)


def _spans(mask: Mask, starts: jax.Array) -> jax.Array:
    return jnp.stack([mask.start, mask.stop, starts[:, 0]], axis=1)


def _schedule(lengths: jax.Array, lists_per_kv_head: int) -> jax.Array:
    """Longest lists first, so none is left running alone at the end.

    Among lists within a factor of two, those of one KV head go together and share its keys in L2.
    """
    kv_head = jnp.arange(len(lengths)) // lists_per_kv_head
    return jnp.lexsort((-lengths, kv_head, lax.clz(lengths))).astype(jnp.int32)
