"""Which weights of a Llama are tuned, and which are frozen."""

import jax
import jax.numpy as jnp

from anchor_jax.models import Llama, Quantized
from anchor_jax.models.runtime.llama import weights_of, with_weights
from anchor_jax.models.runtime.prompts import check_count
from anchor_jax.models.weights import checkpoint
from anchor_jax.models.weights.checkpoint import Weights

MOST_RANK = 4096


def split(
    model: Llama, *, full: bool = False, rank: int = 8, seed: int = 0
) -> tuple[Weights, Llama]:
    """The weights to tune, by name, and the frozen rest, which is only for `merge`.

        weights, frozen = split(model)
        logits = merge(weights, frozen)(tokens)

    Nothing is copied, so a step on weights that `model` already had consumes `model`.

    Args:
        model: It is left as it is.
        full: Tune the integers of a quantized model, and not adapters.
        rank: Of the adapters. A model that has adapters keeps them; new ones change nothing yet.
        seed: Of new adapters.
    """
    if full and model.bits is None:
        raise ValueError("full=True tunes integers, so load the model with bits=4 or bits=8")
    if full:
        weights = {name: x for name, x in weights_of(model).items() if isinstance(x, Quantized)}
    else:
        weights = _adapters(model, rank, seed)
    return weights, with_weights(model, dict.fromkeys(weights))


def merge(weights: Weights, frozen: Llama) -> Llama:
    """The model that `split`'s two parts make. It works under `jit`, and copies nothing."""
    return with_weights(frozen, weights)


def streams(seed: int) -> jax.Array:
    """The keys of a run's adapters and of its steps."""
    return jax.random.split(jax.random.key(seed, impl="threefry2x32"))


def _adapters(model: Llama, rank: int, seed: int) -> Weights:
    check_count("rank", rank, MOST_RANK)
    have = weights_of(model)
    modules = checkpoint.projections(model.config)
    adapters_key, _ = streams(seed)
    adapters = {}
    for module, key in zip(modules, jax.random.split(adapters_key, len(modules)), strict=True):
        shapes = checkpoint.abstract_adapter(model.config, module, rank)
        down, up = shapes  # The names of [L, rank, inputs] and [L, outputs, rank].
        if down not in have:
            adapters[down] = jax.random.normal(key, shapes[down].shape, shapes[down].dtype)
            adapters[up] = jnp.zeros(shapes[up].shape, shapes[up].dtype)
        elif have[down].shape == shapes[down].shape:
            adapters |= {down: have[down], up: have[up]}
        else:
            raise ValueError(f"the model has adapters of rank {have[down].shape[1]}, not {rank}")
    return adapters
