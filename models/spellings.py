"""Brings the ways in which a `config.json` may say a thing to one."""

from collections.abc import Mapping

type Entries = Mapping[str, object]  # Of a config.json, or of overrides. None is checked yet.

_SYNONYMS = {
    "num_local_experts": "num_experts",
    "hidden_activation": "hidden_act",
    "_sliding_window_pattern": "sliding_window_pattern",
}
_ROPE_BASE = ("rope_theta", "partial_rotary_factor")  # What is not part of a scaling.


def text_model(file: Entries) -> Entries:
    """Of a checkpoint that also takes images."""
    if file.get("model_type") != "gemma3":
        return file
    if not isinstance(inner := file.get("text_config"), Mapping):
        raise ValueError("config.json of model_type 'gemma3' needs a text_config")
    inherited = ("eos_token_id", "tie_word_embeddings", "quantization_config")
    outer = {name: file[name] for name in inherited if name in file}
    return {**inner, **outer, "model_type": "gemma3_text"}


def flat(entries: Entries) -> dict[str, object]:
    """Under our names, and with the RoPE of the sliding layers apart from the others'."""
    found = dict(entries)
    found |= {ours: found[name] for name, ours in _SYNONYMS.items() if found.get(name) is not None}
    by_type = found.get("rope_parameters")
    if not (isinstance(by_type, Mapping) and {"full_attention", "sliding_attention"} & {*by_type}):
        return found
    local = by_type.get("sliding_attention") or {}
    if not (isinstance(local, Mapping) and _is_unscaled(local)):
        raise ValueError(f"sliding layers' RoPE may have a rope_theta and no scaling, got {local}")
    found["rope_parameters"] = by_type.get("full_attention")
    if "rope_theta" in local:
        found["rope_local_base_freq"] = local["rope_theta"]
    return found


def _is_unscaled(rope: Entries) -> bool:
    scaling = {name: x for name, x in rope.items() if name != "rope_theta"}
    return scaling in ({}, {"rope_type": "default"})


def rope_parameters(*sources: Entries) -> dict[str, object]:
    """Merges both spellings. A later source replaces the whole scaling, and any base it gives."""
    merged: dict[str, object] = {}
    for source in sources:
        top_level = {name: source[name] for name in _ROPE_BASE if source.get(name) is not None}
        if "rope_scaling" not in source and "rope_parameters" not in source:
            merged |= top_level
            continue
        new = source.get("rope_parameters") or {}
        old = source.get("rope_scaling") or {}
        if not (isinstance(new, Mapping) and isinstance(old, Mapping)):
            raise ValueError("rope_scaling and rope_parameters must be JSON objects or null")
        earlier_base = {name: merged.get(name) for name in _ROPE_BASE}
        base = {name: new[name] for name in _ROPE_BASE if name in new}
        merged = earlier_base | top_level | base | dict(old or new)
    return merged
