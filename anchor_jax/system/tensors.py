"""Safetensors files, and hashes of arrays."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from anchor_jax.system import staging


def open_file(path: Path) -> safetensors.safe_open:
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from error


def write(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Atomically, and with no copy of the tensors as bytes."""
    # The library would write the bytes of a view as they lie.
    whole = {name: np.require(x, requirements="C") for name, x in tensors.items()}
    try:
        with staging.replacing(path) as staged:
            safetensors.numpy.save_file(whole, staged, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from error


def read(path: Path, name: str, index: tuple[int | slice, ...] = ()) -> np.ndarray:
    # Opened anew each time, so that the pages of earlier tensors do not stay mapped.
    with open_file(path) as file:
        return file.get_slice(name)[index] if index else file.get_tensor(name)


def digest(arrays: Iterable[jax.Array | np.ndarray]) -> str:
    """SHA-256 of their types, shapes and bytes. The host holds one slice at a time."""
    found = hashlib.sha256()
    for x in arrays:
        found.update(f"{x.dtype}{x.shape}".encode())
        for part in (x[i] for i in range(len(x))) if x.ndim > 2 else [x]:
            found.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return found.hexdigest()
