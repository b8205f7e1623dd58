"""Drives a set of GPU kernels. Each launch selects, lists and attends for a few groups.

It writes its rows of the output in place. What is the same for all launches is done before them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends.kernels import WithKernels
from anchor_jax.backends.launches import Launches, groups_that_fit
from anchor_jax.backends.selector import anchored, selector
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


class _Call(NamedTuple):
    launches: Launches
    # From a launch's number to its planes [B, N, its groups, planes, W], right for its candidates.
    planes_of: Callable[[jax.Array], jax.Array]

    def scan[T](self, one_launch: Callable[[T, jax.Array], tuple[T, Any]], first: T) -> Any:
        """`lax.scan` over the launches' numbers."""

        # Slicing each from an array of numbers would take a GPU a launch of its own.
        def counted(carry: tuple[jax.Array, T], _: None) -> tuple[tuple[jax.Array, T], Any]:
            number, state = carry
            state, found = one_launch(state, number)
            return (number + 1, state), found

        (_, last), found = lax.scan(counted, (jnp.int32(0), first), length=self.launches.launches)
        return last, found


@dataclasses.dataclass(frozen=True)
class Driver(WithKernels):
    groups_per_launch: int | None = None  # None: as many as `launches.py` has memory for.

    def select(self, task: Select, plan: Plan) -> jax.Array:
        call, width = self._call(task, plan), ceil_div(task.key.shape[1], WORD)
        _, planes = call.scan(lambda _, number: (None, call.planes_of(number)), None)
        groups = call.launches.groups
        is_candidate = bits.between(groups.low, groups.high, width)[:, None, :, None]
        return (_in_order(planes)[..., :width] & is_candidate)[:, :, : plan.groups]

    def attend(self, task: Attend, plan: Plan) -> Attended:
        batch_size, length, heads, _ = task.query.shape
        call = self._call(task, plan)

        def one_launch(out: jax.Array, number: jax.Array) -> tuple[jax.Array, Any]:
            lists = self._lists(task, plan, call, number)
            operands = _operands(task, plan, lists, number, out)
            with jax.named_scope("attend"):
                out, lse = self.kernels.attend_lists(operands, **self._settings(plan))
            return out, [x.reshape(batch_size, heads, -1) for x in (lse, lists.dropped)]

        out, found = call.scan(one_launch, lax.empty(task.query.shape, task.query.dtype))
        lse, dropped = map(_in_order, found)  # [B, N, groups * step * 128] and [B, N, groups]
        rows = task.mask.start[:, None] % (plan.step * BLOCK) + jnp.arange(length)
        lse = jnp.take_along_axis(lse, rows[:, None], 2, mode="fill", fill_value=0).swapaxes(1, 2)
        low, high = call.launches.groups.low[:, None], call.launches.groups.high[:, None]
        kept = jnp.where(high > low, high - BLOCK - dropped, 0)
        return Attended(out, lse, kept[:, :, : plan.groups])

    def gradients(self, task: Backward, plan: Plan) -> Gradients:
        if not hasattr(self.kernels, "key_gradients"):
            return super().gradients(task, plan)
        call = self._call(task, plan)

        def one_launch(sums: Gradients, number: jax.Array) -> tuple[Gradients, None]:
            lists = self._lists(task, plan, call, number)
            operands = _operands(task, plan, lists, number, sums.query)
            positions = _positions(task.mask, plan, number, call.launches.per_launch)
            lse = _by_list(task.lse, task.mask, positions, jnp.inf)
            delta = _by_list(task.delta, task.mask, positions, 0)
            residuals = Residuals(
                task.d_out, *(x.reshape(len(lists.ids), -1) for x in (lse, delta))
            )
            given, settings = (operands, residuals), self._settings(plan)
            with jax.named_scope("gradients"):
                d_keys = self.kernels.key_gradients(*given, sums.key, sums.value, **settings)
                return Gradients(self.kernels.query_gradients(*given, **settings), *d_keys), None

        zeros = jnp.zeros(task.key.shape, jnp.float32)
        empty = Gradients(lax.empty(task.query.shape, task.query.dtype), zeros, zeros)
        return call.scan(one_launch, empty)[0]

    def anchors(self, task: Select, plan: Plan) -> jax.Array:
        launches = Launches.of(task.mask, plan.step, plan.groups, plan.groups)
        return anchored(self, task, plan, launches, estimate.moments_of(task.key)).anchors

    def _call(self, task: Task, plan: Plan) -> _Call:
        (batch_size, _, heads, _), keys = task.query.shape, task.key.shape[1]
        is_given = isinstance(task, AttendOnStripes | Backward)
        depth = task.planes.shape[3] if is_given else plan.selection.planes  # type: ignore[union-attr]
        most = self.groups_per_launch or groups_that_fit(batch_size * heads, keys, depth)
        launches = Launches.of(task.mask, plan.step, plan.groups, most)
        per_launch = launches.per_launch

        if task.mask.sliding_window is not None:  # There are no candidates, and so no weights.
            depth = depth if isinstance(task, Select) else 1
            shape = (batch_size, heads, per_launch, depth, ceil_div(keys, WORD))
            return _Call(launches, lambda _: jnp.zeros(shape, jnp.uint32))
        if isinstance(task, AttendOnStripes | Backward):

            def given(number: jax.Array) -> jax.Array:
                numbers = number * per_launch + jnp.arange(per_launch)
                return jnp.take(task.planes, numbers, axis=2, mode="clip")

            return _Call(launches, given)
        return _Call(launches, selector(self, task, plan, launches))

    def _lists(self, task: Task, plan: Plan, call: _Call, number: jax.Array) -> Lists:
        with jax.named_scope("select"):
            planes = call.planes_of(number)
        with jax.named_scope("lists"):
            return self.kernels.expand_lists(
                planes,
                call.launches.table,
                number,
                keys=task.key.shape[1],
                kv_heads=task.key.shape[2],
                nats=plan.scoring.cap or plan.scoring.scale,
                has_lead_in=not task.mask.is_plain,
                options=self.options,
            )

    def _settings(self, plan: Plan) -> dict[str, Any]:
        scoring = plan.scoring
        return {
            "step": plan.step,
            "scale": scoring.scale,
            "cap": scoring.cap,
            "options": self.options,
        }


