"""A user's `logits(tokens, attend)` as a subject.

The function is traced once for each instrument and shape, and the trace is what runs. So however
it jits `attend`, trying other budgets compiles nothing, and the weights that it closes over are
arguments of the program, not constants in it. Records leave its scans by a callback to the host.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr
from jax.typing import ArrayLike

from anchor_jax.core.mask import Mask
from anchor_jax.evaluation import nnx_closures
from anchor_jax.evaluation.recording import InstrumentedAttend, Recorder
from anchor_jax.evaluation.subject import Call, Instrument, Layout
from anchor_jax.models.calibration import Shape
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import AnchorConfig

# From tokens [B, T] and an `attend` to logits [B, T, V].
type Logits = Callable[[jax.Array, Callable[..., jax.Array]], jax.Array]


class FunctionSubject:
    """See `Subject`. Its outputs are the function's logits, which it keeps on the host."""

    def __init__(self, logits: Logits, sharding: jax.NamedSharding | None) -> None:
        """`sharding` is that of the user's tokens, which the function may rely on."""
        if jax.process_count() > 1:
            raise ValueError(
                f"a function can be measured in one process only, and there are "
                f"{jax.process_count()}; use one host's devices. The plan then runs anywhere."
            )
        self._logits = logits
        self._sharding = sharding
        self._programs: dict[object, tuple[jax.tree_util.Partial, Recorder]] = {}
        self._layers = 0  # Until `layout` has counted them.

    @property
    def head(self) -> jax.tree_util.Partial:
        return jax.tree_util.Partial(jnp.asarray)

    def layout(self, tokens: np.ndarray) -> Layout:
        program, recorder = self._traced(tokens, _survey, None)
        _run_for_records(program, tokens, None)
        surveys: list[_Survey] = recorder.by_layer()
        self._layers = len(surveys)

        heads = [len(survey.head_sizes) for survey in surveys]
        if len(set(heads)) > 1:
            raise ValueError(f"every layer must have as many query heads, got {heads}")
        global_layers = [layer for layer, survey in enumerate(surveys) if survey.has_candidates]
        typical = surveys[min(global_layers, default=0)]
        if not (typical.stop > typical.start).any():
            raise ValueError("the lengths that attend was given leave no row to measure")
        return Layout(
            shape=Shape(len(surveys), heads[0]),
            value_size=max(int(survey.head_sizes[0]) for survey in surveys),
            global_layers=global_layers,
            mask=Mask(typical.start, typical.stop, typical.segments),
            dense_rows=0,
        )

    def dense(self, tokens: np.ndarray) -> np.ndarray:
        return self.run(tokens, _dense, None)[0]

    def sparse(
        self, tokens: np.ndarray, layout: Layout, config: AnchorConfig, limits: np.ndarray
    ) -> tuple[np.ndarray, float]:
        logits, densities = self.run(tokens, _Sparse(config), limits[:, None])  # [L, B, N]
        return logits, layout.mean_density(np.asarray(densities).mean(1))

    def run[Given, Record](
        self, tokens: np.ndarray, instrument: Instrument[Given, Record], per_layer: Given
    ) -> tuple[np.ndarray, Record]:
        program, recorder = self._traced(tokens, instrument, per_layer)
        logits = np.asarray(_run(program, tokens, per_layer))
        records = recorder.by_layer()
        if len(records) != self._layers:
            raise ValueError(
                f"logits ran {self._layers} layers in one pass and {len(records)} in another; "
                "every pass must run them all"
            )
        return logits, jax.tree.map(lambda *layers: np.stack(layers), *records)

    def differentiable(
        self,
        tokens: np.ndarray,
        instrument: Instrument[jax.Array, None],
        per_layer: jax.ShapeDtypeStruct,
    ) -> jax.tree_util.Partial:
        return self._trace(tokens, instrument, per_layer, None)

    def _traced[Given, Record](
        self, tokens: np.ndarray, instrument: Instrument[Given, Record], per_layer: Given
    ) -> tuple[jax.tree_util.Partial, Recorder]:
        """The program, and where its records arrive."""
        key = (tokens.shape, instrument)
        if key not in self._programs:
            recorder = Recorder[Record]()
            self._programs[key] = self._trace(tokens, instrument, per_layer, recorder), recorder
        return self._programs[key]

    def _trace[Given, Record](
        self,
        tokens: np.ndarray,
        instrument: Instrument[Given, Record],
        per_layer: Given | jax.ShapeDtypeStruct,
        recorder: Recorder | None,
    ) -> jax.tree_util.Partial:
        """A function of the tokens and `per_layer`, whose leaves are the user's weights."""

        def instrumented(tokens: jax.Array, per_layer: Given) -> jax.Array:
            attend = InstrumentedAttend(tokens.shape, instrument, per_layer, recorder)
            if self._sharding is not None:
                tokens = _placed(tokens, self._sharding)
            logits = nnx_closures.call(self._logits, tokens, attend)
            attend.check_was_called()
            return _checked_logits(logits, tokens.shape)

        trace = jax.make_jaxpr(instrumented)(tokens, per_layer)
        return jax.tree_util.Partial(functools.partial(_evaluate, trace.jaxpr), trace.consts)


