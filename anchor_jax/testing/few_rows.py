"""Holds a backend's dense attention over a cache to the reference, for the tests and `selftest`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from anchor_jax.backends import Implementation
from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.core.mask import Mask
from anchor_jax.core.scoring import Scoring
from anchor_jax.op.decoding import attend_to_cache
from anchor_jax.testing import reference
from anchor_jax.testing.verify import MismatchError, Tolerance, Watch, relative_error

LAYER = 1  # Of the cache's two. The other holds NaN.


@dataclasses.dataclass(frozen=True)
class Problem:
    """A synthetic batch. All that no real row may read is NaN."""

    dtype: DTypeLike
    head_dim: int
    rows: int
    spans: tuple[tuple[int, int], ...]  # Each sequence's real rows are at `[start, stop)`.
    heads: int = 4
    kv_heads: int = 2
    capacity: int = 700
    cuts: tuple[int, ...] = ()  # Where segments start.
    window: int | None = None
    cap: float | None = None
    has_sink_logits: bool = False

    @functools.cached_property
    def arguments(self) -> tuple[np.ndarray, KVCache, int, Mask, Scoring]:
        """Those of `attend_to_cache`."""
        random = np.random.default_rng(0)
        batch_size = len(self.spans)
        start, stop = np.array(self.spans, np.int32).T
        # Scores have a deviation of 2 nats, so the splits' maxima differ and many keys matter.
        query = 2 * random.standard_normal((batch_size, self.rows, self.heads, self.head_dim))
        # Keys and values, each of two layers.
        shape = (2, 2, batch_size, self.capacity, self.kv_heads, self.head_dim)
        stores = np.full(shape, np.nan, self.dtype)
        for b in range(batch_size):
            query[b, stop[b] - start[b] :] = np.nan
            stores[:, LAYER, b, : stop[b]] = random.standard_normal((2, stop[b], *shape[4:]))
        segments = None
        if self.cuts:
            starts = np.array([0, *self.cuts], np.int32)
            of_each_key = starts[np.digitize(np.arange(self.capacity), self.cuts)]
            segments = jnp.asarray(np.tile(of_each_key, (batch_size, 1)))
        logits = None
        if self.has_sink_logits:
            logits = jnp.asarray(np.linspace(3, 7, self.heads, dtype=np.float32))
        return (
            query.astype(self.dtype),
            KVCache(stores[0], stores[1], stop),  # type: ignore[arg-type]
            LAYER,
            Mask(start, stop, segments, self.window),
            Scoring(self.head_dim**-0.5, self.cap, logits),
        )

    def verify(
        self,
        implementation: Implementation,
        watch: Watch = contextlib.nullcontext,
    ) -> float:
        """The worst head's error. `watch` is entered for the run alone, after the compile."""
        attend = jax.jit(functools.partial(attend_to_cache, implementation=implementation))
        compiled = attend.lower(*self.arguments).compile()
        with watch():
            out = np.asarray(compiled(*self.arguments))
        return self.verify_output(out)

    def verify_output(self, out: ArrayLike) -> float:
        worst = 0.0
        for b, n, want in self._wanted():
            error = relative_error(np.asarray(out)[b, : len(want), n], want)
            if not error <= Tolerance.of(self.dtype).output:
                raise MismatchError(f"sequence {b}, head {n}: decoding is off by {error:.2g}")
            worst = max(worst, error)
        return worst

    def _wanted(self) -> Iterator[tuple[int, int, np.ndarray]]:
        """The sequence, the head, and the output of its real rows."""
        query, cache, _, mask, scoring = self.arguments
        for b, n, kv, head in reference.heads(
            query,
            np.asarray(cache.keys[LAYER]),
            step=1,
            q_offset=mask.start,
            key_value_seq_lengths=mask.stop,
            segment_ids=mask.segments,
            local_window_size=self.window,
            logits_soft_cap=self.cap,
            sink_logits=scoring.sink_logits,
        ):
            every_key = np.ones((len(head.groups()), self.capacity))
            yield b, n, head.attend(np.asarray(cache.values[LAYER, b, :, kv]), every_key)[0]
