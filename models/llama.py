"""The model."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from anchor_jax import backends
from anchor_jax.backends import Implementation
from anchor_jax.checks import DTYPES
from anchor_jax.config import AnchorConfig
from anchor_jax.models import checkpoint, parallel, prompts, tuned
from anchor_jax.models.cache import KVCache
from anchor_jax.models.config import LlamaConfig, token_ids
from anchor_jax.models.forward import forward
from anchor_jax.models.hub import Source
from anchor_jax.models.layers import Layers, RMSNorm, project
from anchor_jax.models.prefill import prefill
from anchor_jax.models.prompts import Tokens
from anchor_jax.models.quantized import Quantized, check_bits


class Llama(nnx.Module):
    """A Llama 2 or 3, Qwen2.5, Qwen3 or Mistral decoder. Make one with `from_pretrained`.

    model = Llama.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    last_logits, cache = model.prefill(tokens)
    """

    def __init__(
        self,
        config: LlamaConfig,
        weights: checkpoint.Weights,
        attention: AnchorConfig | None = AnchorConfig(),
        implementation: Implementation = None,
        mesh: Mesh | None = None,
    ) -> None:
        self.config, self.mesh = nnx.static(config), nnx.static(mesh)
        self.attention, self.implementation = nnx.static(attention), nnx.static(implementation)
        self.dtype = nnx.static(jnp.dtype(weights["norm.weight"].dtype))
        self.embed_tokens = nnx.Param(weights["embed_tokens.weight"])
        self.layers = Layers(config, weights)
        self.norm = RMSNorm(weights, "norm", config.rms_norm_eps)
        head = weights.get("lm_head.weight")
        self.lm_head = nnx.data(None if head is None else nnx.Param(head))

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        attention: AnchorConfig | None = AnchorConfig(),
        implementation: Implementation = None,
        config_overrides: Mapping[str, Any] | None = None,
        *,
        bits: int | None = None,
        mesh: Mesh | None = None,
    ) -> "Llama":
        """Loads Hugging Face safetensors, or a folder that `anchor-jax tune` wrote.

        Args:
            name_or_folder: A folder with `config.json`, or a name on the hub.
            dtype: Of weights and activations. None is float32 on a CPU and bfloat16 elsewhere.
            attention: How prefill selects stripes. None is dense attention.
            implementation: As in `anchor_attention`.
            config_overrides: Replaces entries of `config.json`, such as
                `max_position_embeddings` or `rope_scaling`.
            bits: 4 or 8 stores the layers' matrices as integers. None leaves them as they are.
            mesh: Splits the heads and the MLP over its only axis, or over the one named "model".
        """
        source = Source.of(name_or_folder)
        dtype = checked_dtype(dtype)
        config = read_config(source, config_overrides)
        _check_attention(attention, implementation, dtype, config)
        stored = tuned.stored_bits(source)
        if bits is not None:
            check_bits(bits)
            if stored not in (None, bits):
                raise ValueError(f"model {source.name!r} was tuned at {stored} bits, not {bits}")
        parallel.check(config, mesh, stored or bits)
        if stored is None:
            weights = checkpoint.load(source, config, dtype, mesh, bits)
        else:
            weights = tuned.load(source, config, dtype, mesh, stored)
        return cls(config, weights, attention, implementation, mesh)

    @property
    def bits(self) -> int | None:
        """The width of the layers' matrices, if they are quantized."""
        weight = self.layers.q_proj.weight
        return weight.bits if isinstance(weight, Quantized) else None

    def with_attention(self, attention: AnchorConfig | None) -> "Llama":
        """The same weights, not copied, under another setting. None is dense attention."""
        _check_attention(attention, self.implementation, self.dtype, self.config)
        other = copy.copy(self)
        other.attention = nnx.static(attention)
        return other

    def __call__(self, tokens: Tokens) -> jax.Array:
        """float32 logits [B, T, vocab] for tokens [B, T]. It compiles once for each length."""
        ids, counts = prompts.aligned(self.config, tokens, None)
        prompts.check_fits(self.config, ids.shape[1])
        return _all_logits(self, ids, counts)

    def prefill(
        self,
        tokens: Tokens,
        mask: Tokens | None = None,
        cache: KVCache | None = None,
        max_length: int | None = None,
        chunk_size: int | None = None,
    ) -> tuple[jax.Array, KVCache]:
        """Runs prompts into a cache. It never builds [B, T, vocab].

        Args:
            tokens: [B, T].
            mask: [B, T], true for real tokens. Padding may be on either side.
            cache: Continues from here, and consumes it. Pass `cache.copy()` to keep one.
            max_length: The cache's capacity. By default it fits the tokens, and grows as needed.
                Under the caller's `jit` it cannot grow, so continuing needs this.
            chunk_size: Runs this many tokens at a time, which bounds the activations' memory. A
                multiple of `128 * step` gives the result of one pass.

        Returns:
            float32 logits [B, vocab] after each sequence's last real token, and the cache.
        """
        return prefill(self, tokens, mask, cache, max_length, chunk_size)

    def _weights(self) -> checkpoint.Weights:
        """By the names that the constructor takes."""
        found = jax.tree.leaves_with_path(self, lambda x: isinstance(x, nnx.Param | Quantized))
        weights = {}
        for path, leaf in found:
            name = jax.tree_util.keystr(path[-2:], simple=True, separator=".")
            name += ".weight" * (len(path) == 1)  # The embedding and the head are bare.
            weights[name] = leaf.get_value() if isinstance(leaf, nnx.Param) else leaf
        return weights

    def _with_weights(self, changes: checkpoint.Weights) -> "Llama":
        weights = self._weights() | changes
        return Llama(self.config, weights, self.attention, self.implementation, self.mesh)

    def _logits(self, hidden: jax.Array) -> jax.Array:
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return project(self.norm(hidden), head[...], jnp.float32)


@jax.jit
def _all_logits(model: Llama, tokens: jax.Array, counts: jax.Array) -> jax.Array:
    return model._logits(forward(model, tokens, counts).hidden)


def read_config(source: Source, overrides: Mapping[str, Any] | None) -> LlamaConfig:
    overrides = tuned.with_stored_overrides(source, overrides)
    config = LlamaConfig.from_json(source.json("config.json"), overrides)
    if "eos_token_id" in overrides:
        return config
    more = token_ids(source.json("generation_config.json", required=False).get("eos_token_id"))
    return dataclasses.replace(config, stop_tokens=tuple(sorted({*config.stop_tokens, *more})))


def checked_dtype(dtype: DTypeLike | None) -> np.dtype:
    if dtype is None:
        return jnp.dtype(jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16)
    if (dtype if isinstance(dtype, str) else jnp.dtype(dtype).name) not in DTYPES:
        raise ValueError(f"dtype must be one of {DTYPES}, got {dtype!r}")
    return jnp.dtype(dtype)


def _check_attention(
    attention: AnchorConfig | None, implementation: Implementation, dtype: Any, config: LlamaConfig
) -> None:
    if not (attention is None or isinstance(attention, AnchorConfig)):
        raise TypeError(f"attention must be an AnchorConfig or None, got {attention!r}")
    backends.check(implementation, dtype, config.head_dim)
