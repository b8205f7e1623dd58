"""Writes a model's adapters in PEFT's format, with the base that they were tuned on."""

import math
import re
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.weights import saving
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.system import files, tensors

BASE = "base"


def save(folder: Path, config: LlamaConfig, weights: Weights, dtype: DTypeLike) -> None:
    """`adapter_config.json` comes last, so a folder that was left half written does not load."""
    base = {name: x for name, x in weights.items() if ".lora_" not in name}
    if len(base) == len(weights):
        raise ValueError(
            "the model has no adapters to export; anchor-jax tune makes them, unless it is given "
            "--full. save_pretrained writes a whole model."
        )
    saving.check_can_save(folder, weights)
    on_host = {name: np.asarray(x, np.float32) for name, x in weights.items() if name not in base}
    table, arrays, ranks = config.weights, {}, {}
    for stored, parts in saving.stored_tensors(config).items():
        pairs = [
            (table[name], on_host[f"{module}.lora_a"][at], on_host[f"{module}.lora_b"][at])
            for name, at in parts
            if f"{(module := name.removesuffix('.weight'))}.lora_a" in on_host
        ]
        if not pairs:
            continue
        # A fused matrix gets its parts' adapters side by side, each writing to its own rows.
        down = np.concatenate([a for _, a, _ in pairs])
        up, first = np.zeros((pairs[0][0].stored_shape[0], len(down)), np.float32), 0
        for tensor, a, b in pairs:
            up[tensor.rows, first : first + len(a)], first = b, first + len(a)
        module = stored.removesuffix(".weight")
        for root in config.roots:  # PEFT takes the names that its model has.
            prefix = f"base_model.model.{root}.{module.removeprefix('model.')}"
            arrays[f"{prefix}.lora_A.weight"] = down / math.sqrt(down.shape[1])
            arrays[f"{prefix}.lora_B.weight"] = up
        ranks[module.rpartition(".")[2]] = len(down)

    saving.save(folder / BASE, config, base, dtype)
    tensors.write(folder / "adapter_model.safetensors", arrays, {"format": "pt"})
    rank = min(ranks.values())
    others = {name: x for name, x in ranks.items() if x != rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str((folder / BASE).resolve()),
        "target_modules": _targets(config, sorted(ranks)),
        **{"r": rank, "lora_alpha": rank, "rank_pattern": others, "alpha_pattern": others},
    }
    files.write_json(folder / "adapter_config.json", settings)


def _targets(config: LlamaConfig, modules: list[str]) -> list[str] | str:
    """Their names; or a pattern, beside a model for images, whose projections are named alike."""
    if len(config.roots) == 1:
        return modules
    roots = "|".join(map(re.escape, config.roots))
    return rf"({roots})\.layers\..*\.({'|'.join(modules)})"
