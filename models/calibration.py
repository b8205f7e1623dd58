"""A budget for each head of one model, and its file."""

import dataclasses
import json
import math
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from anchor_jax.models.config import LlamaConfig
from anchor_jax.selection.config import AnchorConfig, by_budget
from anchor_jax.system import files

_FORMAT, _VERSION = "anchor-jax calibration", 2
_MOST_BYTES = 1 << 20
_SHAPE = (
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "hidden_size"),
)
_SETTINGS = ("rule", "step", "probes")


@dataclasses.dataclass(frozen=True)
class Calibration:
    """What `anchor-jax calibrate` found for a model. It goes wherever a model takes a config.

        model = Llama.from_pretrained(name, attention=Calibration.load("plan.json"))

    Attributes:
        budgets: For each layer, the budget of each query head. One may be over 1.
        config: The rest of the setting. Its own theta or budget is not used.
        tokens: The length that it was made at. A longer prompt gets a warning.
    """

    budgets: tuple[tuple[float, ...], ...]
    config: AnchorConfig
    tokens: int
    _shape: tuple[int, ...]

    def __post_init__(self) -> None:
        layers, heads = self._shape[:2]
        budgets = np.asarray(self.budgets, np.float64)
        if budgets.shape != (layers, heads) or not ((budgets > 0) & (budgets < math.inf)).all():
            raise ValueError(f"budgets must be {layers} x {heads} numbers above 0")
        object.__setattr__(self, "budgets", tuple(map(tuple, budgets.tolist())))
        object.__setattr__(self, "config", by_budget(self.config))

    def __repr__(self) -> str:
        return f"<Calibration of {self._shape[0]} x {self._shape[1]} heads at {self.tokens} tokens>"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        path = Path(path).expanduser()
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"{path} is over 1 MiB, the limit for a calibration")
        try:
            stored = files.parse_json(data, "it")
        except ValueError as error:
            raise ValueError(f"{path} is not a calibration: {error}") from error
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            raise ValueError(f"{path} is not a calibration; anchor-jax calibrate makes one")
        if stored.get("version") == 1:
            stored = _from_version_1(stored)
        if (version := stored.get("version")) != _VERSION:
            raise ValueError(
                f"{path} has format version {version!r}, and this anchor-jax reads "
                f"1 to {_VERSION}; upgrade it, or calibrate again"
            )
        try:
            return _parsed(stored)
        except ValueError as error:
            raise ValueError(f"{path} is a damaged calibration: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """JSON, with a line for each layer."""
        fields = {"format": _FORMAT, "version": _VERSION}
        fields |= {"model": dict(zip(_SHAPE, self._shape, strict=True)), "tokens": self.tokens}
        fields |= {name: getattr(self.config, name) for name in _SETTINGS}
        head = "".join(f'  "{name}": {json.dumps(x)},\n' for name, x in fields.items())
        layers = ",\n".join(f"    {json.dumps(layer)}" for layer in self.budgets)
        text = f'{{\n{head}  "budgets": [\n{layers}\n  ]\n}}\n'
        files.write_atomically(Path(path).expanduser(), text.encode())


type Setting = AnchorConfig | Calibration


def made_for(model: LlamaConfig, budgets: Any, config: AnchorConfig, tokens: int) -> Calibration:
    return Calibration(budgets, config, tokens, _shape_of(model))


def config_of(setting: Setting) -> AnchorConfig:
    return setting.config if isinstance(setting, Calibration) else setting


def check_shape(setting: Setting | None, model: LlamaConfig) -> None:
    if isinstance(setting, Calibration) and setting._shape != _shape_of(model):
        sizes = zip(_SHAPE, setting._shape, _shape_of(model), strict=True)
        differences = ", ".join(f"{name} is {a}, not {b}" for name, a, b in sizes if a != b)
        raise ValueError(
            f"the calibration is for a model of another shape, whose {differences}; "
            "run anchor-jax calibrate on this one"
        )


def warn_if_longer(setting: Setting | None, length: int) -> None:
    if isinstance(setting, Calibration) and length > setting.tokens:
        warnings.warn(
            f"this prompt is longer than the {setting.tokens:,} tokens that the calibration was "
            "made at, so it may lose more. Check it with anchor-jax eval, or calibrate at this "
            "length.",
            skip_file_prefixes=(str(Path(__file__).parent),),
        )


def _shape_of(model: LlamaConfig) -> tuple[int, ...]:
    return tuple(getattr(model, name) for name in _SHAPE)


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Its budgets bounded the mass that summaries stood for. Sampled, they lose about as much."""
    return {name: x for name, x in stored.items() if name != "summaries"} | {"version": 2}


def _parsed(stored: dict[str, Any]) -> Calibration:
    wanted = {"format", "version", "model", "tokens", *_SETTINGS, "budgets"}
    if missing := wanted - stored.keys():
        raise ValueError(f"it lacks {sorted(missing)}")
    if unknown := stored.keys() - wanted:
        raise ValueError(f"it has the unknown fields {sorted(unknown)}")
    model, budgets = stored["model"], stored["budgets"]
    counts = {name: model.get(name) if isinstance(model, dict) else None for name in _SHAPE}
    for name, count in (counts | {"tokens": stored["tokens"]}).items():
        if type(count) is not int or count < 1:
            raise ValueError(f"{name} must be a positive integer, got {count!r}")
    shape = tuple(model[name] for name in _SHAPE)
    if not isinstance(budgets, list) or len(budgets) != shape[0]:
        raise ValueError(f"budgets must hold a list for each of {shape[0]} layers")
    for number, layer in enumerate(budgets):
        if not (isinstance(layer, list) and len(layer) == shape[1] and all(map(_is_number, layer))):
            raise ValueError(f"layer {number} of budgets must hold {shape[1]} numbers above 0")
    config = AnchorConfig(**{name: stored[name] for name in _SETTINGS})
    return Calibration(tuple(budgets), config, stored["tokens"], shape)


def _is_number(x: object) -> bool:
    return isinstance(x, int | float) and not isinstance(x, bool) and 0 < x < 1e30
