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
    Plan,
    Select,
    SelectAndAttend,
    Task,
)
from anchor_jax.pallas_kernels import histogram
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, Operands

# A launch's lists have room for every key. They may take 512 MiB, or up to 2 GiB where less would
# leave a launch with too few lists to fill the GPU.
_LIST_BYTES, _MOST_LIST_BYTES, _ENOUGH_LISTS = 1 << 29, 1 << 31, 512


class _Launch(NamedTuple):
    starts: jax.Array  # [B, groups]
    blocks: Blocks  # Rows [B, groups, step, 128, N, D]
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
            out, lse = self._attend_launch(task, plan, launch.starts, kept, out)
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
        moments = estimate.moments_of(task.key)

        def stripes_of(number: jax.Array) -> tuple[_Launch, jax.Array]:
            numbers = number * groups + jnp.arange(groups)
            starts = mask.group_starts(plan.step, numbers)
            launch = _Launch(starts, _blocks(task, plan, starts, moments), moments.origin[:, 0])
            if isinstance(task, AttendOnStripes):
                kept = jnp.take(task.words, numbers, axis=2, mode="clip")
            else:
                kept = self._select_launch(task, plan, launch)
            stops = BLOCK + mask.candidates(plan.step, starts)
            return launch, kept & bits.between(BLOCK, stops[:, None], ceil_div(keys, WORD))

        return jnp.arange(launches), stripes_of

    def _anchors(self, task: Task, plan: Plan, starts: jax.Array) -> jax.Array:
        return self.kernels.score_anchors(
            *(task.query, task.key, _spans(task.mask, starts)),
            blocks=starts.shape[1] * plan.step,
            step=plan.step,
            scale=plan.scoring.scale,
            log_sum_exp=plan.rule == "variance",
            options=self.options,
        )

    def _select_launch(
        self, task: Select | SelectAndAttend, plan: Plan, launch: _Launch
    ) -> jax.Array:
        """The words [B, N, groups, W] of one launch, right for each group's candidates."""
        (starts, blocks, origin), key = launch, task.key
        (batch_size, groups), kv_heads = starts.shape, key.shape[2]
        shared = task.query.shape[2] // kv_heads
        with jax.named_scope("anchor"):
            anchors = self._anchors(task, plan, starts).swapaxes(1, 2)
            anchors = anchors.reshape(blocks.rows.shape[:-1])

        # The kernels' lists run over (group, query head), so that neighbours stop together.
        def by_list(test: Test) -> Test:
            split = (batch_size, groups, -1, kv_heads, shared)
            weights = test.weights.reshape(len(test.weights), *split, key.shape[3])
            return Test(
                lax.collapse(weights.transpose(1, 4, 0, 3, 2, 5, 6), 4, 6),
                lax.collapse(test.level.reshape(split).transpose(0, 3, 2, 1, 4), 3, 5),
            )

        candidates = task.mask.candidates(plan.step, starts)
        stops = jnp.repeat(jnp.where(candidates > 0, BLOCK + candidates, 0), shared, axis=1)
        limit = jnp.tile(task.limit.reshape(batch_size, kv_heads, shared), groups)

        def passing(test: Test, theta: jax.Array) -> jax.Array:
            thresholds = test.thresholds(theta[:, :, None])
            parts = (slice(i, i + MAX_STEP) for i in range(0, thresholds.shape[2], MAX_STEP))
            select = functools.partial(self.kernels.select_keys, key, origin, options=self.options)
            words = (select(test.weights[:, :, :, x], thresholds[:, :, x], stops) for x in parts)
            return functools.reduce(jnp.bitwise_or, words)

        with jax.named_scope("select"):
            pooled = by_list(blocks.pooled(plan.rule, anchors, plan.weighs_rows))
            if plan.by_budget:
                mass, bins = self.kernels.weigh_keys(
                    key, origin, *pooled, stops, options=self.options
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
        stops = BLOCK + task.mask.candidates(plan.step, launch.starts)[:, None]
        dropped = ~kept & bits.between(BLOCK, stops, width)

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
            by_row(jnp.where(stops > BLOCK, stops, 0)[..., None])[:, 0],
            scale=plan.scoring.scale,
            options=self.options,
        )
        means = means.astype(jnp.float32) * plan.scoring.scale
        return jax.tree.map(by_block, Summary.of(means, Softmax(*state), variance))

    def _attend_launch(
        self, task: Attend, plan: Plan, starts: jax.Array, kept: jax.Array, out: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Writes one launch's rows into `out`, and also returns their log-sum-exp."""
        query, key, value, mask, _ = task
        step, width, lists = plan.step, kept.shape[-1], kept.shape[:3]
        with jax.named_scope("lists"):
            candidates = mask.candidates(step, starts)[:, None]
            stops = jnp.minimum(starts + step * BLOCK, mask.stop[:, None])[:, None]
            visible = bits.between(0, stops, width) & (
                kept | ~bits.between(BLOCK, BLOCK + candidates, width)
            )
            stops = jnp.broadcast_to(stops, lists).ravel()
            ids = self.kernels.expand_lists(visible.reshape(-1, width), stops, options=self.options)
            dropped = (candidates - bits.count(kept)).ravel()
            order = _schedule(stops - dropped, lists[2] * query.shape[2] // key.shape[2])

        with jax.named_scope("attend"):
            return self.kernels.attend_lists(
                Operands(query, key, value, _spans(mask, starts), ids, dropped, order, out),
                step=step,
                scale=plan.scoring.scale,
                options=self.options,
            )


def _blocks(task: Task, plan: Plan, starts: jax.Array, moments: Moments) -> Blocks:
    query, mask = task.query, task.mask
    shape = (*starts.shape, plan.step, BLOCK)
    positions = starts[:, :1] + jnp.arange(starts.shape[1] * plan.step * BLOCK)
    is_real = (positions >= mask.start[:, None]) & (positions < mask.stop[:, None])
    sequences = jnp.arange(len(query))[:, None]
    rows = query.at[sequences, positions - mask.start[:, None]].get(
        mode="clip", wrap_negative_indices=False
    )
    entries = mask.candidates(plan.step, starts) // BLOCK
    shared = query.shape[2] // task.key.shape[2]
    return Blocks(
        rows.reshape(*shape, *query.shape[2:]).astype(jnp.float32) * plan.scoring.scale,
        is_real.reshape(shape),
        Moments(*(jnp.repeat(x[sequences, entries], shared, axis=2)[:, :, None] for x in moments)),
    )


def _with_summaries(
    task: Attend, plan: Plan, summary: Summary, blocks: jax.Array, out: jax.Array, lse: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adds to each row the summary of its block, which `blocks` [B, T] numbers."""
    sequences = jnp.arange(len(out))[:, None]
    mine = Summary(*(x.swapaxes(1, 2).at[sequences, blocks].get(mode="clip") for x in summary))
    is_real = (jnp.arange(out.shape[1]) < (task.mask.stop - task.mask.start)[:, None])[..., None]
    new, new_lse = mine.added_to(task.query.astype(jnp.float32) * plan.scoring.scale, out, lse)
    return jnp.where(is_real[..., None], new, 0).astype(out.dtype), jnp.where(is_real, new_lse, 0)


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
