"""Drives a set of GPU kernels: anchors, selection, lists, attention.

Lists of keys grow with the square of the length, so the groups are taken a launch at a time, and
each launch writes its rows of the output in place. XLA does the bookkeeping between the kernels.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends.kernels import WithKernels
from anchor_jax.backends.tasks import (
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
from anchor_jax.core import bits
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.mask import Mask
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, Operands, Residuals
from anchor_jax.selection import estimate
from anchor_jax.selection.estimate import Blocks, Moments
from anchor_jax.selection.select import Tests, select

# A launch's lists have room for every key. They may take 256 MiB, or up to 2 GiB where less would
# leave a launch with too few lists to fill the GPU.
_LIST_BYTES, _MOST_LIST_BYTES, _ENOUGH_LISTS = 1 << 28, 1 << 31, 512


class _Launch(NamedTuple):
    starts: jax.Array  # [B, groups]
    blocks: Blocks  # Rows [B, groups, step, 128, N, D]
    low: jax.Array  # [B, groups]: see `Mask.candidates`.
    high: jax.Array
    key: jax.Array  # What selection reads.
    origin: jax.Array  # [B, K, D]


@dataclasses.dataclass(frozen=True)
class Driver(WithKernels):
    groups_per_launch: int | None = None  # None: as many as the memory limits above allow.

    def select(self, task: Select, plan: Plan) -> jax.Array:
        launches, stripes_of = self._launches(task, plan)
        return _in_order(lax.map(lambda x: stripes_of(x)[1], launches))[:, :, : plan.groups]

    def attend(self, task: Attend, plan: Plan) -> Attended:
        (batch_size, length, heads, _), dtype = task.query.shape, task.query.dtype
        launches, stripes_of = self._launches(task, plan)

        def one_launch(out: jax.Array, number: jax.Array) -> tuple[jax.Array, Any]:
            launch, planes = stripes_of(number)
            operands = self._operands(task, plan, launch, planes, out)
            with jax.named_scope("attend"):
                out, lse = self.kernels.attend_lists(operands, **self._settings(plan))
            return out, (lse.reshape(batch_size, heads, -1), bits.count(bits.union(planes)))

        out, found = lax.scan(one_launch, lax.empty(task.query.shape, dtype), launches)
        lse, kept = jax.tree.map(_in_order, found)
        rows = task.mask.start[:, None] % (plan.step * BLOCK) + jnp.arange(length)
        lse = jnp.take_along_axis(lse, rows[:, None], 2, mode="fill", fill_value=0).swapaxes(1, 2)
        return Attended(out, lse, kept[:, :, : plan.groups])

    def gradients(self, task: Backward, plan: Plan) -> Gradients:
        if not hasattr(self.kernels, "key_gradients"):
            return super().gradients(task, plan)
        launches, stripes_of = self._launches(task, plan)

        def one_launch(sums: Gradients, number: jax.Array) -> tuple[Gradients, None]:
            launch, planes = stripes_of(number)
            operands = self._operands(task, plan, launch, planes, sums.query)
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
        is_given = isinstance(task, AttendOnStripes | Backward)
        depth = task.planes.shape[3] if is_given else plan.selection.planes  # type: ignore[union-attr]
        most = self.groups_per_launch or _groups_that_fit(batch_size * heads, keys, depth)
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
                planes = jnp.take(task.planes, numbers, axis=2, mode="clip")
            elif mask.sliding_window is not None:
                planes = jnp.zeros((batch_size, heads, groups, depth, width), jnp.uint32)
            else:
                planes = self._select_launch(task, plan, launch)
            return launch, planes & bits.between(low, high, width)[:, None, :, None]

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
            log_sum_exp=plan.selection.rule.sums_anchors,
            **self._settings(plan),
        )

    def _select_launch(
        self, task: Select | SelectAndAttend, plan: Plan, launch: _Launch
    ) -> jax.Array:
        """The planes [B, N, groups, planes, W] of one launch, right for its candidates."""
        with jax.named_scope("anchor"):
            anchors = self._anchors(task, plan, launch.starts).swapaxes(1, 2)
        with jax.named_scope("select"):
            planes = select(
                plan.selection,
                launch.blocks,
                anchors.reshape(launch.blocks.rows.shape[:-1]),
                (launch.low, launch.high),
                task.limit[:, None],
                None if task.sink_logits is None else task.sink_logits[:, None],
                functools.partial(self._sweep, task.mask, launch),
            )
        return planes.swapaxes(1, 2)

    def _sweep(self, mask: Mask, launch: _Launch, tests: Tests) -> jax.Array:
        """A `select.Sweep`, over [B, groups]."""
        batch_size, groups, _, _, heads = tests.thresholds.shape
        kv_heads = launch.key.shape[2]

        # The kernel's lists run over (group, query head), so that neighbours stop together.
        def by_list(x: jax.Array) -> jax.Array:
            """[B, groups, step, n, N, ...] to [B, K, n, step, lists, ...]."""
            split = x.reshape(*x.shape[:4], kv_heads, -1, *x.shape[5:])
            return lax.collapse(jnp.einsum("bgsnkh...->bknsgh...", split), 4, 6)

        def per_list(x: jax.Array) -> jax.Array:
            """[B, groups] to [B, lists]."""
            return jnp.repeat(x, heads // kv_heads, axis=1)

        planes = self.kernels.select_keys(
            launch.key,
            launch.origin,
            by_list(tests.weights),
            by_list(tests.thresholds),
            stops=per_list(jnp.where(launch.high > launch.low, launch.high, 0)),
            lows=None if mask.is_plain else per_list(launch.low),
            offsets=None if tests.offsets is None else by_list(tests.offsets),
            seeds=None if tests.seeds is None else per_list(tests.seeds),
            cap=tests.scoring.cap,
            options=self.options,
        )
        planes = planes.reshape(batch_size, kv_heads, groups, -1, *planes.shape[3:])
        return lax.collapse(planes.swapaxes(1, 2), 2, 4)

    def _operands(
        self,
        task: Attend | Backward,
        plan: Plan,
        launch: _Launch,
        planes: jax.Array,
        out: jax.Array,
    ) -> Operands:
        """With each group's list of all that it sees."""
        query, key, value, mask = task[:4]
        kept = bits.union(planes)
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
            is_weighted = planes.shape[3] > 1 and mask.sliding_window is None
            ids, biases = self.kernels.expand_lists(
                visible.reshape(-1, width),
                lax.collapse(planes, 0, 3) if is_weighted else None,
                stops,
                lead.ravel(),
                nats=plan.scoring.cap or plan.scoring.scale,
                options=self.options,
            )
            if not mask.is_plain:
                is_lead = jnp.arange(BLOCK) < lead.reshape(-1, 1)
                ids = ids.at[:, :BLOCK].set(jnp.where(is_lead, 0, ids[:, :BLOCK]))
                firsts = mask.firsts(_positions(plan, starts)).reshape(len(query), 1, lists[2], -1)
                lows = jnp.maximum(firsts - dropped[..., None], lead[..., None])
                lows = lows.reshape(len(ids), -1)
            order = _schedule(stops - dropped.ravel(), lists[2] * query.shape[2] // key.shape[2])
        spans = _spans(mask, starts)
        return Operands(query, key, value, spans, ids, dropped.ravel(), order, out, lows, biases)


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


def _in_order(per_launch: jax.Array) -> jax.Array:
    """[launches, B, N, n, ...] to [B, N, launches * n, ...]."""
    return lax.collapse(jnp.moveaxis(per_launch, 0, 2), 2, 4)


def _groups_that_fit(lists_per_group: int, keys: int, planes: int) -> int:
    list_bytes = 4 * keys * (1 if planes == 1 else 2)  # A key's id, and its bias if it has one.
    lists = max(_LIST_BYTES // list_bytes, min(_ENOUGH_LISTS, _MOST_LIST_BYTES // list_bytes))
    return max(1, lists // lists_per_group)


def _spans(mask: Mask, starts: jax.Array) -> jax.Array:
    return jnp.stack([mask.start, mask.stop, starts[:, 0]], axis=1)


def _schedule(lengths: jax.Array, lists_per_kv_head: int) -> jax.Array:
    """Longest lists first, so none is left running alone at the end.

    Among lists within a factor of two, those of one KV head go together and share its keys in L2.
    """
    kv_head = jnp.arange(len(lengths)) // lists_per_kv_head
    return jnp.lexsort((-lengths, kv_head, lax.clz(lengths))).astype(jnp.int32)
