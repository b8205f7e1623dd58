"""A backend that has a set of GPU kernels, ready for one target."""

import dataclasses
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from anchor_jax.backends.interface import Backend
from anchor_jax.backends.tasks import FewRows
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.online_softmax import Softmax
from anchor_jax.core.scoring import Scoring
from anchor_jax.pallas_kernels.blocks import STRIP


@dataclasses.dataclass(frozen=True)
class WithKernels(Backend):
    """`kernels` is a package of `pallas_kernels`, and `options` one of its `Options`."""

    kernels: ModuleType
    options: Any
    has_kernels = True

    @property
    def has_callbacks(self) -> bool:  # type: ignore[override]
        return self.options.interpret

    def attend_few(self, task: FewRows, scoring: Scoring) -> Softmax:
        reach, window = task.keys.shape[2], task.mask.sliding_window
        sums = self.kernels.attend_in_splits(
            *(task.query, task.keys, task.values),
            jnp.full(1, task.layer, jnp.int32),
            _bounds(task),
            reach=reach if window is None else min(reach, window + task.query.shape[1]),
            scale=scoring.scale,
            cap=scoring.cap,
            options=self.options,
        )
        return Softmax(*sums)


def _bounds(task: FewRows) -> jax.Array:
    """Those of `attend_in_splits`.

    A row that is not real sees what the last real one does, or nothing if its strip has none.
    """
    (_, length, heads, _), (_, _, capacity, kv_heads, _) = task.query.shape, task.keys.shape
    mask, shared = task.mask, heads // kv_heads
    entries = jnp.arange(ceil_div(length * shared, STRIP) * STRIP)

    def positions_of(entries: jax.Array) -> jax.Array:
        return mask.start[:, None] + jnp.minimum(entries // shared, length - 1)[None]

    positions, stop = positions_of(entries), mask.stop[:, None]
    bounds = jnp.stack([mask.firsts(positions), jnp.minimum(positions + 1, stop)], 1)
    is_live = positions_of(entries - entries % STRIP) < stop
    return jnp.where(is_live[:, None], bounds - task.offset, 0).clip(0, capacity).astype(jnp.int32)