def _placed(tokens: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
    if sharding.mesh.explicit_axes:
        return jax.reshard(tokens, sharding)
    return jax.lax.with_sharding_constraint(tokens, sharding)


def _checked_logits(logits: object, tokens_shape: tuple[int, ...]) -> jax.Array:
    wanted = "logits must return one float array of shape [{}, {}, vocabulary]".format(
        *tokens_shape
    )
    if not isinstance(logits, jax.Array):
        raise TypeError(f"{wanted}, got {type(logits).__name__}")
    if logits.shape[:-1] != tokens_shape or not jnp.issubdtype(logits.dtype, jnp.floating):
        raise ValueError(f"{wanted}, got {logits.dtype}{list(logits.shape)}")
    return logits


def _evaluate(
    jaxpr: Jaxpr, weights: list[jax.Array], tokens: jax.Array, per_layer: object
) -> jax.Array:
    return jax.core.eval_jaxpr(jaxpr, weights, tokens, *jax.tree.leaves(per_layer))[0]


@jax.jit
def _run(program: jax.tree_util.Partial, tokens: jax.Array, per_layer: object) -> jax.Array:
    return program(tokens, per_layer)


@jax.jit
def _run_for_records(program: jax.tree_util.Partial, tokens: jax.Array, per_layer: object) -> None:
    """With the logits unused, the compiler drops all that the records do not depend on."""
    program(tokens, per_layer)


class _Survey(NamedTuple):
    """What a layer's call looks like. None of it depends on the activations."""

    head_sizes: jax.Array  # [N], of the values.
    has_candidates: jax.Array  # A scalar. False under a sliding window.
    start: jax.Array  # These three are the mask's.
    stop: jax.Array
    segments: jax.Array | None


def _survey(call: Call, _: None) -> tuple[jax.Array, _Survey]:
    mask = call.mask
    rows, heads = call.query.shape[1:3]
    blocks = mask.group_starts(1, jnp.arange(rows // BLOCK + 2))
    low, high = mask.candidates(1, blocks)
    head_sizes = jnp.full(heads, call.value.shape[-1])
    survey = _Survey(head_sizes, (high > low).any(), mask.start, mask.stop, mask.segments)
    return call.dense(), survey


def _dense(call: Call, _: None) -> tuple[jax.Array, None]:
    return call.dense(), None


@dataclasses.dataclass(frozen=True)
class _Sparse:
    """The op, as `anchor_attention` and `Calibration.attend` run it. It records the density."""

    config: AnchorConfig

    def __call__(self, call: Call, limits: ArrayLike) -> tuple[jax.Array, jax.Array]:
        attended = call.sparse(self.config, limits)
        return attended.out, call.mask.density(self.config.step, attended.kept)
