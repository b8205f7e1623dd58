"""A tuned model on disk. The folder stands alone: it needs no base model."""

import contextlib
import json
import warnings
from pathlib import Path
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from safetensors import safe_open

from anchor_jax.models import parallel
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.hub import Source
from anchor_jax.models.spellings import Entries
from anchor_jax.models.weights import checkpoint
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.models.weights.quantized import BITS, Quantized
from anchor_jax.system import tensors
from anchor_jax.system.files import parse_json

VERSION = 2  # Version 1 has no optimizer's state, and other defaults.
FROZEN = "frozen.safetensors"  # Written once.
TUNED = "tuned.safetensors"  # Replaced whole at each checkpoint, so it always matches its notes.
_SECTION = "anchor_jax"  # Of config.json.
_ROPE = {"rope_scaling", "rope_parameters"}
_STATE = "optimizer."  # Starts the names of the tensors that are no part of the model.

type State = dict[str, jax.Array]  # An optimizer's.


class Notes(TypedDict, total=False):
    """How far a run had come when it wrote a checkpoint. The frozen weights' file has none."""

    steps: int
    steps_done: int
    eval_loss_before: float | None
    train_loss: float
    eval_loss_after: float | None
    eval_accuracy_before: float | None  # Of the examples with choices. Version 1 has neither.
    eval_accuracy_after: float | None


class UnfinishedWarning(UserWarning):
    """The run that wrote a folder has not reached its last step."""


def checked_version(where: object, version: object) -> int:
    if str(version) not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"{where} has format version {version}, and this anchor-jax reads 1 to {VERSION}"
        )
    return int(str(version))


def stored_bits(source: Source) -> int | None:
    """None for a checkpoint that `tune` did not write."""
    return _section(source).get("bits")


def may_have_labels(source: Source) -> bool:
    """Whether `tune` wrote it, in a version that records them."""
    return str(_section(source).get("format", 1)) != "1"


def with_stored_overrides(source: Source, overrides: Entries | None) -> Entries:
    """Those that the model was tuned with, under the caller's."""
    stored = _section(source).get("overrides", {})
    given = dict(overrides or {})
    replaced = _ROPE if _ROPE & given.keys() else set()  # Two spellings of one thing.
    return {name: x for name, x in stored.items() if name not in replaced} | given


def config_for(source: Source, bits: int, overrides: Entries | None) -> Entries:
    """The config.json of a model tuned from `source`."""
    section = {
        "format": VERSION,
        "bits": bits,
        "overrides": with_stored_overrides(source, overrides),
    }
    return source.json("config.json") | {_SECTION: section}


def write(path: Path, weights: Weights, notes: Notes, state: State) -> None:
    """In one file, so that the three change together."""
    metadata = {"anchor_jax_format": str(VERSION), "notes": json.dumps(notes)}
    arrays = _flat(weights) | {_STATE + name: x for name, x in state.items()}
    tensors.write(path, {name: np.asarray(x) for name, x in arrays.items()}, metadata)


def read_state(path: Path, like: State) -> State:
    """The optimizer's, which must have the names, the shapes and the dtypes of `like`."""
    state = {}
    with tensors.open_file(path) as file:
        stored = set(file.keys())
        for name, wanted in like.items():
            array = file.get_tensor(_STATE + name) if _STATE + name in stored else None
            if array is None or (array.shape, array.dtype) != (wanted.shape, wanted.dtype):
                raise ValueError(
                    f"{path} lacks tensor {_STATE}{name}, {wanted.dtype}{wanted.shape}, so its run "
                    "cannot resume; give its folder as --model, and choose another --out"
                )
            state[name] = jnp.asarray(array)
    return state


def notes(path: Path) -> Notes:
    with tensors.open_file(path) as file:
        return _notes_in(file, path)


def load(
    source: Source, config: LlamaConfig, dtype: DTypeLike, mesh: Mesh | None, bits: int
) -> Weights:
    with contextlib.ExitStack() as stack:
        # Each is opened once, since a live run may replace it at any time.
        files: dict[str, safe_open] = {}  # By the names of their tensors.
        for path in (source.require(FROZEN), source.require(TUNED)):
            file = stack.enter_context(tensors.open_file(path))
            names = file.keys()
            files |= {name: file for name in names if not name.startswith(_STATE)}
            found = _notes_in(file, path)
        done = found.get("steps_done")  # In the notes of the tuned weights, which came last.
        planned = found.get("steps")
        if done != planned:
            message = f"{source.name} has had only {done} of its run's {planned} steps"
            warnings.warn(message, UnfinishedWarning, stacklevel=3)
        return _read(files, checkpoint.abstract(config, dtype, bits=bits), config, mesh)


def _read(
    files: dict[str, safe_open], wanted: Weights, config: LlamaConfig, mesh: Mesh | None
) -> Weights:
    def read(name: str, like: jax.ShapeDtypeStruct, weight: str) -> jax.Array:
        if name not in files:
            raise ValueError(f"the tuned model lacks tensor {name}")
        array = files.pop(name).get_tensor(name)
        are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (array, like))
        if array.shape != like.shape or not (are_floats or array.dtype == like.dtype):
            raise ValueError(
                f"tensor {name} is {array.dtype}{array.shape}; "
                f"config.json needs {like.dtype}{like.shape}"
            )
        spec = checkpoint.spec_of(config, weight, mesh)
        return checkpoint.place(array.astype(like.dtype, copy=False), parallel.sharding(mesh, spec))

    for module in checkpoint.projections(config):
        if (down := f"{module}.lora_a") in files:
            rank = files[down].get_slice(down).get_shape()[-2]
            wanted = wanted | checkpoint.abstract_adapter(config, module, rank)
    weights: Weights = {}
    for name, like in wanted.items():
        parts = [read(stored, x, name) for stored, x in _flat({name: like}).items()]
        weights[name] = jax.tree.unflatten(jax.tree.structure(like), parts)
    if files:
        raise ValueError(f"the tuned model has unexpected tensors: {sorted(files)[:4]}")
    return weights


def _section(source: Source) -> dict[str, Any]:
    section = source.json("config.json").get(_SECTION)
    if section is None:
        return {}
    checked_version(source.name, section.get("format") if isinstance(section, dict) else None)
    if section.get("bits") not in BITS or not isinstance(section.get("overrides"), dict):
        raise ValueError(f"config.json's {_SECTION} needs bits and overrides, got {section}")
    return section


def _notes_in(file: safe_open, path: Path) -> Notes:
    metadata = file.metadata() or {}
    checked_version(path, metadata.get("anchor_jax_format"))
    return parse_json(metadata.get("notes", "{}"), path)


def _flat(weights: Weights) -> Weights:
    """As a file has them: a `Quantized` is two tensors."""
    flat: Weights = {}
    for name, x in weights.items():
        if isinstance(x, Quantized):
            flat |= {f"{name}.codes": x._codes, f"{name}.scales": x._scales}
        else:
            flat[name] = x
    return flat
