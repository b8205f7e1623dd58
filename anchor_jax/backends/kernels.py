"""A backend that has a set of GPU kernels, ready for one target; and its decoding."""

import dataclasses
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from anchor_jax.backends.interface import Backend
from anchor_jax.backends.tasks import FewRows
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.online_softmax import Softmax
from anchor_jax.core.scoring import Scoring
from anchor_jax.pallas_kernels.blocks import STRIP

if TYPE_CHECKING:  # Mosaic is slow to import.
    from anchor_jax.pallas_kernels.mosaic.options import Options


@dataclasses.dataclass(frozen=True)
class WithKernels(Backend):
    kernels: ModuleType  # `pallas_kernels.hopper` or `pallas_kernels.ampere`.
    options: "Options"  # Of that package.
    has_kernels = True

    @property
    def has_callbacks(self) -> bool:  # type: ignore[override]
        return self.options.interpret

    def attend_few(self, task: FewRows, scoring: Scoring) -> Softmax:
        sums = self.kernels.attend_in_splits(
            task.query,  # [B, T, N, D]
            task.keys,  # [L, B, S, K, D]
            task.values,
            jnp.full(1, task.layer, jnp.int32),
            _bounds(task),
            reach=_reach(task),
            scale=scoring.scale,
            cap=scoring.cap,
            options=self.options,
        )
        return Softmax(sums.top, sums.total, sums.weighted)


def _reach(task: FewRows) -> int:
    """The most keys that the rows can span, as far as it is known while tracing."""
    capacity = task.keys.shape[2]
    sliding_window = task.mask.sliding_window
    if sliding_window is None:
        return capacity
    return min(capacity, sliding_window + task.query.shape[1])


def _bounds(task: FewRows) -> jax.Array:
    """int32 [B, 2, strips * 64]: each query's first key, and one past its last.

    A query is one row of one of a KV head's query heads: see `pallas_kernels/mosaic/decode.py`.
    One that is not real sees what the last real one does, or nothing if its strip has none.
    """
    _, length, heads, _ = task.query.shape
    _, _, capacity, kv_heads, _ = task.keys.shape
    heads_per_kv = heads // kv_heads
    mask = task.mask

    def positions_of(queries: jax.Array) -> jax.Array:
        return mask.start[:, None] + jnp.minimum(queries // heads_per_kv, length - 1)[None]

    queries = jnp.arange(ceil_div(length * heads_per_kv, STRIP) * STRIP)
    positions = positions_of(queries)  # [B, strips * 64]
    stop = mask.stop[:, None]
    bounds = jnp.stack([mask.firsts(positions), jnp.minimum(positions + 1, stop)], 1)
    is_strip_live = positions_of(queries - queries % STRIP) < stop
    # From positions to places in these keys, which may be one device's part of the cache.
    places = jnp.where(is_strip_live[:, None], bounds - task.offset, 0)
    return places.clip(0, capacity).astype(jnp.int32)
