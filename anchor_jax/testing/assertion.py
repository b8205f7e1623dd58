"""The reference on whole arrays, and holding any function to it."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.typing import ArrayLike

from anchor_jax.op import checks
from anchor_jax.op.attention import config_and_limit
from anchor_jax.selection.config import AnchorConfig
from anchor_jax.testing import reference
from anchor_jax.testing.verify import MismatchError, Tolerance, of_head


def reference_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    config: AnchorConfig | None = AnchorConfig(),
    scale: float | None = None,
    q_offset: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    local_window_size: checks.WindowSize = None,
    logits_soft_cap: float | None = None,
    sink_logits: ArrayLike | None = None,
    head_thetas: ArrayLike | None = None,
    head_budgets: ArrayLike | None = None,
    lookahead: bool = True,
) -> np.ndarray:
    """What `anchor_attention` computes, in float64 NumPy. Its time grows with T * S.

        want = reference_attention(query, key, value, config=AnchorConfig(theta=8.0))

    Args:
        query: [B, T, N, D].
        key: [B, S, K, D].
        value: [B, S, K, Dv].
        config, scale, q_offset, query_seq_lengths, key_value_seq_lengths: As in `anchor_attention`.
        segment_ids, local_window_size, logits_soft_cap, sink_logits: Likewise, but not traced.
        head_thetas, head_budgets, lookahead: Likewise.

    Returns:
        float64 [B, T, N, Dv].
    """
    call = _Call(
        config=config,
        scale=scale,
        q_offset=q_offset,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        segment_ids=segment_ids,
        local_window_size=local_window_size,
        logits_soft_cap=logits_soft_cap,
        sink_logits=sink_logits,
        head_thetas=head_thetas,
        head_budgets=head_budgets,
        lookahead=lookahead,
    )
    outputs = list(call.outputs(query, key, value, slacks=(0,)))
    out = np.zeros((*query.shape[:3], value.shape[3]))
    for b, n, (rows,) in outputs:
        out[b, : len(rows), n] = rows
    return out


def assert_matches_reference(
    function: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    config: AnchorConfig | None = AnchorConfig(),
    scale: float | None = None,
    q_offset: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    local_window_size: checks.WindowSize = None,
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

    Args:
        function: From the three arrays to the output, [B, T, N, Dv].
        query, key, value: [B, T, N, D], [B, S, K, D] and [B, S, K, Dv].
        config, scale, q_offset, query_seq_lengths, key_value_seq_lengths: As in `anchor_attention`.
        segment_ids, local_window_size, logits_soft_cap, sink_logits: Likewise, but not traced.
        head_thetas, head_budgets, lookahead: Likewise.
    """
    call = _Call(
        config=config,
        scale=scale,
        q_offset=q_offset,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        segment_ids=segment_ids,
        local_window_size=local_window_size,
        logits_soft_cap=logits_soft_cap,
        sink_logits=sink_logits,
        head_thetas=head_thetas,
        head_budgets=head_budgets,
        lookahead=lookahead,
    )
    tolerance = Tolerance.of(getattr(query, "dtype", None))
    wanted = list(call.outputs(query, key, value, slacks=(0, -tolerance.nats, tolerance.nats)))
    got = np.asarray(function(query, key, value), np.float64)
    shape = (*query.shape[:3], value.shape[3])
    if got.shape != shape:
        raise MismatchError(f"the output must have the shape {shape}, got {got.shape}")
    for b, n, (want, *extremes) in wanted:
        errors = np.linalg.norm(got[b, : len(want), n] - want, axis=1)
        allowed = sum(np.linalg.norm(x - want, axis=1) for x in extremes)
        error = np.linalg.norm(np.maximum(errors - allowed, 0)) / max(np.linalg.norm(want), 1e-30)
        if not error <= tolerance.output:
            raise MismatchError(
                f"sequence {b}, head {n}: the output is off by {error:.2g}, over "
                f"{tolerance.output:g}; row {(errors - allowed).argmax()} is furthest"
            )


@dataclasses.dataclass(frozen=True)
class _Call:
    """The op's keywords."""

    config: AnchorConfig | None
    scale: float | None
    q_offset: ArrayLike | None
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    segment_ids: ArrayLike | None
    local_window_size: checks.WindowSize
    logits_soft_cap: float | None
    sink_logits: ArrayLike | None
    head_thetas: ArrayLike | None
    head_budgets: ArrayLike | None
    lookahead: bool

    def outputs(
        self, query: jax.Array, key: jax.Array, value: jax.Array, slacks: tuple[float, ...]
    ) -> Iterator[tuple[int, int, list[np.ndarray]]]:
        """Each sequence and head, with its real rows' output under each slack."""
        visibility = (
            self.q_offset,
            self.query_seq_lengths,
            self.key_value_seq_lengths,
            self.segment_ids,
            self.local_window_size,
        )
        # These refuse what the op would.
        checks.check_arrays(query, key, value)
        checks.checked_mask(query, key, *visibility)
        scoring = checks.checked_scoring(query, self.scale, self.logits_soft_cap, self.sink_logits)
        config, _ = config_and_limit(query, self.config, self.head_thetas, self.head_budgets)

        values = np.asarray(value)
        for b, n, kv, head in reference.heads(
            np.asarray(query),
            np.asarray(key),
            config.step,
            scoring.scale,
            *visibility,
            logits_soft_cap=scoring.cap,
            sink_logits=self.sink_logits,
            lookahead=self.lookahead is not False,
        ):
            limits = of_head(config, n, self.head_thetas, self.head_budgets)
            stripes = (head.select(*limits, slack) for slack in slacks)
            yield b, n, [head.attend(values[b, :, kv], x)[0] for x in stripes]