def _operands(
    task: Attend | Backward, plan: Plan, lists: Lists, number: jax.Array, out: jax.Array
) -> Operands:
    query, key, value, mask = task[:4]
    batch_size, _, heads, _ = query.shape
    dropped = lists.dropped.reshape(batch_size, heads, -1)
    groups = dropped.shape[2]

    lows = None
    if not mask.is_plain:
        lead_in = dropped % BLOCK
        dropped -= lead_in
        firsts = mask.firsts(_positions(mask, plan, number, groups))
        firsts = firsts.reshape(batch_size, 1, groups, -1)
        lows = jnp.maximum(firsts - dropped[..., None], lead_in[..., None])
        lows = lows.reshape(len(lists.ids), -1)

    order = jnp.argsort(lists.ranks).astype(jnp.int32)
    first_row = mask.group_starts(plan.step, number[None] * groups)[:, 0]
    spans = jnp.stack([mask.start, mask.stop, first_row], axis=1)
    return Operands(
        query, key, value, spans, lists.ids, dropped.ravel(), order, out, lows, lists.biases
    )


def _positions(mask: Mask, plan: Plan, number: jax.Array, groups: int) -> jax.Array:
    """Of the rows of a launch of so many groups: [B, groups * step * 128]."""
    start = mask.group_starts(plan.step, number[None] * groups)
    return start + jnp.arange(groups * plan.step * BLOCK)


def _by_list(x: jax.Array, mask: Mask, positions: jax.Array, fill: float) -> jax.Array:
    """[B, T, N] to [B, N, positions], with `fill` in the rows that are not real."""
    at = (jnp.arange(len(x))[:, None], positions - mask.start[:, None])
    rows = x.at[at].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(mask.is_real(positions)[..., None], rows, fill).swapaxes(1, 2)


def _in_order(per_launch: jax.Array) -> jax.Array:
    """[launches, B, N, n, ...] to [B, N, launches * n, ...]."""
    return lax.collapse(jnp.moveaxis(per_launch, 0, 2), 2, 4)
