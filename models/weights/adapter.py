"""Writes a model's adapters in PEFT's format, with the base that they were tuned on."""

import math
import re
from collections.abc import Iterator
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

    arrays = {}
    ranks = {}
    for module, down, up in _stored_adapters(config, on_host):
        for root in config.roots:  # PEFT takes the names that its model has.
            prefix = f"base_model.model.{root}.{module.removeprefix('model.')}"
            arrays[f"{prefix}.lora_A.weight"] = down / math.sqrt(down.shape[1])
            arrays[f"{prefix}.lora_B.weight"] = up
        ranks[module.rpartition(".")[2]] = len(down)

    saving.save(folder / BASE, config, base, dtype)
    tensors.write(folder / "adapter_model.safetensors", arrays, {"format": "pt"})
    rank = min(ranks.values())
    other_ranks = {name: x for name, x in ranks.items() if x != rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str((folder / BASE).resolve()),
        "target_modules": _targets(config, sorted(ranks)),
        # PEFT multiplies by alpha over the rank, which is then 1.
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": other_ranks,
        "alpha_pattern": other_ranks,
    }
    files.write_json(folder / "adapter_config.json", settings)


def _stored_adapters(
    config: LlamaConfig, adapters: dict[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """A checkpoint's modules that have one, with its down [rank, inputs] and up [outputs, rank].

    A fused matrix gets its parts' adapters side by side, each writing to its own rows.
    """
    table = config.weights
    for stored, parts in saving.stored_tensors(config).items():
        downs = []
        ups = []
        for name, at in parts:
            module = name.removesuffix(".weight")
            if f"{module}.lora_a" not in adapters:
                continue
            down = adapters[f"{module}.lora_a"][at]
            up = np.zeros((table[name].stored_shape[0], len(down)), np.float32)
            up[table[name].rows] = adapters[f"{module}.lora_b"][at]
            downs.append(down)
            ups.append(up)
        if downs:
            yield stored.removesuffix(".weight"), np.concatenate(downs), np.concatenate(ups, 1)


def _targets(config: LlamaConfig, modules: list[str]) -> list[str] | str:
    """Their names; or a pattern, beside a model for images, whose projections are named alike."""
    if len(config.roots) == 1:
        return modules
    roots = "|".join(map(re.escape, config.roots))
    return rf"({roots})\.layers\..*\.({'|'.join(modules)})"
