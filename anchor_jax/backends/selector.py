"""Selection on the GPU kernels. The anchors and the tests are made once, for all the launches.

Arrays here start with [B, K, G, N / K], over the lists, which is how the kernels write and read
them. So to `selection/`, each list is a group with one head, and its axis of heads has size 1.
G counts the groups of all the launches.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from anchor_jax.backends.kernels import WithKernels
from anchor_jax.backends.launches import Launches
from anchor_jax.backends.tasks import Plan, Select, SelectAndAttend
from anchor_jax.pallas_kernels.blocks import BLOCK, Anchored
from anchor_jax.selection import estimate
from anchor_jax.selection.estimate import Blocks, Moments, Statistics
from anchor_jax.selection.select import tests_for

type Selecting = Select | SelectAndAttend
# From a launch's number to its keys' codes, as planes: uint32 [B, N, its groups, planes, W]. Only
# the codes of each group's candidates are right. See `pallas_kernels/sampling.py`.
type Selector = Callable[[jax.Array], jax.Array]


def selector(backend: WithKernels, task: Selecting, plan: Plan, launches: Launches) -> Selector:
    """Finds the anchors and makes the tests. What it returns sweeps the keys past a launch's."""
    batch_size, _, kv_heads, _ = task.key.shape

    # Keys are tested less an origin near them, or a large key bias would cancel in their squares.
    moments = estimate.moments_of(task.key, task.mask.segments)  # [B, S // 128 + 1, K, D] each.
    key = task.key
    origin = moments.origin[:, 0]  # [B, K, D]
    if task.mask.segments is not None:  # Each has its own origin, and the kernel takes one.
        key = estimate.centred(key, moments).astype(jnp.bfloat16)
        origin = 0 * origin

    def per_list(x: jax.Array) -> jax.Array:
        """[B, N] to [B, K, 1, N / K, 1]."""
        return x.reshape(batch_size, kv_heads, 1, -1, 1)

    def by_launch(x: jax.Array) -> jax.Array:
        """[B, K, G, N / K, step, n, 1, ...] to [B, K, launches, groups, N / K, step, n, ...]."""
        return x.reshape(batch_size, kv_heads, launches.total, -1, *x.shape[3:6], *x.shape[7:])

    with jax.named_scope("anchor"):
        anchored = score_anchors(backend, task, plan, launches, moments)
    with jax.named_scope("tests"):
        tests = tests_for(
            plan.selection,
            _blocks(task, plan, launches, anchored, moments),
            anchored.anchors[..., None],  # [B, K, G, N / K, step, 128, 1]
            (launches.groups.low, launches.groups.high),
            per_list(task.limit),
            None if task.sink_logits is None else per_list(task.sink_logits),
        )
        sweeps = backend.kernels.lay_out(
            by_launch(tests.weights),  # [..., terms, D]
            by_launch(tests.thresholds),  # [..., 1 + probes]
            None if tests.offsets is None else by_launch(tests.offsets),
            None if tests.seeds is None else tests.seeds.reshape(batch_size, launches.total, -1),
            options=backend.options,
        )

    def select(launch: jax.Array) -> jax.Array:
        return backend.kernels.select_keys(
            key, origin, sweeps, launches.table, launch, cap=tests.scoring.cap
        )

    return select


def score_anchors(
    backend: WithKernels, task: Selecting, plan: Plan, launches: Launches, moments: Moments
) -> Anchored[jax.Array]:
    """Runs the anchor kernel, over the groups of all the launches."""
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
    task: Selecting, plan: Plan, launches: Launches, anchored: Anchored[jax.Array], moments: Moments
) -> Blocks:
    """What the anchor kernel found, as the `Blocks` [B, K, G, N / K, step] of `selection/`."""
    batch_size, kv_heads, _, heads_per_kv = anchored.mean.shape[:4]

    # Where each block and row lies.
    groups = jax.tree.map(lambda x: _along(x, "batch", "group"), launches.groups)
    block_starts = groups.start + _along(jnp.arange(plan.step), "block") * BLOCK
    positions = block_starts + _along(jnp.arange(BLOCK), "row")
    has_say = (positions >= groups.offset) & (positions < groups.say_stop)

    # The kernel skips a block in which no row has a say, and leaves anything in its place.
    first_say = jnp.maximum(block_starts, groups.offset)
    is_written = first_say < jnp.minimum(block_starts + BLOCK, groups.say_stop)
    statistics = Statistics(
        mean=jnp.where(is_written, anchored.mean, 0)[..., None, :],  # [..., 1, D]
        variance=jnp.where(is_written, anchored.variance, 0)[..., None, :],
        centre_scores=anchored.centre_scores[..., None],  # [..., 128, 1]
        spread=anchored.spread[..., None],
    )

    # Whose each list is.
    batch = _along(jnp.arange(batch_size), "batch")
    kv_head = _along(jnp.arange(kv_heads), "kv_head")
    head = kv_head * heads_per_kv + _along(jnp.arange(heads_per_kv), "head")

    def rows_at(places: jax.Array) -> jax.Array:
        """The probes' scaled queries [..., n, 1, D], from their places in a block [..., n, 1]."""
        rows = block_starts + places[..., 0] - groups.offset  # Of the query array.
        queries = _take(task.query, batch, rows, head)
        return queries[..., None, :].astype(jnp.float32) * plan.scoring.scale

    last_key_block = estimate.last_block_of(groups.high)  # Of each group's candidates.
    candidates = Moments(*(_take(x, batch, last_key_block, kv_head) for x in moments))
    return Blocks(statistics, rows_at, has_say, candidates, plan.scoring)


def _along(x: jax.Array, *names: str) -> jax.Array:
    """Names the axes of `x`, and gives it the others of [B, K, G, N / K, step, 128], of size 1."""
    axes = ("batch", "kv_head", "group", "head", "block", "row")
    return jnp.expand_dims(x, [place for place, name in enumerate(axes) if name not in names])


def _take(x: jax.Array, *indices: jax.Array) -> jax.Array:
    """`x[indices]`, clipped to its bounds: a row that is not real may lie outside them."""
    return x.at[indices].get(mode="clip", wrap_negative_indices=False)
