"""Selection on the GPU kernels. The anchors and the tests are made once, for all the launches.

Arrays here start with [B, K, groups, N / K], over the lists, which is how the kernels write and
read them. So to `selection/`, each list is a group with one head.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from anchor_jax.backends.kernels import WithKernels
from anchor_jax.backends.launches import Launches
from anchor_jax.backends.tasks import Plan, Select, SelectAndAttend
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection import estimate
from anchor_jax.selection.estimate import Blocks, Moments, Statistics
from anchor_jax.selection.select import tests_for

type Selecting = Select | SelectAndAttend


def selector(
    backend: WithKernels, task: Selecting, plan: Plan, launches: Launches
) -> Callable[[jax.Array], jax.Array]:
    """From a launch's number to its planes [B, N, its groups, planes, W], right for candidates."""
    (batch_size, _, kv_heads, _), groups = task.key.shape, launches.groups
    moments = estimate.moments_of(task.key, task.mask.segments)
    key, origin = task.key, moments.origin[:, 0]
    if task.mask.segments is not None:  # Each has its own origin, and the kernel takes one.
        key, origin = estimate.centred(key, moments).astype(jnp.bfloat16), 0 * origin

    def per_list(x: jax.Array) -> jax.Array:
        """[B, N] to [B, K, 1, N / K, 1]."""
        return x.reshape(batch_size, kv_heads, 1, -1, 1)

    def by_launch(x: jax.Array) -> jax.Array:
        """[B, K, groups, N / K, step, n, 1, ...] to [B, K, launches, its groups, N / K, ...]."""
        return x.reshape(batch_size, kv_heads, launches.launches, -1, *x.shape[3:6], *x.shape[7:])

    with jax.named_scope("anchor"):
        found = anchored(backend, task, plan, launches, moments)
    with jax.named_scope("tests"):
        tests = tests_for(
            plan.selection,
            _blocks(task, plan, launches, found, moments),
            found.anchors[..., None],
            (groups.low, groups.high),
            per_list(task.limit),
            None if task.sink_logits is None else per_list(task.sink_logits),
        )
        sweeps = backend.kernels.lay_out(
            *jax.tree.map(by_launch, (tests.weights, tests.thresholds, tests.offsets)),
            None if tests.seeds is None else tests.seeds.reshape(batch_size, launches.launches, -1),
            options=backend.options,
        )
    given = (key, origin, sweeps, launches.table)
    return functools.partial(backend.kernels.select_keys, *given, cap=tests.scoring.cap)


def anchored(
    backend: WithKernels, task: Selecting, plan: Plan, launches: Launches, moments: Moments
) -> Any:
    """The anchor kernel's `Anchored`."""
    return backend.kernels.score_anchors(
        task.query,
        task.key,
        launches.table,
        moments.origin + moments.centre,
        moments.variance,
        step=plan.step,
        scale=plan.scoring.scale,
        cap=plan.scoring.cap,
        log_sum_exp=plan.selection.rule.sums_anchors,
        options=backend.options,
    )


def _blocks(
    task: Selecting, plan: Plan, launches: Launches, found: Any, moments: Moments
) -> Blocks:
    """[B, K, groups, N / K, step]."""
    batch_size, kv_heads, _, shared = found.mean.shape[:4]

    def along(x: jax.Array, *axes: int) -> jax.Array:
        """With its axes at these places among the blocks' five and the rows'."""
        return jnp.expand_dims(x, [axis for axis in range(6) if axis not in axes])

    group = jax.tree.map(lambda x: along(x, 0, 2), launches.groups)
    firsts = group.start + along(jnp.arange(plan.step), 4) * BLOCK  # Of each block.
    positions = firsts + along(jnp.arange(BLOCK), 5)
    has_say = (positions >= group.offset) & (positions < group.say_stop)
    is_written = jnp.maximum(firsts, group.offset) < jnp.minimum(firsts + BLOCK, group.say_stop)
    statistics = Statistics(
        mean=jnp.where(is_written, found.mean, 0)[..., None, :],
        variance=jnp.where(is_written, found.variance, 0)[..., None, :],
        centre_scores=found.centre_scores[..., None],
        spread=found.spread[..., None],
    )

    sequences, kv_head = along(jnp.arange(batch_size), 0), along(jnp.arange(kv_heads), 1)
    heads = kv_head * shared + along(jnp.arange(shared), 3)

    def rows_at(places: jax.Array) -> jax.Array:
        at = (sequences, firsts + places[..., 0] - group.offset, heads)
        rows = task.query.at[at].get(mode="clip", wrap_negative_indices=False)
        return rows[..., None, :].astype(jnp.float32) * plan.scoring.scale

    at = (sequences, estimate.entries_for(group.high), kv_head)
    keys = Moments(*(x.at[at].get(mode="clip", wrap_negative_indices=False) for x in moments))
    return Blocks(statistics, rows_at, has_say, keys, plan.scoring)
