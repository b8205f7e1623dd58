"""Drives a set of GPU kernels: `Driver.attend` is the whole of a prompt's attention on a GPU.

Once, for the whole call (`selector.py`):

    1. anchor    `anchor_score` finds each row's anchor, and each block's statistics.
    2. tests     XLA makes of those the tests that a candidate must pass.

Then for each launch, which is a few groups of every sequence and head (`launches.py`):

    3. select    `anchor_select` gives each key a code: dropped, or a stripe of some weight.
    4. lists     `anchor_expand` turns the codes into each group's list of the keys that it sees.
    5. attend    `anchor_attend` attends over the lists, and writes its rows of the output in place.

A profile shows the stages by these names. `pallas_kernels/__init__.py` has the kernels' words.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends.kernels import WithKernels
from anchor_jax.backends.launches import Launches, groups_that_fit, joined
from anchor_jax.backends.selector import Selector, score_anchors, selector
from anchor_jax.backends.tasks import (
    Attend,
    Attended,
    AttendOnStripes,
    Backward,
    Gradients,
    Plan,
    Select,
    Task,
)
from anchor_jax.core import bits
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.mask import Mask
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, Lists, Operands, Residuals
from anchor_jax.selection import estimate


class _Found(NamedTuple):
    """What a launch leaves beside the output."""

    lse: jax.Array  # float32 [B, N, its groups * step * 128]
    dropped: jax.Array  # int32 [B, N, its groups]: see `Lists`.


@dataclasses.dataclass(frozen=True)
class Driver(WithKernels):
    groups_per_launch: int | None = None  # None: as many as `launches.py` has memory for.

    def attend(self, task: Attend, plan: Plan) -> Attended:
        batch_size, length, heads, _ = task.query.shape
        launches = self._launches(task, plan)
        select = self._selector(task, plan, launches)  # Stages 1 and 2 run here.

        def one_launch(out: jax.Array, launch: jax.Array) -> tuple[jax.Array, _Found]:
            lists = self._lists(task, plan, launches, select, launch)  # Stages 3 and 4.
            operands = _operands(task, plan, launches, launch, lists, out)
            with jax.named_scope("attend"):
                out, lse = self.kernels.attend_lists(
                    operands,
                    step=plan.step,
                    scale=plan.scoring.scale,
                    cap=plan.scoring.cap,
                    options=self.options,
                )
            # From lists to (B, N, the launch's groups).
            lse = lse.reshape(batch_size, heads, -1)
            return out, _Found(lse, lists.dropped.reshape(batch_size, heads, -1))

        out = lax.empty(task.query.shape, task.query.dtype)  # [B, T, N, D]. Every row is written.
        out, found = launches.scan(one_launch, out)
        lse = _by_row(joined(found.lse), task.mask, plan.step, length)  # [B, T, N]
        kept = _count_stripes(joined(found.dropped), launches)[:, :, : plan.groups]  # [B, N, G]
        return Attended(out, lse, kept)

    def select(self, task: Select, plan: Plan) -> jax.Array:
        launches = self._launches(task, plan)
        select = self._selector(task, plan, launches)
        _, planes = launches.scan(lambda _, launch: (None, select(launch)), None)

        # The kernel's planes are longer, and hold anything for a key that is no candidate.
        words = ceil_div(task.key.shape[1], WORD)
        candidates = bits.between(launches.groups.low, launches.groups.high, words)  # [B, G, W]
        planes = joined(planes)[..., :words] & candidates[:, None, :, None]  # [B, N, G, planes, W]
        return planes[:, :, : plan.groups]

    def gradients(self, task: Backward, plan: Plan) -> Gradients:
        if not hasattr(self.kernels, "key_gradients"):
            return super().gradients(task, plan)
        launches = self._launches(task, plan)
        select = self._selector(task, plan, launches)

        def one_launch(so_far: Gradients, launch: jax.Array) -> tuple[Gradients, None]:
            lists = self._lists(task, plan, launches, select, launch)
            operands = _operands(task, plan, launches, launch, lists, so_far.query)
            residuals = _residuals(task, plan, launches, launch)
            with jax.named_scope("gradients"):
                d_key, d_value = self.kernels.key_gradients(
                    operands,
                    residuals,
                    so_far.key,
                    so_far.value,
                    step=plan.step,
                    scale=plan.scoring.scale,
                    cap=plan.scoring.cap,
                    options=self.options,
                )
                d_query = self.kernels.query_gradients(
                    operands,
                    residuals,
                    step=plan.step,
                    scale=plan.scoring.scale,
                    cap=plan.scoring.cap,
                    options=self.options,
                )
            return Gradients(d_query, d_key, d_value), None

        # One launch writes each query's gradient, but many add to a key's and a value's.
        zeros = jnp.zeros(task.key.shape, jnp.float32)
        empty = Gradients(lax.empty(task.query.shape, task.query.dtype), zeros, zeros)
        gradients, _ = launches.scan(one_launch, empty)
        return gradients

    def anchors(self, task: Select, plan: Plan) -> jax.Array:
        launches = Launches.of(task.mask, plan.step, plan.groups, most_per_launch=plan.groups)
        return score_anchors(self, task, plan, launches, estimate.moments_of(task.key)).anchors

    def _launches(self, task: Task, plan: Plan) -> Launches:
        batch_size, _, heads, _ = task.query.shape
        keys = task.key.shape[1]
        that_fit = groups_that_fit(batch_size * heads, keys, _count_planes(task, plan))
        return Launches.of(task.mask, plan.step, plan.groups, self.groups_per_launch or that_fit)

    def _selector(self, task: Task, plan: Plan, launches: Launches) -> Selector:
        """Where each launch's codes come from. The kernel runs only if they must be found."""
        groups = launches.groups_per_launch
        if task.mask.sliding_window is not None:  # There are no candidates, and so no stripes.
            batch_size, _, heads, _ = task.query.shape
            words = ceil_div(task.key.shape[1], WORD)
            # With one plane, the lists have no biases.
            plane_count = _count_planes(task, plan) if isinstance(task, Select) else 1
            return lambda _: jnp.zeros((batch_size, heads, groups, plane_count, words), jnp.uint32)

        if isinstance(task, AttendOnStripes | Backward):

            def given(launch: jax.Array) -> jax.Array:
                its_groups = launch * groups + jnp.arange(groups)
                return jnp.take(task.planes, its_groups, axis=2, mode="clip")

            return given

        return selector(self, task, plan, launches)

    def _lists(
        self, task: Task, plan: Plan, launches: Launches, select: Selector, launch: jax.Array
    ) -> Lists[jax.Array]:
        with jax.named_scope("select"):
            planes = select(launch)  # uint32 [B, N, its groups, planes, W]
        with jax.named_scope("lists"):
            return self.kernels.expand_lists(
                planes,
                launches.table,
                launch,
                keys=task.key.shape[1],
                kv_heads=task.key.shape[2],
                nats=plan.scoring.cap or plan.scoring.scale,
                has_lead_in=not task.mask.is_plain,
                options=self.options,
            )


