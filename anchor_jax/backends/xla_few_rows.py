"""Dense attention of a few rows over a cache, in plain XLA, a tile of keys at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.backends.tasks import FewRows
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.online_softmax import Softmax, scores_of
from anchor_jax.core.scoring import Scoring

# Keys in a step. A CPU's tile should stay in its cache; a GPU pays for every turn of a loop.
_CPU_TILE, _TILE = 512, 32768


def attend(task: FewRows, scoring: Scoring) -> Softmax:
    """See `Backend.attend_few`."""
    batch_size, length, heads, _ = task.query.shape
    rows = _Rows(task, scoring)
    state = lax.platform_dependent(cpu=rows.over_needed_tiles, default=rows.over_fixed_tiles)
    return Softmax(
        *(x.reshape(batch_size, heads, length, *x.shape[3:]).swapaxes(1, 2) for x in state)
    )


class _Rows:
    """The query by KV head, [B, K, R, D], and the keys that each of its R rows sees."""

    def __init__(self, task: FewRows, scoring: Scoring) -> None:
        (batch_size, length, heads, head_dim), mask = task.query.shape, task.mask
        self.task, self.scoring = task, scoring
        self.capacity, kv_heads = task.keys.shape[2:4]
        rows = task.query.swapaxes(1, 2).reshape(batch_size, kv_heads, -1, head_dim)
        self.rows = rows.astype(jnp.float32) * scoring.scale
        numbers = jnp.tile(jnp.arange(length, dtype=jnp.int32), heads // kv_heads)
        positions = mask.start[:, None] + numbers[None]
        self.stop = mask.stop[:, None, None, None]
        self.firsts = mask.firsts(positions)[:, None, :, None]
        self.last = jnp.minimum(positions[:, None, :, None], self.stop - 1)
        # The most keys that the rows of one sequence see between them.
        self.reach = self.capacity
        if mask.sliding_window is not None:
            self.reach = min(self.capacity, max(mask.sliding_window + length, _CPU_TILE))

    def over_needed_tiles(self) -> Softmax:
        width, offset = min(self.reach, _CPU_TILE), self.task.offset
        if width == self.capacity:
            return self._add_tile(Softmax.empty(self.rows), 0, width)
        return lax.fori_loop(
            jnp.maximum(self.firsts.min() - offset, 0) // width,
            -(-jnp.minimum(self.stop.max() - offset, self.capacity) // width),
            lambda tile, state: self._add_tile(state, tile * width, width),
            Softmax.empty(self.rows),
        )

    def over_fixed_tiles(self) -> Softmax:
        """A GPU waits for the host at each turn of a loop whose length is not known beforehand."""
        tiles = ceil_div(self.reach, _TILE)
        width = ceil_div(self.reach, tiles)
        low: jax.Array | int = 0
        if self.reach < self.capacity:  # Each sequence starts at its own window.
            low = jnp.maximum(self.firsts[:, 0, 0, 0] - self.task.offset, 0)
        return lax.fori_loop(
            0,
            tiles,
            lambda tile, state: self._add_tile(state, low + tile * width, width, is_pinned=True),
            Softmax.empty(self.rows),
        )

    def _add_tile(
        self, state: Softmax, low: jax.Array | int, width: int, is_pinned: bool = False
    ) -> Softmax:
        """Takes in `width` keys from `low` on, a scalar or [B].

        Unless a tile's layout `is_pinned`, a GPU's compiler transposes the whole cache to suit it.
        """
        # The last tile overlaps the one before.
        at = jnp.minimum(low, self.capacity - width)
        tiles = [
            _tile_of(x, self.task.layer, at, width) for x in (self.task.keys, self.task.values)
        ]
        if is_pinned:
            # With the heads in one axis, no layout of the cache can put them before the keys.
            tiles = [lax.optimization_barrier(lax.collapse(x, 2)).reshape(x.shape) for x in tiles]
        keys, values = (x.swapaxes(1, 2) for x in tiles)
        at, low = (self.task.offset + jnp.reshape(x, (-1, 1, 1, 1)) for x in (at, low))
        ids = at + jnp.arange(width)[None, None, None]
        is_visible = (ids >= low) & (ids >= self.firsts) & (ids <= self.last)
        scores = jnp.where(is_visible, self.scoring.capped(scores_of(self.rows, keys)), -jnp.inf)
        is_read = ((ids >= self.firsts[:, :, :1]) & (ids < self.stop)).swapaxes(2, 3)
        return state.add(scores, jnp.where(is_read, values, 0))


def _tile_of(x: jax.Array, layer: jax.Array | int, at: jax.Array, width: int) -> jax.Array:
    """[B, width, K, D] of [layers, B, S, K, D]."""

    def of_layer(x: jax.Array, at: jax.Array) -> jax.Array:
        starts = [jnp.int32(start) for start in (layer, 0, at, 0, 0)]
        return lax.dynamic_slice(x, starts, (1, x.shape[1], width, *x.shape[3:]))[0]

    if at.ndim == 0:
        return of_layer(x, at)
    return jax.vmap(of_layer, (1, 0))(x[:, :, None], at)[:, 0]
