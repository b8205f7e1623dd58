"""The `attend` that a user's function gets while it is measured, and where its records go."""

import collections

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from anchor_jax.backends import Implementation
from anchor_jax.evaluation.subject import Call, Instrument
from anchor_jax.models.calibration import check_left_to_attend, checked_layer
from anchor_jax.op import checks
from anchor_jax.op.lookahead import checked_lookahead

_RULE = "each layer must call attend once, with its own number: layer=0, layer=1 and so on"


class Recorder[Record]:
    """Takes each layer's record from a running program, in any order."""

    def __init__(self) -> None:
        self._arrived: list[tuple[jax.Array, Record]] = []

    def add(self, layer: jax.Array, record: Record) -> None:
        """The program waits for this, so it must not wait for JAX."""
        self._arrived.append((layer, record))

    def by_layer(self) -> list[Record]:
        """The last run's records, in NumPy, if it had one from every layer."""
        jax.effects_barrier()
        arrived = jax.device_get(self._arrived)
        self._arrived = []
        _check_numbers([int(layer) for layer, _ in arrived])
        return [record for _, record in sorted(arrived, key=lambda pair: int(pair[0]))]


def _check_numbers(layers: list[int]) -> None:
    if not layers:
        raise ValueError(f"logits never called attend when it ran; {_RULE}")
    if min(layers) < 0:
        raise ValueError(f"logits called attend with layer={min(layers)}; {_RULE}")
    ((layer, calls),) = collections.Counter(layers).most_common(1)
    if calls > 1:
        times = "twice" if calls == 2 else f"{calls} times"
        raise ValueError(
            f"logits called attend {times} for layer {layer}; {_RULE}. In a scan, scan over the "
            "numbers too. Under vmap, give one sequence at a time."
        )
    if max(layers) >= len(layers):
        skipped = min(set(range(len(layers))).difference(layers))
        raise ValueError(
            f"logits skipped layer {skipped}, and called attend for layer {max(layers)}; {_RULE}. "
            "Leave layers that do not use attend out of the numbering."
        )


@jax.tree_util.register_static
class InstrumentedAttend[Given, Record]:
    """Checks a layer's call as the op would, and hands it to the instrument.

    It is a pytree with no leaves, so it may be a static argument or an ordinary one. It equals
    only itself, so a `jit` that takes it never reuses the trace of another pass.
    """

    def __init__(
        self,
        tokens_shape: tuple[int, ...],
        instrument: Instrument[Given, Record],
        per_layer: Given,
        recorder: Recorder[Record] | None,
    ) -> None:
        self._tokens_shape = tokens_shape
        self._instrument = instrument
        self._per_layer = per_layer
        self._recorder = recorder
        self._was_called = False

    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        *,
        layer: ArrayLike,
        bias: None = None,
        mask: None = None,
        scale: float | None = None,
        q_offset: ArrayLike | None = None,
        query_seq_lengths: ArrayLike | None = None,
        key_value_seq_lengths: ArrayLike | None = None,
        is_causal: bool = True,
        segment_ids: ArrayLike | None = None,
        local_window_size: ArrayLike | tuple[int, int] | None = None,
        logits_soft_cap: float | None = None,
        sink_logits: ArrayLike | None = None,
        lookahead: bool | None = None,
        implementation: Implementation = None,
        return_residual: bool = False,
        **others: object,
    ) -> jax.Array:
        self._was_called = True
        check_left_to_attend(others)
        if others:
            raise TypeError(f"attend takes no {', '.join(others)} while a model is measured")
        if return_residual:
            raise ValueError(
                "attend returns no residual while a model is measured, got return_residual=True; "
                "a layer's attention must be one call"
            )
        _check_not_in_shard_map()
        layer = checked_layer(layer)

        checks.check_is_causal(bias, mask, is_causal)
        rows, keys, values = checks.batched(query, key, value)
        checks.check_arrays(rows, keys, values)
        if rows.shape[:2] != self._tokens_shape:
            raise ValueError(
                f"query must be [batch, length, heads, head size] with a row for each of the "
                f"{list(self._tokens_shape)} tokens, got {list(rows.shape)}"
            )
        lengths = (query_seq_lengths, key_value_seq_lengths)
        seen = checks.checked_mask(query, key, q_offset, *lengths, segment_ids, local_window_size)
        scoring = checks.checked_scoring(query, scale, logits_soft_cap, sink_logits)
        looks_ahead = checked_lookahead(lookahead, seen) is not False
        call = Call(rows, keys, values, seen, scoring, implementation, looks_ahead)

        given = jax.tree.map(lambda x: x[layer], self._per_layer)
        out, record = self._instrument(call, given)
        if self._recorder is not None:
            jax.debug.callback(self._recorder.add, jnp.asarray(layer), record)
        return out[0] if query.ndim == 3 else out

    def check_was_called(self) -> None:
        if not self._was_called:
            raise ValueError(
                f"logits never called attend; {_RULE}. If it does, then a jit or a scan in it has "
                "reused an earlier trace, with the attend of that time: pass attend to it as an "
                "argument, or make it anew in each call."
            )


def _check_not_in_shard_map() -> None:
    """Nothing there says which heads or sequences a device holds."""
    mesh = jax.sharding.get_abstract_mesh()
    if split := [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1]:
        raise ValueError(
            f"attend was called inside a shard_map over {split}, where it cannot tell which heads "
            "and sequences it has. Call it outside: it follows the sharding of its inputs."
        )
