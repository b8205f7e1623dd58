"""A cache's arrays on disk, with what made them."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from anchor_jax.system import tensors

_FORMAT, _VERSION = "anchor-jax cache", "2"


def write(path: Path, arrays: dict[str, np.ndarray], model: Any) -> None:
    if path.exists():
        _opened(path)  # Only a cache may be replaced.
    about = {"format": _FORMAT, "version": _VERSION, "sha256": _digest(arrays)}
    tensors.write(path, arrays, about | _identity(model))


def read(path: Path, model: Any) -> dict[str, np.ndarray]:
    with _opened(path) as file:
        about = file.metadata()
        if about["version"] == "1":
            about = _from_version_1(about)
        for name, ours in _identity(model).items():
            if about.get(name) != ours:
                raise ValueError(
                    f"{path} was made by a model that differs in its {name}; "
                    "prefill again, into another file"
                )
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    if _digest(arrays) != about.get("sha256"):
        raise ValueError(f"{path} is damaged: its contents do not match their hash; delete it")
    return arrays


def _from_version_1(about: dict[str, str]) -> dict[str, str]:
    """Its attention may name summaries. It serves the same setting without them."""
    return {name: x.replace(", summaries=True", "") for name, x in about.items()}


def _opened(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"the cache {path} is not a file")
    try:
        file = tensors.open_file(path)
    except ValueError as error:
        raise ValueError(
            f"{path} is cut off, or is not a cache; delete it or name another file"
        ) from error
    about = file.metadata() or {}
    if about.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a cache; name another file")
    if about.get("version") not in ("1", _VERSION):
        raise ValueError(
            f"{path} has format version {about.get('version')}; "
            f"this anchor-jax reads 1 to {_VERSION}"
        )
    return file


def _identity(model: Any) -> dict[str, str]:
    """A `Llama` has its own. Any other module is known by its arrays."""
    if hasattr(model, "_identity"):
        return model._identity()
    leaves = jax.tree.leaves(model)
    if not leaves or not all(isinstance(x, jax.Array | np.ndarray) for x in leaves):
        raise TypeError(
            f"model must be the module that fills the cache, got {type(model).__name__}"
        )
    return {"weights": tensors.digest(leaves)}


def _digest(arrays: dict[str, np.ndarray]) -> str:
    return tensors.digest(arrays[name] for name in sorted(arrays))
