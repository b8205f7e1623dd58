"""Writes weights as a Hugging Face checkpoint."""

import math
from collections.abc import Iterator
from pathlib import Path

import filelock
import jax
import numpy as np
from jax.typing import DTypeLike

from anchor_jax.models import labels
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.models.weights.quantized import Quantized
from anchor_jax.system import files, tensors

_SHARD_BYTES = 2 * 10**9  # The host holds one file's tensors at a time.
_LOCK = ".saving"


# A stored tensor's parts, in the order of its rows: each one's name, and its place in that stack.
type _Parts = list[tuple[str, tuple[int, ...]]]


def check_can_save(folder: Path, weights: Weights) -> None:
    existing = [*folder.glob("*.safetensors"), *folder.glob("config.json")]
    if found := sorted(x.name for x in existing):
        raise FileExistsError(
            f"{folder} already holds a checkpoint's {found[0]}; delete it, or choose another folder"
        )
    for x in jax.tree.leaves(weights):
        if not isinstance(x, jax.Array | np.ndarray):
            raise ValueError(f"the model has no weights to save, only {type(x).__name__}s")
        if not getattr(x, "is_fully_addressable", True):
            raise ValueError("a model that is split over several hosts cannot be saved from one")


def save(
    folder: Path,
    config: LlamaConfig,
    weights: Weights,
    dtype: DTypeLike,
    held_to: labels.Labels | None = None,
) -> None:
    """`config.json` comes last, so a folder that was left half written does not load.

    Of two processes that save into one folder, the second is refused: their files must not mix.
    """
    check_can_save(folder, weights)
    entries = config.to_dict() | {"dtype": np.dtype(dtype).name}
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / _LOCK):
        try:
            check_can_save(folder, weights)
            _write_weights(folder, config, weights, dtype)
            labels.write(folder, held_to)
            files.write_json(folder / "config.json", entries)
        finally:
            (folder / _LOCK).unlink(missing_ok=True)


def _write_weights(folder: Path, config: LlamaConfig, weights: Weights, dtype: DTypeLike) -> None:
    shards = list(_shards(config, np.dtype(dtype).itemsize))
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = f"model{suffix}.safetensors"
        arrays = {
            stored: np.concatenate([_plain(weights, *x) for x in parts]).astype(dtype)
            for stored, parts in shard.items()
        }
        tensors.write(folder / file, arrays, {"format": "pt"})
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        files.write_json(
            folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places}
        )


def stored_tensors(config: LlamaConfig) -> dict[str, _Parts]:
    found: dict[str, _Parts] = {}
    for name, tensor in config.weights.items():
        for stored, at in tensor.stored_names(config).items():
            found.setdefault(stored, []).append((name, at))
    return found


def _shards(config: LlamaConfig, itemsize: int) -> Iterator[dict[str, _Parts]]:
    shard: dict[str, _Parts] = {}
    size = 0
    table = config.weights
    for stored, parts in stored_tensors(config).items():
        name, _ = parts[0]
        more = math.prod(table[name].stored_shape) * itemsize
        if shard and size + more > _SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[stored] = parts
        size += more
    yield shard


def _plain(weights: Weights, name: str, at: tuple[int, ...]) -> np.ndarray:
    """One tensor in float32: widened if it is quantized, and with its adapter added."""

    def on_host(name: str) -> np.ndarray:
        x = jax.device_get(jax.tree.map(lambda x: x[at], weights[name]))
        return np.asarray(x.widen() if isinstance(x, Quantized) else x, np.float32)

    tensor = on_host(name)
    module = name.removesuffix(".weight")
    if f"{module}.lora_a" not in weights:
        return tensor
    down = on_host(f"{module}.lora_a")  # [rank, inputs]
    up = on_host(f"{module}.lora_b")  # [outputs, rank]
    return tensor + up @ down / tensor.shape[1] ** 0.5
