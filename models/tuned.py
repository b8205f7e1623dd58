"""The weights of a tuned model on disk. The folder stands alone: it needs no base model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh
from jax.typing import DTypeLike

from anchor_jax import files
from anchor_jax.models import checkpoint, parallel
from anchor_jax.models.checkpoint import Weights
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.hub import Source
from anchor_jax.models.quantized import Quantized

VERSION = 1
FROZEN = "frozen.safetensors"  # Written once.
TUNED = "tuned.safetensors"  # Replaced whole at each checkpoint, so it always matches its notes.
OVERRIDES = "anchor_jax_overrides"  # In config.json: the `config_overrides` that it was tuned with.


def write(path: Path, weights: Weights, notes: Mapping[str, Any]) -> None:
    metadata = {"anchor_jax_format": str(VERSION), "notes": json.dumps(notes)}
    tensors = {name: np.asarray(x) for name, x in _flat(weights).items()}
    files.write_atomically(path, safetensors.numpy.save(tensors, metadata))


def notes(path: Path) -> dict[str, Any]:
    with checkpoint.open_file(path) as file:
        metadata = file.metadata() or {}
    if (version := metadata.get("anchor_jax_format")) != str(VERSION):
        raise ValueError(
            f"{path} has format version {version}, and this anchor-jax reads version {VERSION}"
        )
    return json.loads(metadata["notes"])


def stored_bits(source: Source) -> int | None:
    """None for a checkpoint that `tune` did not write."""
    is_tuned = OVERRIDES in source.json("config.json")
    return notes(source.require(FROZEN))["bits"] if is_tuned else None


def load(
    source: Source, config: LlamaConfig, dtype: DTypeLike, mesh: Mesh | None, bits: int
) -> Weights:
    places: dict[str, Path] = {}
    for path in (source.require(FROZEN), source.require(TUNED)):
        notes(path)
        with checkpoint.open_file(path) as file:
            places |= dict.fromkeys(file.keys(), path)

    def read(name: str, like: jax.ShapeDtypeStruct, weight: str) -> jax.Array:
        if name not in places:
            raise ValueError(f"model {source.name!r} lacks tensor {name}")
        array = checkpoint.read(places.pop(name), name)
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        if array.shape != like.shape or not (is_float or array.dtype == like.dtype):
            raise ValueError(
                f"tensor {name} is {array.dtype}{array.shape}; "
                f"config.json needs {like.dtype}{like.shape}"
            )
        spec = parallel.weight_spec(weight, parallel.axis_of(mesh))
        return checkpoint.place(array.astype(like.dtype, copy=False), parallel.sharding(mesh, spec))

    wanted = checkpoint.abstract(config, dtype, bits=bits)
    for module in checkpoint.PROJECTIONS:
        if path := places.get(f"{module}.lora_a"):
            rank = checkpoint.read(path, f"{module}.lora_a").shape[-2]
            wanted |= checkpoint.abstract_adapter(config, module, rank)
    weights: Weights = {}
    for name, like in wanted.items():
        parts = [read(stored, x, name) for stored, x in _flat({name: like}).items()]
        weights[name] = jax.tree.unflatten(jax.tree.structure(like), parts)
    if places:
        raise ValueError(f"model {source.name!r} has unexpected tensors: {sorted(places)[:4]}")
    return weights


def _flat(weights: Weights) -> dict[str, Any]:
    flat = {}
    for name, x in weights.items():
        if isinstance(x, Quantized):
            flat |= {f"{name}.codes": x._codes, f"{name}.scales": x._scales}
        else:
            flat[name] = x
    return flat
