"""Writes weights as a Hugging Face checkpoint."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
from jax.typing import DTypeLike

from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.models.weights.quantized import Quantized
from anchor_jax.system import files, tensors

_SHARD_BYTES = 2 * 10**9  # The host holds one file's tensors at a time.
_LOCK = ".saving"


# A stored tensor's parts, in the order of its rows: each one's name, and its place in that stack.
type _Parts = list[tuple[str, tuple[int, ...]]]


def check_can_save(folder: Path, weights: Weights) -> None:
    if found := sorted(
        x.name for x in [*folder.glob("*.safetensors"), *folder.glob("config.json")]
    ):
        raise FileExistsError(
            f"{folder} already holds a checkpoint's {found[0]}; delete it, or choose another folder"
        )
    for x in jax.tree.leaves(weights):
        if not isinstance(x, jax.Array | np.ndarray):
            raise ValueError(f"the model has no weights to save, only {type(x).__name__}s")
        if not getattr(x, "is_fully_addressable", True):
            raise ValueError("a model that is split over several hosts cannot be saved from one")


def save(folder: Path, config: LlamaConfig, weights: Weights, dtype: DTypeLike) -> None:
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
            files.write_json(folder / "config.json", entries)
        finally:
            (folder / _LOCK).unlink(missing_ok=True)


def _write_weights(folder: Path, config: LlamaConfig, weights: Weights, dtype: DTypeLike) -> None:
    shards = list(_shards(config, np.dtype(dtype).itemsize))
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" * (len(shards) > 1)
        arrays = {
            stored: np.concatenate([_plain(weights, *x) for x in parts]).astype(dtype)
            for stored, parts in shard.items()
        }
        tensors.write(folder / f"model{part}.safetensors", arrays, {"format": "pt"})
        places |= dict.fromkeys(shard, f"model{part}.safetensors")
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
    table, size = config.weights, 0
    for stored, parts in stored_tensors(config).items():
        more = math.prod(table[parts[0][0]].stored_shape) * itemsize
        if shard and size + more > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[stored], size = parts, size + more
    yield shard


def _plain(weights: Weights, name: str, at: tuple[int, ...]) -> np.ndarray:
    """One tensor in float32: widened if it is quantized, and with its adapter added."""

    def on_host(name: str) -> Any:
        x = jax.device_get(jax.tree.map(lambda x: x[at], weights[name]))
        return np.asarray(x.widen() if isinstance(x, Quantized) else x, np.float32)

    tensor, module = on_host(name), name.removesuffix(".weight")
    if f"{module}.lora_a" not in weights:
        return tensor
    return (
        tensor + on_host(f"{module}.lora_b") @ on_host(f"{module}.lora_a") / tensor.shape[1] ** 0.5
    )
