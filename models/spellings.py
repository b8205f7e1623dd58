"""Brings the ways in which a `config.json` may say a thing to one."""

from collections.abc import Mapping
from typing import Any

_SYNONYMS = {
    "num_local_experts": "num_experts",
    "hidden_activation": "hidden_act",
    "_sliding_window_pattern": "sliding_window_pattern",
}


def text_model(file: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of a checkpoint that also takes images."""
    if file.get("model_type") != "gemma3":
        return file
    if not isinstance(file.get("text_config"), Mapping):
        raise ValueError("config.json of model_type 'gemma3' needs a text_config")
    shared = ("eos_token_id", "tie_word_embeddings", "quantization_config")
    outer = {name: file[name] for name in shared if name in file}
    return {**file["text_config"], **outer, "model_type": "gemma3_text"}


def flat(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Under our names, and with the RoPE of the sliding layers apart from the others'."""
    found = dict(entries)
    found |= {ours: found[name] for name, ours in _SYNONYMS.items() if found.get(name) is not None}
    by_type = found.get("rope_parameters")
    if not (isinstance(by_type, Mapping) and {"full_attention", "sliding_attention"} & {*by_type}):
        return found
    local = by_type.get("sliding_attention") or {}
    if not isinstance(local, Mapping) or {**local, "rope_theta": 0} not in (
        {"rope_theta": 0},
        {"rope_theta": 0, "rope_type": "default"},
    ):
        raise ValueError(f"sliding layers' RoPE may have a rope_theta and no scaling, got {local}")
    found["rope_parameters"] = by_type.get("full_attention")
    return found | ({"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {})


def rope_parameters(*layers: Mapping[str, Any]) -> dict[str, Any]:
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
