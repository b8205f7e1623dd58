"""Calibration, step 1: how much the predictions move with each head's output.

For a small error `e` in one number of a head's output, the KL is about `F * e**2 / 2`. `F`, the
Fisher information, is the mean squared gradient of the log-probability of labels that the model
draws itself. Each layer adds a *nudge* of zeros to its output, and the gradient is that of the
nudges.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils

from anchor_jax.evaluation.subject import Call, Layout, Subject
from anchor_jax.system import progress

_ROWS = 512  # Of an excerpt of the text, and of a nudge.
_EXCERPTS = 2  # The text's start and its end.
_SKIPPED_ROWS = 64  # The first rows are the sink, which no error reaches.


def sensitivities(subject: Subject, tokens: np.ndarray, layout: Layout) -> np.ndarray:
    """[L, 1, N, value size]: the KL for each squared unit of error."""
    layers, heads = layout.layers_and_heads
    nudges = jax.ShapeDtypeStruct((layers, len(tokens), heads, _ROWS, layout.value_size), "float32")
    starts = np.linspace(0, layout.longest - _ROWS, _EXCERPTS).astype(int)
    excerpts = {start: tokens[:, start : start + _ROWS] for start in starts}
    try:
        logits = subject.differentiable(excerpts[0], _Nudged(), nudges)
    except Exception as error:  # A function may be bound to its length, as by its segment ids.
        progress.note(
            f"The model does not take {_ROWS} tokens ({type(error).__name__}), so its gradient is "
            f"taken on all {tokens.shape[1]:,}, which needs more memory."
        )
        excerpts = {0: tokens}
        logits = subject.differentiable(tokens, _Nudged(), nudges)
    found = [
        _on_the_host(_fisher(logits, excerpt, jax.random.key(start), nudges.shape))
        for start, excerpt in excerpts.items()
    ]
    return np.mean(found, 0).mean(1, keepdims=True) / 2


def _on_the_host(x: jax.Array) -> np.ndarray:
    """Some heads may lie on other processes' devices."""
    return np.asarray(x if x.is_fully_addressable else multihost_utils.process_allgather(x, True))


@functools.partial(jax.jit, static_argnames="shape")
def _fisher(
    logits: jax.tree_util.Partial, tokens: jax.Array, seed: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    """[L, B, N, value size], for nudges of `shape`."""

    def log_probability(nudges: jax.Array) -> jax.Array:
        predicted = jax.nn.log_softmax(logits(tokens, nudges).astype(jnp.float32))  # [B, T, V]
        labels = jax.random.categorical(seed, lax.stop_gradient(predicted))
        is_label = labels[..., None] == jnp.arange(predicted.shape[-1])
        return jnp.where(is_label, predicted, 0).sum()

    gradient = jax.grad(log_probability)(jnp.zeros(shape, jnp.float32))
    return jnp.square(gradient[:, :, :, _SKIPPED_ROWS:]).mean(3)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Nudged:
    """An instrument: dense attention in float32, plus the layer's nudge [B, N, _ROWS, size]."""

    def __call__(self, call: Call, nudge: jax.Array) -> tuple[jax.Array, None]:
        query, key, value = (x.astype(jnp.float32) for x in (call.query, call.key, call.value))
        wide = dataclasses.replace(call, query=query, key=key, value=value, implementation="xla")
        out = wide.dense()  # [B, T, N, value size]

        # If there are more rows than the nudge has, it is spread evenly over them.
        rows = out.shape[1]
        gap = rows // _ROWS - 1
        after = rows - _ROWS - gap * (_ROWS - 1)
        nudge = nudge[..., : out.shape[-1]].swapaxes(1, 2)
        nudge = lax.pad(nudge, np.float32(0), [(0, 0, 0), (0, after, gap), (0, 0, 0), (0, 0, 0)])
        out += jnp.where(call.is_real[:, :, None, None], nudge, 0)
        return out.astype(call.query.dtype), None
