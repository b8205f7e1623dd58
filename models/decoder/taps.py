"""A pass that *taps* a few rows of each sequence: it nudges their adapters, and reads them.

Each adapted projection adds its nudge to those rows alone, within the span of its `lora_b`.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.core.mask import Integers
from anchor_jax.models import parallel
from anchor_jax.models.decoder import forward, layers
from anchor_jax.models.decoder.experts import Experts
from anchor_jax.models.decoder.layers import Stream
from anchor_jax.models.decoder.model import Decoder
from anchor_jax.models.decoder.parts import Linear, is_long, project
from anchor_jax.nn import shares

NO_ROW = -1
# Projections that take another's input, which is read once.
_SAME_INPUT = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}

type ByModule = dict[str, jax.Array]  # By a projection's name.


class Readings(NamedTuple):
    """At the P tapped rows of each sequence."""

    inputs: ByModule  # [L, B, P, inputs], under the names that `input_of` gives.
    sizes: ByModule  # float32 [L, B, P], the root mean square of the output before its nudge.


def input_of(module: str) -> str:
    return _SAME_INPUT.get(module, module)


def tapped_pass(
    model: Decoder, tokens: Integers, counts: Integers, rows: Integers, nudges: ByModule
) -> tuple[jax.Array, Readings]:
    """The hidden states [B, T, hidden] of a strictly causal pass, and its readings.

    Args:
        tokens, counts: As in `forward`.
        rows: [B, P], all different within a sequence, or `NO_ROW`.
        nudges: [L, B, P, rank] for each projection with an adapter. A row's output gains
            `lora_b @ nudge`, times its own size.
    """
    batch_axis = parallel.batch_axis(model.mesh, len(tokens))
    by_sequence = jax.P(batch_axis)
    by_head = jax.P(None, None, parallel.axis_of(model.mesh))
    run = parallel.on_shards(
        functools.partial(_on_one_device, batch_axis),
        model.mesh,
        (forward.specs_of(model), by_sequence, by_sequence, jax.P(None, batch_axis), by_head),
        jax.P(),
    )
    batch = forward.Batch._make((tokens, counts, None, None, None))
    return run(model, batch, rows, nudges, forward.limits_by_head(model))


def _on_one_device(
    batch_axis: str | None,
    model: Decoder,
    batch: forward.Batch,
    rows: jax.Array,
    nudges: ByModule,
    limits: jax.Array | None,
) -> tuple[jax.Array, Readings]:
    axis = parallel.sequence_axis(model.mesh)
    stream, records = layers.scan(
        model.config,
        model.layers,
        functools.partial(_one_layer, model, batch.counts, rows),
        Stream(forward.embedded(model, batch, axis), None),
        (nudges, limits),
        around=lambda body: body,
    )
    assert isinstance(records, Readings)
    hidden = shares.joined(stream.x, axis, batch.tokens.shape[1])
    if batch_axis is None:
        return hidden, records
    of_all = functools.partial(lax.all_gather, axis_name=batch_axis, tiled=True)
    return of_all(hidden), of_all(records, axis=1)


def _one_layer(
    model: Decoder, counts: jax.Array, rows: jax.Array, stream: Stream, scanned: layers.Scanned
) -> tuple[Stream, Readings]:
    number, layer, (nudges, limits) = scanned
    axis = parallel.sequence_axis(model.mesh)
    readings = Readings({}, {})

    def tapped[Part](part: Part, rows: jax.Array | None) -> Part:
        def tap(x: object) -> object:
            if isinstance(x, Linear) and x.name in nudges:
                return _Tap(x, nudges[x.name], rows, axis, readings)
            return x

        return jax.tree.map(tap, part, is_leaf=lambda x: isinstance(x, Linear))

    limit = forward.limit_keywords(model, limits)
    x, _ = tapped(layer, rows).after_attention(
        stream, number, seq_lengths=counts, q_offset=0, lookahead=False, **limit
    )
    if isinstance(layer.mlp, Experts):  # They have no adapters.
        out = layer.after_mlp(x, number, model.layers)
    elif is_long(x):  # A tap cannot reach into the MLP's loop, so its rows go through again, alone.
        own = layer.added(tapped(layer.mlp, None), shares.take(x, rows, axis))  # [B, P, hidden]
        out = shares.put(layer.after_mlp(x, number, model.layers), rows, own, axis)
    else:
        out = layer.added(tapped(layer.mlp, rows), x)
    return Stream(out, None), readings


@dataclasses.dataclass(frozen=True)
class _Tap:
    """Stands in for one layer's projection, and writes to `readings` when it is called."""

    linear: Linear
    nudges: jax.Array  # [B, P, rank]
    rows: jax.Array | None  # [B, P]. None if it is called on the tapped rows alone.
    axis: str | None  # The mesh's axis that splits the rows.
    readings: Readings

    def __call__(self, x: jax.Array) -> jax.Array:
        linear = self.linear
        assert linear.lora_b is not None
        y = linear(x)
        inputs = self._tapped(x)  # [B, P, inputs]
        outputs = self._tapped(y).astype(jnp.float32)  # [B, P, outputs]

        power = jnp.square(outputs).mean(-1)
        if linear.axis is not None and linear.split == "inputs":
            inputs = lax.all_gather(inputs, linear.axis, axis=2, tiled=True)
        elif linear.axis is not None:
            power = lax.pmean(power, linear.axis)
        sizes = jnp.sqrt(power)
        self.readings.inputs[input_of(linear.name)] = inputs
        self.readings.sizes[linear.name] = sizes

        outputs += project(self.nudges * sizes[..., None], linear.lora_b[...])
        outputs = outputs.astype(y.dtype)
        return outputs if self.rows is None else shares.put(y, self.rows, outputs, self.axis)

    def _tapped(self, x: jax.Array) -> jax.Array:
        return x if self.rows is None else shares.take(x, self.rows, self.axis)
