"""Refuses the entries of a `config.json` that the decoder would get wrong."""

from collections.abc import Iterable, Mapping

from anchor_jax.models.spellings import Entries
from anchor_jax.nn.rope import ORIGINAL

MOST_LAYERS = 1024
MOST_SIZE = 2**30
# Features that are not implemented. Each must be absent, null, false or zero.
_UNSUPPORTED = {
    "n_routed_experts": "this mixture of experts",
    "use_bidirectional_attention": "attention that is not causal",
    "attention_chunk_size": "chunked attention",
    "per_layer_config": "a config for each layer",
    "clip_qkv": "clipping",
    "quantization_config": "a checkpoint that another library quantized",
    "attn_logit_softcapping": "soft-capping",
    "final_logit_softcapping": "soft-capping",
    "rope_interleaved": "interleaved RoPE",
}


def check_supported(file: Entries) -> None:
    for name, feature in _UNSUPPORTED.items():
        if file.get(name):
            raise ValueError(f"config.json sets {name}, and {feature} is not supported")
    if file.get("is_causal") not in (None, True):
        raise ValueError("config.json sets is_causal to false, and this attention is causal")


def check_size(name: str, value: object, most: float = MOST_SIZE) -> None:
    """Only an integer will do, if `most` is one."""
    is_whole = isinstance(most, int)
    match value:
        case int() if not isinstance(value, bool) and 0 < value <= most:
            return
        case float() if not is_whole and 0 < value <= most:
            return
    kind = "integer" if is_whole else "number"
    raise ValueError(f"{name} must be a positive {kind}, at most {most:,}, got {value!r}")


def check_list(name: str, value: Iterable[object], least: int) -> None:
    is_long_enough = isinstance(value, list | tuple) and len(value) >= least
    if not (is_long_enough and all(isinstance(x, str | int) for x in value)):
        raise ValueError(f"{name} must be a list with an entry a layer, got {value!r}")


def context_without_dual_chunks(file: Entries) -> int | None:
    """Dual chunk attention stretches a context. Within the native one, it is plain attention."""
    name = "dual_chunk_attention_config"
    if not (dual := file.get(name)):
        return None
    if not isinstance(dual, Mapping) or "chunk_size" not in dual:
        raise ValueError(f"{name} must be a JSON object with a chunk_size, got {dual!r}")
    # Past the first it changes the positions, and past the second the scale of the scores.
    lengths = {
        f"{name}'s chunk_size": dual["chunk_size"],
        f"{name}'s {ORIGINAL}": dual.get(ORIGINAL) or dual["chunk_size"],
        "max_position_embeddings": file.get("max_position_embeddings", dual["chunk_size"]),
    }
    for label, length in lengths.items():
        check_size(label, length)
    return min(lengths.values())
