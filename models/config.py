"""Reads a Hugging Face `config.json`, and refuses what the model would get wrong."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from anchor_jax.models.rope import Rope

# What transformers assumes, for each family, where the file is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
}
# Features that are not implemented. Each must be absent, null, false or zero.
_UNSUPPORTED = {
    "num_local_experts": "a mixture of experts",
    "num_experts": "a mixture of experts",
    "n_routed_experts": "a mixture of experts",
    "quantization_config": "a checkpoint that another library quantized",
    "attn_logit_softcapping": "soft-capping",
    "final_logit_softcapping": "soft-capping",
    "rope_interleaved": "interleaved RoPE",
    "dual_chunk_attention_config": "dual chunk attention",
}
# What may be overridden even if the file does not have it.
_OPTIONAL = (
    *("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters", "head_dim"),
    *("sliding_window", "use_sliding_window", "tie_word_embeddings", "rms_norm_eps"),
    *("attention_bias", "mlp_bias", "num_key_value_heads", "eos_token_id"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """A decoder's shape. Where `config.json` has a name for something, it is that name."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    rope: Rope
    biased: frozenset[str]  # The projections that have a bias.
    qk_norm: bool
    stop_tokens: tuple[int, ...]

    @classmethod
    def from_json(
        cls, file: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
    ) -> "LlamaConfig":
        overrides = overrides or {}
        if unknown := [name for name in overrides if name not in (*file, *_OPTIONAL)]:
            raise ValueError(f"config_overrides has {unknown}, which config.json does not")
        given = {**file, **overrides}
        for name, feature in _UNSUPPORTED.items():
            if given.get(name):
                raise ValueError(f"config.json sets {name}, and {feature} is not supported")
        family = given.get("model_type")
        if not isinstance(family, str) or family not in _DEFAULTS:
            raise ValueError(f"config.json has model_type {family!r}; supported are {[*_DEFAULTS]}")
        if given.get("hidden_act", "silu") not in ("silu", "swish"):
            raise ValueError(f"hidden_act {given['hidden_act']!r} is not supported, only 'silu'")
        given = _DEFAULTS[family] | given

        def size(name: str, default: int | None = None) -> int:
            value = default if given.get(name) is None else given[name]
            if not isinstance(value, int) or isinstance(value, bool) or value < 1:
                raise ValueError(f"config.json's {name} must be a positive integer, got {value!r}")
            return value

        for name in ("rms_norm_eps", "sliding_window", "max_window_layers"):
            if not isinstance(given.get(name), int | float | None):
                raise ValueError(f"config.json's {name} must be a number, got {given[name]!r}")
        heads = size("num_attention_heads")
        kv_heads = size("num_key_value_heads", heads)
        head_dim = size("head_dim", size("hidden_size") // heads)
        if heads % kv_heads or head_dim % 2:
            raise ValueError(
                f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}), and "
                f"head_dim ({head_dim}) must be even"
            )
        context = size("max_position_embeddings")
        rope = Rope.from_parameters(_rope_parameters(file, overrides), head_dim, context)
        if "max_position_embeddings" not in overrides:
            context = max(context, rope.reach)
        _check_no_window(given, context, size("num_hidden_layers"))
        return cls(
            vocab_size=size("vocab_size"),
            hidden_size=size("hidden_size"),
            intermediate_size=size("intermediate_size"),
            num_hidden_layers=size("num_hidden_layers"),
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=head_dim,
            max_position_embeddings=context,
            rms_norm_eps=float(given.get("rms_norm_eps") or 1e-6),
            tie_word_embeddings=bool(given.get("tie_word_embeddings")),
            rope=rope,
            biased=_biased(given),
            qk_norm=family == "qwen3",
            stop_tokens=token_ids(given.get("eos_token_id")),
        )


def token_ids(value: int | list[int] | None) -> tuple[int, ...]:
    ids = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if not all(isinstance(x, int) for x in ids):
        raise ValueError(f"eos_token_id must be a token id or a list of them, got {value!r}")
    return tuple(ids)


def _rope_parameters(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merges both spellings. A later layer replaces the whole scaling, and any base it gives."""
    merged: dict[str, Any] = {}
    for layer in layers:
        kept = {name: merged.get(name) for name in ("rope_theta", "partial_rotary_factor")}
        top_level = {name: layer[name] for name in kept if layer.get(name) is not None}
        if "rope_scaling" in layer or "rope_parameters" in layer:
            new, old = layer.get("rope_parameters") or {}, layer.get("rope_scaling") or {}
            if not (isinstance(new, Mapping) and isinstance(old, Mapping)):
                raise ValueError("rope_scaling and rope_parameters must be JSON objects or null")
            base = {name: new[name] for name in kept if name in new}
            merged = kept | top_level | base | dict(old or new)
        else:
            merged |= top_level
    return merged


def _check_no_window(given: Mapping[str, Any], context: int, layers: int) -> None:
    family, window = given["model_type"], given.get("sliding_window")
    if others := set(given.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"layer_types {sorted(others)} are not supported")
    is_on = True
    if family.startswith("qwen"):
        is_on = given.get("use_sliding_window", False) and (
            "sliding_attention" in given["layer_types"]
            if given.get("layer_types")
            else (given.get("max_window_layers", 28) or 0) < layers
        )
    if is_on and window is not None and window < context:
        raise ValueError(
            f"config.json has an active sliding_window of {window}, which is not supported. For "
            f"prompts within it, override max_position_embeddings to {window}."
        )


def _biased(given: Mapping[str, Any]) -> frozenset[str]:
    family, biased = given["model_type"], set()
    if family == "qwen2":
        biased |= {"q_proj", "k_proj", "v_proj"}
    elif given.get("attention_bias"):
        biased |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if given.get("mlp_bias"):
        biased |= {"gate_proj", "up_proj", "down_proj"}
    return frozenset(biased)
