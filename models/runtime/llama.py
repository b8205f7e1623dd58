"""The model as its users meet it: loading, saving, logits and prefill."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from anchor_jax.backends import Implementation
from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.models import tokenizer
from anchor_jax.models.calibration import Calibration, Setting, config_of
from anchor_jax.models.config import LlamaConfig, token_ids
from anchor_jax.models.decoder.loss import all_logits, mean_loss
from anchor_jax.models.decoder.model import Decoder, check_attention
from anchor_jax.models.decoder.parts import Linear, RMSNorm
from anchor_jax.models.hub import Source
from anchor_jax.models.runtime import cache as caches
from anchor_jax.models.runtime import generation_config, inputs, prompts
from anchor_jax.models.runtime.compiling import ModelJit
from anchor_jax.models.runtime.prefill import Prefill
from anchor_jax.models.runtime.prompts import Tokens
from anchor_jax.models.weights import adapter, checkpoint, saving, tuned
from anchor_jax.models.weights.quantized import check_bits
from anchor_jax.op.checks import DTYPES
from anchor_jax.selection.config import AnchorConfig
from anchor_jax.system import hardware, tensors

_all_logits = ModelJit(all_logits, static_argnames="lookahead")
_mean_loss = ModelJit(mean_loss)


class Llama(Decoder):
    """A Llama, Mistral, Qwen, Gemma, Granite, Phi, SmolLM or OLMo decoder, on `AnchorAttention`.

        model = Llama.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        last_logits, cache = model.prefill(tokens)

        model = Llama(LlamaConfig(...), rngs=nnx.Rngs(0))  # Random weights.

    Args:
        weights: By names like `q_proj.weight`, stacked over the layers, in place of `rngs`.
        attention, implementation, mesh, dtype: As in `from_pretrained`.
        rngs: Draws the weights.
    """

    def __init__(
        self,
        config: LlamaConfig,
        weights: checkpoint.Weights | None = None,
        attention: Setting | None = AnchorConfig(),
        implementation: Implementation = None,
        mesh: Mesh | None = None,
        *,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if not isinstance(config, LlamaConfig):
            raise TypeError(
                f"config must be a LlamaConfig, got {config!r}; Llama.from_pretrained takes a name"
            )
        if weights is None and isinstance(rngs, nnx.Rngs):
            dtype = checked_dtype(dtype)
            check_attention(attention, implementation, dtype, config)
            checkpoint.check_mesh(config, mesh, None)
            weights = checkpoint.random(config, dtype, mesh, rngs.params())
        elif not isinstance(weights, Mapping) or rngs is not None or dtype is not None:
            raise TypeError(
                "for random weights, call Llama(config, attention=..., rngs=nnx.Rngs(0)), with "
                "keywords; for a checkpoint's, Llama.from_pretrained"
            )
        super().__init__(config, weights, attention, implementation, mesh)
        self._generation = nnx.static(generation_config.Kept())

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        attention: Setting | None = AnchorConfig(),
        implementation: Implementation = None,
        config_overrides: Mapping[str, Any] | None = None,
        *,
        bits: int | None = None,
        mesh: Mesh | None = None,
        revision: str | None = None,
    ) -> "Llama":
        """Loads Hugging Face safetensors, or a folder that `anchor-jax tune` wrote.

        Args:
            name_or_folder: A folder with `config.json`, or a name on the hub.
            dtype: Of weights and activations. None is bfloat16 on a GPU and float32 on a CPU,
                where it also lets a prefill multiply in bfloat16: see `product_dtype`.
            attention: How prefill selects stripes: a config or a `Calibration`. None is dense.
            implementation: As in `anchor_attention`.
            config_overrides: Replaces entries of `config.json`, such as
                `max_position_embeddings` or `rope_scaling`.
            bits: 4 or 8 stores the layers' matrices as integers. None leaves them as they are.
            mesh: Splits the heads and the MLP over its axis named "model", the tokens over
                "sequence", and the batch over "data". A lone axis of any other name is the first.
            revision: A branch, tag or commit on the hub.
        """
        source = Source.of(name_or_folder, revision, "weights")
        may_round, dtype = dtype is None, checked_dtype(dtype)
        config = read_config(source, config_overrides)
        check_attention(attention, implementation, dtype, config)
        stored = tuned.stored_bits(source)
        if bits is not None:
            check_bits(bits)
            if stored not in (None, bits):
                raise ValueError(f"model {source.name!r} was tuned at {stored} bits, not {bits}")
        checkpoint.check_mesh(config, mesh, stored or bits)
        if stored is None:
            weights = checkpoint.load(source, config, dtype, mesh, bits)
        else:
            weights = tuned.load(source, config, dtype, mesh, stored)
        model = cls(config, weights, attention, implementation, mesh)
        model._generation = nnx.static(generation_config.Kept.of(source))
        model._may_round = may_round and dtype == jnp.float32 and hardware.is_faster_in_bfloat16()
        return model

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a checkpoint that transformers loads, in `dtype`, into a folder that has none.

        Quantized weights are widened, and adapters are added to their matrices.
        """
        path = Path(folder).expanduser()
        saving.save(path, self.config, self._whole_weights(), self.dtype, self._generation.labels)

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Writes the adapters in PEFT's format, and in `folder/base` the weights that they need.

        They were tuned on the quantized weights, so the original checkpoint gives other logits.
        """
        adapter.save(Path(folder).expanduser(), self.config, self._whole_weights(), self.dtype)

    def _whole_weights(self) -> checkpoint.Weights:
        weights = weights_of(self)
        known = set(map(id, jax.tree.leaves(weights)))
        for path, leaf in jax.tree.leaves_with_path(self):
            if id(leaf) not in known:
                raise ValueError(
                    f"a checkpoint has no place for model{jax.tree_util.keystr(path)}; merge the "
                    "module that you added into the weights, or save nnx.state(model) with Orbax"
                )
        return weights

    def _identity(self) -> dict[str, str]:
        """All that a cache's contents depend on."""
        unused = ("bos_token_id", "pad_token_id", "eos_token_id", "max_position_embeddings")
        entries = dataclasses.asdict(self.config).items()
        config = {name: x for name, x in entries if x is not None and name not in unused}
        setting = self.attention
        budgets = setting.budgets if isinstance(setting, Calibration) else ""
        return {
            "dtype": self.dtype.name,
            "weights": tensors.digest(jax.tree.leaves(self)),
            "config": json.dumps(config, sort_keys=True),
            "attention": f"{setting and config_of(setting)}{budgets}",
        }

    def _placed(self, cache: KVCache) -> KVCache:
        return caches.placed(cache, self.mesh)

    def __call__(
        self,
        tokens: Tokens,
        mask: Tokens | None = None,
        *,
        segment_ids: Tokens | None = None,
        lookahead: bool = False,
    ) -> jax.Array:
        """float32 logits [B, T, vocab], with zeros for padding. It compiles once for each shape.

        Args:
            tokens, mask, segment_ids: As in `loss`.
            lookahead: Selects stripes as a prefill does. Otherwise no row depends on a later token.
        """
        if not isinstance(lookahead, bool):
            raise TypeError(f"lookahead must be True or False, got {lookahead!r}")
        return _all_logits(self, inputs.checked(self, tokens, mask, segment_ids), lookahead)

    def loss(
        self,
        tokens: Tokens,
        mask: Tokens | None = None,
        *,
        segment_ids: Tokens | None = None,
        weights: Tokens | None = None,
    ) -> jax.Array:
        """The mean next-token loss in nats, a float32 scalar. It never builds [B, T, vocab].

            loss, gradients = nnx.value_and_grad(lambda model: model.loss(tokens))(model)

        Every real token is a target, except the first of a sequence or segment. No prediction
        depends on a later token. The backward pass runs each layer again, to save memory.

        Bad values, and a batch with no target, are refused. Traced ones cannot be: then bad values
        give NaN, and a batch with no target has a loss and gradients of 0.

        Args:
            tokens: [B, T].
            mask: [B, T], true for real tokens. Padding may be on either side, and hold any id.
            segment_ids: Integers [B, T]. Each run of equal ids is a document, which is read as if
                it were alone. Only the documents need fit the model's context.
            weights: [B, T], at least 0: what the prediction of each token counts for in the mean.
        """
        sequences = inputs.checked(self, tokens, mask, segment_ids, weights)
        inputs.check_has_target(sequences)
        return _mean_loss(self, sequences)

    def prefill(
        self,
        tokens: Tokens,
        mask: Tokens | None = None,
        cache: KVCache | None = None,
        max_length: int | None = None,
        chunk_size: int | None = None,
    ) -> tuple[jax.Array, KVCache]:
        """Runs prompts into a cache. It never builds [B, T, vocab].

        Under a budget or a calibration, each sequence's last 128 new tokens attend to every key.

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
        ids, counts = prompts.aligned(self.config, tokens, mask)
        return Prefill(max_length=max_length, chunk_size=chunk_size)(self, ids, counts, cache)


def weights_of(model: Llama) -> checkpoint.Weights:
    """By the names that the constructor takes."""
    found = {"embed_tokens.weight": model.embed_tokens, "lm_head.weight": model.lm_head}
    for _, part in nnx.iter_modules(model):
        if isinstance(part, Linear | RMSNorm):
            kinds = ("weight", "bias", "lora_a", "lora_b")
            found |= {f"{part.name}.{kind}": getattr(part, kind, None) for kind in kinds}
    present = {name: x for name, x in found.items() if x is not None}
    return {name: x.get_value() if isinstance(x, nnx.Param) else x for name, x in present.items()}


def with_weights(model: Llama, changes: checkpoint.Weights) -> Llama:
    """Its `product_dtype` is its `dtype`."""
    weights = weights_of(model) | changes
    other = Llama(model.config, weights, model.attention, model.implementation, model.mesh)
    other._generation = nnx.static(model._generation)
    return other


def read_config(source: Source, overrides: Mapping[str, Any] | None) -> LlamaConfig:
    overrides = tuned.with_stored_overrides(source, overrides)
    config = LlamaConfig.from_dict(source.json("config.json"), overrides)
    if "eos_token_id" in overrides:
        return config
    more = token_ids(source.json("generation_config.json", required=False).get("eos_token_id"))
    more += tuple(x for x in tokenizer.eos_ids(source) if x < config.vocab_size)
    return dataclasses.replace(config, eos_token_id=tuple(sorted({*config.stop_tokens, *more})))


def checked_dtype(dtype: DTypeLike | None) -> np.dtype:
    if dtype is None:
        return jnp.dtype(jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16)
    if (dtype if isinstance(dtype, str) else jnp.dtype(dtype).name) not in DTYPES:
        raise ValueError(f"dtype must be one of {DTYPES}, got {dtype!r}")
    return jnp.dtype(dtype)
