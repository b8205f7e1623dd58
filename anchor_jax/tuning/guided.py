"""The guided estimator, for examples with choices: each fork has a perturbation of its own.

The paper's perturbs every weight, and learns one number from a batch. But the gradient of an
adapter's `lora_a` for one row is an outer product, of that row's input and of `rank` numbers. A
forward pass shows the input, so only those few numbers need guessing.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from anchor_jax.core.geometry import ceil_div
from anchor_jax.models import Llama, parallel
from anchor_jax.models.decoder.taps import NO_ROW, ByModule, Readings, input_of, tapped_pass
from anchor_jax.models.weights.checkpoint import Weights, projections, spec_of
from anchor_jax.system import progress
from anchor_jax.tuning import data, guide, objective
from anchor_jax.tuning.data import Batch, Example
from anchor_jax.tuning.noise import TRIAL, UPDATE, perturbation
from anchor_jax.tuning.parts import merge

_MOST_ROWS = 4  # That a step taps in one sequence.
# A step's moves, as shares of the rows' outputs, have a norm of this many times the learning rate.
# So a rate that suits the paper's estimator suits this one.
_STRIDE = 10
# The guide's sample. The rows that predict nothing are there because an update moves them too.
_SAMPLED_SEQUENCES = 64
_SAMPLED_OTHERS = 3  # In each, beside one fork.


class Tapped(NamedTuple):
    batch: Batch
    rows: np.ndarray  # [B, P]


def first_tuned(model: Llama) -> int:
    """The layers before it stay as they are: they add more noise than they learn."""
    return model.config.num_hidden_layers // 2


def started(tuned: Weights, frozen: Llama, key: jax.Array) -> Weights:
    """Where an adapter is still idle, `lora_b` becomes random and `lora_a` zero, so it stays so.

    Steps move only `lora_a`. The weights of a run that has begun come back unchanged.
    """
    modules = projections(frozen.config)
    is_tuned = np.arange(frozen.config.num_hidden_layers) >= first_tuned(frozen)
    started = {}
    for module, own_key in zip(modules, jax.random.split(key, len(modules)), strict=True):
        down = np.asarray(tuned[f"{module}.lora_a"])  # [L, rank, inputs]
        up = np.asarray(tuned[f"{module}.lora_b"])  # [L, outputs, rank]
        is_new = (is_tuned & ~up.any((1, 2)))[:, None, None]
        columns = np.asarray(jax.random.normal(own_key, up.shape)) / math.sqrt(up.shape[1])
        started[f"{module}.lora_a"] = np.where(is_new, 0, down)
        started[f"{module}.lora_b"] = np.where(is_new, columns, up)
    mesh = frozen.mesh
    return {
        name: jax.device_put(x, parallel.sharding(mesh, spec_of(frozen.config, name, mesh)))
        for name, x in started.items()
    }


def rows_to_tap(examples: Sequence[Example]) -> int:
    """P, which is the same for every step of a run."""
    return min(_MOST_ROWS, max(len(data.forks_of(x.completion, x.choices)) for x in examples))


def with_rows(batch: Batch, count: int, random: np.random.RandomState) -> Tapped:
    """With `count` of each sequence's forks, or all of them if they are fewer."""
    assert batch.offer_rows is not None
    is_fork = (batch.offer_rows[:, :, None] == np.arange(batch.tokens.shape[1])).any(1)
    return Tapped(batch, _some_of(is_fork, count, random))


