"""Dense attention of a few rows over a cache, in plain XLA, a tile of keys at a time.

R counts the rows that share a KV head, which is N / K times T, and C the keys of a tile.
"""

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends.tasks import FewRows
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.online_softmax import Softmax, scores_of
from anchor_jax.core.scoring import Scoring

# Keys in a tile. A CPU's should stay in its cache; a GPU pays for every turn of a loop.
_CPU_TILE = 512
_LEAST_CPU_TILE = 32
_TILE = 32768


def attend(task: FewRows, scoring: Scoring) -> Softmax:
    """See `Backend.attend_few`."""
    batch_size, length, heads, _ = task.query.shape
    rows = _Rows(task, scoring)
    softmax = lax.platform_dependent(cpu=rows.over_needed_tiles, default=rows.over_fixed_tiles)
    # From [B, K, R] by way of [B, N, T] to [B, T, N].
    return Softmax(
        *(x.reshape(batch_size, heads, length, *x.shape[3:]).swapaxes(1, 2) for x in softmax)
    )


class _Rows:
    """The query by KV head, and the keys that each of its rows sees."""

    def __init__(self, task: FewRows, scoring: Scoring) -> None:
        batch_size, length, heads, head_dim = task.query.shape
        self.capacity, kv_heads = task.keys.shape[2:4]
        self.task = task
        self.scoring = scoring
        mask = task.mask

        rows = task.query.swapaxes(1, 2).reshape(batch_size, kv_heads, -1, head_dim)
        self.rows = rows.astype(jnp.float32) * scoring.scale  # [B, K, R, D]
        indices = jnp.tile(jnp.arange(length, dtype=jnp.int32), heads // kv_heads)  # [R], in T.
        positions = mask.start[:, None] + indices[None]  # [B, R]

        # These are positions, and broadcast against a tile's scores, [B, K, R, C].
        self.stop = mask.stop[:, None, None, None]
        self.first_key = mask.firsts(positions)[:, None, :, None]
        self.last_key = jnp.minimum(positions[:, None, :, None], self.stop - 1)

        self.reach = self.capacity  # The most keys that the rows of one sequence see between them.
        if mask.sliding_window is not None:
            self.reach = min(self.capacity, max(mask.sliding_window + length, _CPU_TILE))

    def over_needed_tiles(self) -> Softmax:
        """For a CPU: only the tiles that some row sees."""
        # A batch's tiles are narrower, so that they stay in the cache and end near its last key.
        width = min(self.reach, max(_CPU_TILE // len(self.rows), _LEAST_CPU_TILE))
        if width == self.capacity:
            return self._add_tile(Softmax.empty(self.rows), 0, width)

        def add(tile: jax.Array, softmax: Softmax) -> Softmax:
            return self._add_tile(softmax, tile * width, width)

        offset = self.task.offset  # A position less this is an index in the cache.
        first_tile = jnp.maximum(self.first_key.min() - offset, 0) // width
        stop_tile = -(-jnp.minimum(self.stop.max() - offset, self.capacity) // width)
        return lax.fori_loop(first_tile, stop_tile, add, Softmax.empty(self.rows))

    def over_fixed_tiles(self) -> Softmax:
        """For a GPU, which waits for the host at each turn of a loop of unknown length."""
        tiles = ceil_div(self.reach, _TILE)
        width = ceil_div(self.reach, tiles)
        low: jax.Array | int = 0
        if self.reach < self.capacity:  # Each sequence starts at its own sliding window: [B].
            low = jnp.maximum(self.first_key[:, 0, 0, 0] - self.task.offset, 0)

        def add(tile: jax.Array, softmax: Softmax) -> Softmax:
            return self._add_tile(softmax, low + tile * width, width, is_pinned=True)

        return lax.fori_loop(0, tiles, add, Softmax.empty(self.rows))

    def _add_tile(
        self, softmax: Softmax, low: jax.Array | int, width: int, is_pinned: bool = False
    ) -> Softmax:
        """Takes in `width` keys from the cache's index `low` on, a scalar or [B].

        Unless a tile's layout `is_pinned`, a GPU's compiler transposes the whole cache to suit it.
        """
        task = self.task
        at = jnp.minimum(low, self.capacity - width)  # The last tile overlaps the one before.
        tiles = [_tile_of(x, task.layer, at, width) for x in (task.keys, task.values)]
        if is_pinned:
            # With the heads in one axis, no layout of the cache can put them before the keys.
            tiles = [lax.optimization_barrier(lax.collapse(x, 2)).reshape(x.shape) for x in tiles]
        keys, values = (x.swapaxes(1, 2) for x in tiles)  # [B, K, C, D]

        def position_of(index: jax.Array | int) -> jax.Array:
            return task.offset + jnp.reshape(index, (-1, 1, 1, 1))

        tile_start = position_of(at)
        first_new_key = position_of(low)
        ids = tile_start + jnp.arange(width)[None, None, None]  # [B or 1, 1, 1, C]
        is_visible = (ids >= first_new_key) & (ids >= self.first_key) & (ids <= self.last_key)
        scores = jnp.where(is_visible, self.scoring.capped(scores_of(self.rows, keys)), -jnp.inf)
        # A weight of 0 would not cancel a NaN in a value that no row sees.
        is_read = ((ids >= self.first_key[:, :, :1]) & (ids < self.stop)).swapaxes(2, 3)
        return softmax.add(scores, jnp.where(is_read, values, 0))


def _tile_of(cache: jax.Array, layer: jax.Array | int, at: jax.Array, width: int) -> jax.Array:
    """[B, width, K, D] of [L, B, S, K, D], from the index `at`: a scalar or [B]."""

    def of_layer(cache: jax.Array, at: jax.Array) -> jax.Array:
        starts = [jnp.int32(start) for start in (layer, 0, at, 0, 0)]
        return lax.dynamic_slice(cache, starts, (1, cache.shape[1], width, *cache.shape[3:]))[0]

    if at.ndim == 0:
        return of_layer(cache, at)
    # Each sequence, as a batch of one.
    return jax.vmap(of_layer, (1, 0))(cache[:, :, None], at)[:, 0]
