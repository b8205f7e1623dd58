"""The `xla` backend's softmax of one group's rows over their exact region: sink and window.

R counts the group's rows, and H the query heads of one KV head.
"""

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends import tiles
from anchor_jax.backends.tasks import Plan
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import Softmax, query_scores
from anchor_jax.core.scoring import Scoring
from anchor_jax.pallas_kernels.blocks import BLOCK

_STRIPS = 4  # The exact region is a triangle; this many strips of rows leave out most of the rest.


def exact_region(
    keys: jax.Array,
    values: jax.Array | None,
    mask: Mask,
    rows: jax.Array,
    start: jax.Array,
    positions: jax.Array,
    plan: Plan,
) -> Softmax:
    """The softmax [R, H].

    Args:
        keys, values: [S, D]. With no values, only the maxima and the sums are found.
        mask: Of this sequence alone.
        rows: float32 [R, H, D], scaled.
        start: The position at which the group starts.
        positions: [R], of the rows.
    """
    if mask.is_plain:
        return _by_strips(keys, values, mask, rows, start, positions, plan)
    return _by_blocks(keys, values, mask, rows, positions, plan)


def scores_under(scoring: Scoring, rows: jax.Array, keys: jax.Array) -> jax.Array:
    """Scaled rows [R, D] against keys [C, D]: [R, C], after any soft cap."""
    return scoring.capped(query_scores(rows, keys, scoring.scale))


def _by_strips(
    keys: jax.Array,
    values: jax.Array | None,
    mask: Mask,
    rows: jax.Array,
    start: jax.Array,
    positions: jax.Array,
    plan: Plan,
) -> Softmax:
    """Where every row sees the keys from 0 on, so that the region's width is known."""
    row_count, heads, head_dim = rows.shape
    # An *entry* counts the region's keys: the sink, the block before the group, and the group.
    # The first two groups have no candidates to jump over.
    entries = jnp.arange((2 + plan.step) * BLOCK)
    ids = entries + jnp.where(entries < BLOCK, 0, jnp.maximum(start - 2 * BLOCK, 0))
    readable = jnp.minimum(ids, mask.stop - 1)  # Padding may hold NaN: never read it.
    keys = keys[readable]  # [entries, D]
    values = None if values is None else tiles.gather(values, readable)

    strips = []
    height = ceil_div(row_count // BLOCK, _STRIPS) * BLOCK
    for first in range(0, row_count, height):
        stop = min(first + height, row_count)
        width = len(entries) - (row_count - stop)  # The later rows' own keys are out of sight.
        strip = rows[first:stop].reshape(-1, head_dim)  # [height * H, D]
        is_visible = ids[:width] <= jnp.repeat(positions[first:stop], heads)[:, None]
        scores = jnp.where(is_visible, scores_under(plan.scoring, strip, keys[:width]), -jnp.inf)
        softmax = Softmax.empty(strip).add(scores, None if values is None else values[:width])
        strips.append([x.reshape(stop - first, heads, *x.shape[1:]) for x in softmax])
    return Softmax(*(jnp.concatenate(parts) for parts in zip(*strips, strict=True)))


def _by_blocks(
    keys: jax.Array,
    values: jax.Array | None,
    mask: Mask,
    rows: jax.Array,
    positions: jax.Array,
    plan: Plan,
) -> Softmax:
    """Under segments or a sliding window, where each block loops over the tiles that it sees."""
    row_count, heads, head_dim = rows.shape

    def one_block(block: jax.Array, first_position: jax.Array) -> Softmax:
        def add(ids: jax.Array, is_visible: jax.Array, softmax: Softmax) -> Softmax:
            """Takes in the keys `ids` [C], where `is_visible` [128, C]."""
            scores = scores_under(plan.scoring, block, tiles.gather(keys, ids))
            scores = jnp.where(jnp.repeat(is_visible, heads, 0), scores, -jnp.inf)
            return softmax.add(scores, None if values is None else tiles.gather(values, ids))

        return tiles.over_exact_region(mask, plan.step, first_position, add, Softmax.empty(block))

    blocks = rows.reshape(row_count // BLOCK, -1, head_dim)  # [blocks, 128 * H, D]
    softmax = lax.map(lambda x: one_block(*x), (blocks, positions[::BLOCK]))
    return Softmax(*(x.reshape(row_count, heads, *x.shape[2:]) for x in softmax))