def _some_of(is_wanted: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
    """[B, count], from bool [B, T]."""
    lots = np.where(is_wanted, random.random_sample(is_wanted.shape), np.inf)
    rows = np.argsort(lots, 1)[:, :count]
    return np.where(np.take_along_axis(is_wanted, rows, 1), rows, NO_ROW).astype(np.int32)


def sampled_guide(
    tuned: Weights,
    frozen: Llama,
    examples: Sequence[Example],
    batch_size: int,
    random: np.random.RandomState,
) -> ByModule:
    """Of the model without its adapters, so a run that resumes finds the same again."""
    size = min(batch_size, len(examples), _SAMPLED_SEQUENCES)
    order = itertools.cycle(random.permutation(len(examples)))
    chosen = [examples[next(order)] for _ in range(ceil_div(_SAMPLED_SEQUENCES, size) * size)]
    whole = data.stacked(chosen, len(chosen))  # At one length, which compiles once.

    forks = with_rows(whole, 1, random).rows
    positions = np.arange(whole.tokens.shape[1])
    is_other = (positions < whole.counts[:, None]) & (positions != forks)
    rows = np.concatenate([forks, _some_of(is_other, _SAMPLED_OTHERS, random)], 1)

    def samples() -> Iterator[dict[str, np.ndarray]]:
        for start in progress.bar(range(0, len(chosen), size), "Sampling"):
            some = [x[start : start + size] for x in (whole.tokens, whole.counts, rows)]
            yield jax.device_get(_untuned_inputs(tuned, frozen, *some))

    return guide.guide_of(samples())


@jax.jit
def _untuned_inputs(
    tuned: Weights, frozen: Llama, tokens: jax.Array, counts: jax.Array, rows: jax.Array
) -> ByModule:
    """[tuned layers, B * P, inputs]"""
    model = merge(jax.tree.map(jnp.zeros_like, tuned), frozen)
    model = model.with_attention(objective.sparsity(model, tokens))
    nudges = {
        module: jnp.zeros((model.config.num_hidden_layers, *rows.shape, _rank(tuned)))
        for module in projections(model.config)
    }
    _, readings = tapped_pass(model, tokens, counts, rows, nudges)
    return _by_tuned_row(readings, first_tuned(model)).inputs


@functools.partial(jax.jit, static_argnames=("eps", "bits"), donate_argnums=0)
def step(
    tuned: Weights,
    key: jax.Array,
    learning_rate: ArrayLike,
    frozen: Llama,
    bases: ByModule,
    tapped: Tapped,
    *,
    eps: float,
    bits: int | None,
) -> tuple[Weights, jax.Array]:
    """Two forward passes and an update. Returns the weights, and the mean of the two losses.

    `eps` is a share of each projection's output, at a tapped row.
    """
    batch, rows = tapped
    model = merge(tuned, frozen)
    model = model.with_attention(objective.sparsity(model, batch.tokens))
    modules = projections(model.config)
    first = first_tuned(model)

    def directions(copy: int) -> ByModule:
        """[L, B, P, rank], scaled so that `lora_b` takes them to entries of unit size."""
        shape = (len(modules), model.config.num_hidden_layers, *rows.shape, _rank(tuned))
        return {
            module: drawn * _gains(tuned[f"{module}.lora_b"], frozen)[:, None, None, None]
            for module, drawn in zip(modules, perturbation(key, shape, bits, copy), strict=True)
        }

    # Measure each tapped row's slope. One pass follows the other, so that they share memory.
    def evaluate(size: jax.Array) -> tuple[jax.Array, Readings]:
        nudges = {module: size * x for module, x in directions(TRIAL).items()}
        hidden, readings = tapped_pass(model, batch.tokens, batch.counts, rows, nudges)
        return objective.row_losses(model, hidden, batch), _by_tuned_row(readings, first)

    losses, readings = lax.map(evaluate, jnp.array([eps, -eps], jnp.float32))
    readings = jax.tree.map(lambda x: x.mean(0), readings)  # The nudges cancel.
    rises = jnp.take_along_axis(losses[0] - losses[1], rows, 1)
    rises = jnp.where(rows == NO_ROW, 0, rises).ravel()  # [B * P]
    norm = jnp.linalg.norm(rises)
    moves = -_STRIDE * learning_rate * rises / jnp.where(norm > 0, norm, 1)

    # Change `lora_a` so that each row's own input gives its move.
    moved = dict(tuned)
    for module, direction in directions(UPDATE).items():
        wanted = lax.collapse(direction[first:], 1, 3)  # [tuned layers, B * P, rank]
        wanted *= (moves * readings.sizes[module])[..., None]
        name = input_of(module)
        change = lax.map(lambda x: _change(*x), (wanted, bases[name], readings.inputs[name]))
        moved[f"{module}.lora_a"] += jnp.pad(change, ((first, 0), (0, 0), (0, 0)))
    return moved, losses.mean(0).sum() / objective.terms(batch).sum()


def _change(wanted: jax.Array, basis: jax.Array, inputs: jax.Array) -> jax.Array:
    """Of one `lora_a` [rank, inputs], whose product is divided by the root of its width."""
    return wanted.T @ guide.novelties(basis, inputs) * math.sqrt(inputs.shape[1])


def _gains(up: jax.Array, model: Llama) -> jax.Array:
    """[L], from `lora_b` [L, outputs, rank]. A layer that is not tuned has 0."""
    power = jnp.square(up).sum(2).mean(1)
    is_tuned = (jnp.arange(len(up)) >= first_tuned(model)) & (power > 0)
    return jnp.where(is_tuned, lax.rsqrt(power), 0)


def _by_tuned_row(readings: Readings, first: int) -> Readings:
    """From [L, B, P, ...] to [tuned layers, B * P, ...]."""
    return jax.tree.map(lambda x: lax.collapse(x[first:], 1, 3), readings)


def _rank(tuned: Weights) -> int:
    return tuned["q_proj.lora_a"].shape[1]