def _count_planes(task: Task, plan: Plan) -> int:
    """The bits of a key's code."""
    if isinstance(task, AttendOnStripes | Backward):
        return task.planes.shape[3]
    return plan.selection.planes


def _operands(
    task: Attend | Backward,
    plan: Plan,
    launches: Launches,
    launch: jax.Array,
    lists: Lists[jax.Array],
    out: jax.Array,
) -> Operands[jax.Array]:
    """Tells the attention kernels how positions become entries of the lists."""
    batch_size, _, heads, _ = task.query.shape
    mask = task.mask

    # Each key that a list drops moves its window one entry nearer the list's start.
    shifts = lists.dropped.reshape(batch_size, heads, -1)  # [B, N, its groups]
    first_entries = None
    if not mask.is_plain:
        lead_ins = shifts % BLOCK  # Entries that move it back again: see `expand_lists`.
        shifts -= lead_ins
        first_keys = mask.firsts(launches.positions_of(launch, mask, plan.step))
        first_keys = first_keys.reshape(batch_size, 1, launches.groups_per_launch, -1)
        # From positions to entries, [B, N, its groups, step * 128]. A row's first key is in the
        # window; or else it begins the sink, which comes right after the lead-in.
        first_entries = jnp.maximum(first_keys - shifts[..., None], lead_ins[..., None])
        first_entries = first_entries.reshape(len(lists.ids), -1)

    order = jnp.argsort(lists.ranks).astype(jnp.int32)
    launch_start = launches.start_of(launch, mask, plan.step)[:, 0]
    return Operands(
        query=task.query,
        key=task.key,
        value=task.value,
        spans=jnp.stack([mask.start, mask.stop, launch_start], axis=1),
        ids=lists.ids,
        shifts=shifts.ravel(),
        order=order,
        out=out,
        first_entries=first_entries,
        biases=lists.biases,
    )


def _residuals(
    task: Backward, plan: Plan, launches: Launches, launch: jax.Array
) -> Residuals[jax.Array]:
    mask = task.mask
    positions = launches.positions_of(launch, mask, plan.step)  # [B, its groups * step * 128]

    def by_list(x: jax.Array, fill: float) -> jax.Array:
        """[B, T, N] to [lists, step * 128], with `fill` in the rows that are not real."""
        sequences = jnp.arange(len(x))[:, None]
        rows = positions - mask.start[:, None]  # From positions to rows of the query array.
        x = x.at[sequences, rows].get(mode="clip", wrap_negative_indices=False)
        x = jnp.where(mask.is_real(positions)[..., None], x, fill)  # [B, positions, N]
        return x.swapaxes(1, 2).reshape(-1, plan.step * BLOCK)

    return Residuals(task.d_out, lse=by_list(task.lse, jnp.inf), delta=by_list(task.delta, 0))


def _by_row(x: jax.Array, mask: Mask, step: int, length: int) -> jax.Array:
    """[B, N, the rows of whole groups] to [B, T, N]. The query array may start inside a group."""
    places = mask.start[:, None] % (step * BLOCK) + jnp.arange(length)  # [B, T]
    return jnp.take_along_axis(x, places[:, None], 2, mode="fill", fill_value=0).swapaxes(1, 2)


def _count_stripes(dropped: jax.Array, launches: Launches) -> jax.Array:
    """From `Lists.dropped`, [B, N, groups]: of the keys before a window, 128 are the sink."""
    low = launches.groups.low[:, None]
    high = launches.groups.high[:, None]
    return jnp.where(high > low, high - BLOCK - dropped, 0)
