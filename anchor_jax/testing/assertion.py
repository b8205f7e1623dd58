"""The reference on whole arrays, and holding any function to it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from anchor_jax.op import checks
from anchor_jax.op.attention import limit_for
from anchor_jax.selection.config import AnchorConfig, with_defaults
from anchor_jax.testing import reference
from anchor_jax.testing.verify import MismatchError, Tolerance, of_head


def reference_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    config: AnchorConfig = AnchorConfig(),
    scale: float | None = None,
    q_offset: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sink_logits: ArrayLike | None = None,
    head_thetas: ArrayLike | None = None,
    head_budgets: ArrayLike | None = None,
    lookahead: bool = True,
) -> np.ndarray:
    """What `anchor_attention` computes, in float64 NumPy. Its time grows with T * S.

    want = reference_attention(query, key, value, config=AnchorConfig(theta=8.0))
    """
    where = (q_offset, query_seq_lengths, key_value_seq_lengths, segment_ids, local_window_size)
    scoring = (scale, logits_soft_cap, sink_logits)
    out = np.zeros(np.shape(query))
    for b, n, (rows,) in _outputs(
        query,
        key,
        value,
        config,
        scoring,
        where,
        (head_thetas, head_budgets),
        lookahead,
        slacks=(0,),
    ):
        out[b, : len(rows), n] = rows
    return out


def assert_matches_reference(
    function: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    config: AnchorConfig = AnchorConfig(),
    scale: float | None = None,
    q_offset: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sink_logits: ArrayLike | None = None,
    head_thetas: ArrayLike | None = None,
    head_budgets: ArrayLike | None = None,
    lookahead: bool = True,
) -> None:
    """Raises `AssertionError` unless `function(query, key, value)` is anchor attention.

        assert_matches_reference(my_attention, *striped_inputs(0, (1, 2048, 4, 64), kv_heads=2))

    The keywords say what it should compute, and are not passed to it. Rows that are not real are
    not compared. Each head may be off by 1e-4, or 1e-2 in 16 bits, relative and in norm. A key
    within 1e-3 nats of a threshold, or 0.1 in 16 bits, may fall on either side, so a row may also
    be off by as much as such keys move it.
    """
    where = (q_offset, query_seq_lengths, key_value_seq_lengths, segment_ids, local_window_size)
    scoring = (scale, logits_soft_cap, sink_logits)
    tolerance = Tolerance.of(getattr(query, "dtype", None))
    slacks = (0, -tolerance.nats, tolerance.nats)
    wanted = list(
        _outputs(
            query,
            key,
            value,
            config,
            scoring,
            where,
            (head_thetas, head_budgets),
            lookahead,
            slacks,
        )
    )
    got = np.asarray(function(query, key, value), np.float64)
    if got.shape != query.shape:
        raise MismatchError(f"the output must have query's shape, {query.shape}, got {got.shape}")
    for b, n, (want, *extremes) in wanted:
        errors = np.linalg.norm(got[b, : len(want), n] - want, axis=1)
        allowed = sum(np.linalg.norm(x - want, axis=1) for x in extremes)
        error = np.linalg.norm(np.maximum(errors - allowed, 0)) / max(np.linalg.norm(want), 1e-30)
        if not error <= tolerance.output:
            raise MismatchError(
                f"sequence {b}, head {n}: the output is off by {error:.2g}, over "
                f"{tolerance.output:g}; row {(errors - allowed).argmax()} is furthest"
            )


def _outputs(
    query: Any,
    key: Any,
    value: Any,
    config: AnchorConfig,
    scoring: tuple[Any, ...],
    where: tuple[Any, ...],
    head_limits: tuple[Any, Any],
    lookahead: bool,
    slacks: tuple[float, ...],
) -> Iterator[tuple[int, int, list[np.ndarray]]]:
    """Each sequence and head, with its real rows' output under each slack."""
    checks.check_arrays(query, key, value)
    checks.checked_mask(query, key, *where)
    config, scale = with_defaults(config), checks.checked_scoring(query, *scoring).scale
    limit_for(query, config, *head_limits)  # Refuses what the op would.
    query, key, value = jax.device_get((query, key, value))
    features = (*where, *scoring[1:], lookahead is not False)
    for b, n, kv, head in reference.heads(query, key, config.step, scale, *features):
        own = of_head(config, n, *head_limits)
        stripes = (head.select(*own, x) for x in slacks)
        yield b, n, [head.attend(value[b, :, kv], x)[0] for x in stripes]
