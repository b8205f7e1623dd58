"""The model families by `model_type`, a file each."""

from anchor_jax.models.families import (
    gemma3,
    granite,
    granite_hybrid,
    llama,
    mistral,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    smollm3,
)
from anchor_jax.models.families.family import Family

FAMILIES: dict[str, Family] = {
    "gemma3_text": gemma3.FAMILY,
    "granite": granite.FAMILY,
    "granitemoehybrid": granite_hybrid.FAMILY,
    "llama": llama.FAMILY,
    "ministral": mistral.MINISTRAL,
    "mistral": mistral.FAMILY,
    "olmo3": olmo3.FAMILY,
    "phi3": phi3.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "smollm3": smollm3.FAMILY,
}
