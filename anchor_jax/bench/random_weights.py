"""A model of Llama-3.1-8B's shape that needs no download, and a way to give it a density.

Random weights attend to all keys alike, so the default config drops none of them. A real model puts
much of its attention on the first token. `with_sink` does that, by as much as a density needs.
"""

import math

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from anchor_jax.backends import Implementation
from anchor_jax.bench import measure
from anchor_jax.evaluation.fidelity import whole_prefill
from anchor_jax.models import Llama
from anchor_jax.models.config import LlamaConfig
from anchor_jax.system import progress

RANDOM_8B = "random-llama-3.1-8b"
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_FIRST_TOKEN = 0
# Entries of the hidden state that no layer changes: 1 for every token, and 1 for the first alone.
_ALWAYS = 0
_IS_FIRST = 1
_SINK_QUERY = 4.0


def model(
    config: LlamaConfig, dtype: np.dtype, implementation: Implementation, mesh: Mesh | None = None
) -> Llama:
    """Its hidden states stay near unit size, so that all its layers have about the same density."""
    made = Llama(config, implementation=implementation, mesh=mesh, dtype=dtype, rngs=nnx.Rngs(0))
    attention = made.layers.self_attn
    entries = np.arange(config.hidden_size)
    is_free = (entries != _ALWAYS) & (entries != _IS_FIRST)

    embeddings = made.embed_tokens[...] * math.sqrt(config.hidden_size)  # [V, hidden]
    embeddings = embeddings.at[:, _ALWAYS].set(1).at[:, _IS_FIRST].set(0)
    made.embed_tokens[...] = embeddings.at[_FIRST_TOKEN, _IS_FIRST].set(1)
    for branch in (attention.out, made.layers.mlp.down_proj):
        assert isinstance(branch.weight, nnx.Param)
        branch.weight[...] *= (is_free[:, None] / (2 * config.num_hidden_layers)).astype(dtype)
    attention.query.weight[...] *= 3  # Spreads the scores, to tell keys apart.
    return made


def tokens(config: LlamaConfig, count: int) -> np.ndarray:
    drawn = np.random.default_rng(0).integers(1, config.vocab_size, count, np.int32)
    drawn[0] = _FIRST_TOKEN
    return drawn


def with_sink(base: Llama, nats: float) -> Llama:
    """A `model` in which every row scores the first of `tokens` about `nats` higher."""
    config = base.config
    size = config.head_dim
    changed = jax.tree.map(lambda x: x, base)  # New variables around the same arrays.
    attention = changed.layers.self_attn
    # Heads differ by up to a nat either way, which also hides the steps of a 16-bit weight.
    shape = (config.num_hidden_layers, config.num_key_value_heads)
    by_head = nats + np.random.default_rng(0).uniform(-1, 1, shape)  # [L, K]
    for linear, entry, factor in (
        (attention.query, _ALWAYS, np.array(_SINK_QUERY)),
        (attention.key, _IS_FIRST, by_head * math.sqrt(size) / _SINK_QUERY),
    ):
        slowest = np.s_[size - 1 :: size]  # RoPE hardly turns a head's last entry.
        weight = linear.weight[...].at[:, slowest].set(0)  # [L, heads * D, hidden]
        linear.weight[...] = weight.at[:, slowest, entry].set(factor.astype(weight.dtype))
    return changed


def with_density(base: Llama, prompt: np.ndarray, density: float) -> Llama:
    """`with_sink`, such that its own setting reaches `density` to within 3%."""

    def reached(nats: float) -> float:
        return float(whole_prefill(with_sink(base, nats), prompt, None)[1].mean())

    with progress.stage(f"Finding the weights for density {density}"):
        nats = measure.search(density, sparse=36, dense=0, reach=reached, tolerance=0.03)
        return with_sink(base, nats)
