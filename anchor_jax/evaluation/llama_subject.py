"""A `Llama` as a subject. Its outputs are hidden states, so nothing builds [T, V]."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.core.mask import Mask
from anchor_jax.core.scoring import Scoring
from anchor_jax.evaluation.fidelity import head_of, whole_prefill
from anchor_jax.evaluation.subject import Call, Instrument, Layout
from anchor_jax.models import Llama, LlamaConfig
from anchor_jax.models.calibration import Shape
from anchor_jax.models.decoder.forward import forward, logits_of
from anchor_jax.models.decoder.strategy import Strategy
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.compiling import PrefillJit
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import AnchorConfig


def layout_of(config: LlamaConfig, tokens: np.ndarray) -> Layout:
    """It needs no weights, so a command can check its request before it loads them."""
    prompts.check_fits(config, tokens.shape[1])
    _, counts = prompts.aligned(config, tokens, None)
    return Layout(
        shape=Shape.of(config),
        value_size=config.head_dim,
        global_layers=list(config.global_layers),
        mask=Mask.causal(counts),
        dense_rows=BLOCK,
    )


class LlamaSubject:
    """See `Subject`. `dense` and `sparse` are the model's real prefill."""

    def __init__(self, model: Llama) -> None:
        self._model = model.with_attention(None)  # So that every setting shares its compiles.

    @property
    def head(self) -> jax.tree_util.Partial:
        return head_of(self._model)

    def layout(self, tokens: np.ndarray) -> Layout:
        return layout_of(self._model.config, tokens)

    def dense(self, tokens: np.ndarray) -> np.ndarray:
        return np.stack([whole_prefill(self._model, sequence)[0] for sequence in tokens])

    def sparse(
        self, tokens: np.ndarray, layout: Layout, config: AnchorConfig, limits: np.ndarray
    ) -> tuple[np.ndarray, float]:
        model = self._model.with_attention(config)
        prefills = [whole_prefill(model, sequence, limits)[:2] for sequence in tokens]
        hidden, densities = zip(*jax.device_get(prefills), strict=True)
        return np.stack(hidden), float(np.mean(densities))

    def run[Given, Record](
        self, tokens: np.ndarray, instrument: Instrument[Given, Record], per_layer: Given
    ) -> tuple[np.ndarray, Record]:
        return jax.device_get(_compiled_pass(self._model, instrument, tokens, per_layer))

    def differentiable(
        self,
        tokens: np.ndarray,
        instrument: Instrument[jax.Array, None],
        per_layer: jax.ShapeDtypeStruct,
    ) -> jax.tree_util.Partial:
        return jax.tree_util.Partial(_logits, self._model, instrument)


def _instrumented_pass[Given, Record](
    model: Llama,
    instrument: Instrument[Given, Record],
    tokens: jax.Array,
    per_layer: Given,
    recompute: bool = False,
) -> tuple[jax.Array, Record]:
    """The hidden states [B, T, hidden], and the records."""
    call_with = functools.partial(
        Call, scoring=Scoring.usual(model.config.head_dim), implementation=model.implementation
    )

    def attend(
        query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, given: Given
    ) -> tuple[jax.Array, Record]:
        return instrument(call_with(query, key, value, mask), given)

    counts = jnp.full(len(tokens), tokens.shape[1])
    done = forward(model, tokens, counts, strategy=Strategy(attend, per_layer), recompute=recompute)
    return done.hidden, done.records


_compiled_pass = PrefillJit(_instrumented_pass)


def _logits(
    model: Llama, instrument: Instrument[jax.Array, None], tokens: jax.Array, per_layer: jax.Array
) -> jax.Array:
    hidden, _ = _instrumented_pass(model, instrument, tokens, per_layer, recompute=True)
    return logits_of(model, hidden)
