"""A cache's arrays on disk, with what made them."""

from pathlib import Path
from typing import Any

import numpy as np

from anchor_jax.cache import identity
from anchor_jax.system import tensors

_FORMAT, _VERSION = "anchor-jax cache", "2"


def write(path: Path, arrays: dict[str, np.ndarray], model: object) -> None:
    if path.exists() and not (path.is_file() and path.stat().st_size == 0):
        _opened(path)  # Only a cache may be replaced.
    about = {"format": _FORMAT, "version": _VERSION, "sha256": _digest(arrays)}
    tensors.write(path, arrays, about | _identity(model))


def read(path: Path, model: object) -> dict[str, np.ndarray]:
    with _opened(path) as file:
        about = file.metadata()
        if about["version"] == "1":
            about = _from_version_1(about)
        if difference := _difference(about, _identity(model)):
            raise ValueError(
                f"{path} was made by a model that differs in its {difference}; "
                "prefill again, into another file"
            )
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    if _digest(arrays) != about.get("sha256"):
        raise ValueError(f"{path} is damaged: its contents do not match their hash; delete it")
    return arrays


def _difference(about: dict[str, str], ours: dict[str, str]) -> str | None:
    """Names what keeps a model with the identity `ours` from using a file, if anything does."""
    for name, value in ours.items():
        if name != "settings" and about.get(name) != value:
            return name
    if "settings" not in ours or about["version"] == "1":  # That knows a module by its weights.
        return None
    lines = set(about.get("settings", "").splitlines()) ^ set(ours["settings"].splitlines())
    places = sorted({line.rpartition(" ")[0] for line in lines})
    return f"settings: {', '.join(places[:4])}" if places else None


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


def _identity(model: object) -> dict[str, str]:
    """A `Llama` has its own. Any other module is known by its arrays and its static values."""
    if hasattr(model, "_identity"):
        return model._identity()
    weights = identity.weights_of(model)
    lines = (f"{place} {digest}" for place, digest in identity.settings_of(model).items())
    return {"weights": weights, "settings": "\n".join(lines)}


def _digest(arrays: dict[str, np.ndarray]) -> str:
    return tensors.digest(arrays[name] for name in sorted(arrays))
