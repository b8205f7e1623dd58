"""A budget for each head of one model, and its file."""

import dataclasses
import json
import math
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from anchor_jax.models.config import LlamaConfig
from anchor_jax.op import checks
from anchor_jax.op.attention import anchor_attention
from anchor_jax.selection.config import AnchorConfig, by_budget
from anchor_jax.system import files

_FORMAT = "anchor-jax calibration"
_VERSION = 2
_MOST_BYTES = 1 << 20
_SETTINGS = ("rule", "step", "probes")
# The op's arguments that choose stripes. A layer leaves them to its `attend`.
_LEFT_TO_ATTEND = ("config", "head_thetas", "head_budgets", "stripes")


class Shape(NamedTuple):
    """Of the model that a plan is for. Only the first two are known of a user's function."""

    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_size: int | None = None

    @classmethod
    def of(cls, model: "LlamaConfig | Shape") -> "Shape":
        return cls(*(getattr(model, name) for name in cls._fields))


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A plan: the budgets that `calibrate` or `anchor-jax calibrate` found for a model.

    It goes wherever a `Llama` takes a config. A model of your own takes its `attend`.

        plan = Calibration.load("plan.json")
        model = Llama.from_pretrained(name, attention=plan)
        out = logits(tokens, plan.attend)

    Attributes:
        budgets: For each layer, the budget of each query head. One may be over 1.
        config: The rest of the setting. Its own theta or budget is not used.
        tokens: The length that it was made at. A longer prompt gets a warning.
    """

    budgets: tuple[tuple[float, ...], ...]
    config: AnchorConfig
    tokens: int
    _shape: Shape

    def __post_init__(self) -> None:
        layers, heads = self._shape[:2]
        budgets = np.asarray(self.budgets, np.float64)
        if budgets.shape != (layers, heads) or not ((budgets > 0) & (budgets < math.inf)).all():
            raise ValueError(f"budgets must be {layers} x {heads} numbers above 0")
        object.__setattr__(self, "budgets", tuple(map(tuple, budgets.tolist())))
        object.__setattr__(self, "config", by_budget(self.config))

    def __repr__(self) -> str:
        return f"<Calibration of {self._shape[0]} x {self._shape[1]} heads at {self.tokens} tokens>"

    @property
    def attend(self) -> Callable[..., jax.Array]:
        """`attend(query, key, value, layer=i, ...)`: `anchor_attention` with layer `i`'s budgets.

        It takes the op's other arguments, except those that choose stripes. `layer` may be traced.
        A layer that the plan lacks is an error or, if it is traced, gives NaN. Under `jit`, pass
        `attend` as a static argument or an ordinary one: equal plans share a compile.
        """
        return _PlannedAttend(self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        """Reads a plan that `save` or `anchor-jax calibrate` wrote, in format version 1 or 2.

        Args:
            path: A JSON file of at most 1 MiB.

        Returns:
            The plan. A file that is not one, or is damaged, is a `ValueError` that says why.
        """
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
        """Writes JSON, with a line for each layer.

        Args:
            path: A file that is there already is replaced, whole or not at all.
        """
        fields = {
            "format": _FORMAT,
            "version": _VERSION,
            "model": self._shape._asdict(),
            "tokens": self.tokens,
            **{name: getattr(self.config, name) for name in _SETTINGS},
        }
        head = "".join(f'  "{name}": {json.dumps(x)},\n' for name, x in fields.items())
        layers = ",\n".join(f"    {json.dumps(layer)}" for layer in self.budgets)
        text = f'{{\n{head}  "budgets": [\n{layers}\n  ]\n}}\n'
        files.write_atomically(Path(path).expanduser(), text.encode())


type Setting = AnchorConfig | Calibration


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _PlannedAttend:
    """See `Calibration.attend`."""

    plan: Calibration

    def __call__(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        *,
        layer: ArrayLike,
        **arguments: Any,
    ) -> jax.Array:
        check_left_to_attend(arguments)
        budgets = np.array(self.plan.budgets, np.float32)  # [L, N]
        layers, heads = budgets.shape
        number = checked_layer(layer)
        if isinstance(number, int) and not 0 <= number < layers:
            raise ValueError(
                f"layer must be from 0 to {layers - 1}, since the plan has {layers} layers, got "
                f"{number}; calibrate this model"
            )
        if np.ndim(query) in (3, 4):  # The op refuses any other.
            if query.shape[-2] != heads:
                raise ValueError(
                    f"query must have the plan's {heads} heads, got {query.shape[-2]}; calibrate "
                    "this model, and call attend outside any shard_map that splits the heads"
                )
            warn_if_longer(self.plan, query.shape[-3])

        own = budgets[number] if isinstance(number, int) else jnp.asarray(budgets)[number]
        out = anchor_attention(
            query, key, value, config=self.plan.config, head_budgets=own, **arguments
        )
        if isinstance(number, int):
            return out
        # A traced call cannot be refused, but must not look right.
        factor = jnp.where((number >= 0) & (number < layers), 1, jnp.nan)
        return jax.tree.map(lambda x: x * factor.astype(x.dtype), out)


def check_left_to_attend(arguments: Mapping[str, object]) -> None:
    if given := [name for name in _LEFT_TO_ATTEND if name in arguments]:
        raise TypeError(f"attend chooses the stripes itself, so it takes no {given[0]}")


def checked_layer(layer: ArrayLike) -> int | jax.Array:
    """The `layer` of an `attend`: an int, unless it is traced."""
    known = checks.known_value(layer)
    array = layer if isinstance(layer, jax.Array) and known is None else np.asarray(layer)
    if array.shape or not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"layer must be one integer, the layer's number from 0, got {layer!r:.80}")
    return array if isinstance(array, jax.Array) else int(array)


def made_for(
    model: LlamaConfig | Shape, budgets: np.ndarray, config: AnchorConfig, tokens: int
) -> Calibration:
    """`budgets` is [L, N]."""
    return Calibration(tuple(budgets), config, tokens, Shape.of(model))


def config_of(setting: Setting) -> AnchorConfig:
    return setting.config if isinstance(setting, Calibration) else setting


def check_shape(setting: Setting | None, model: LlamaConfig | Shape) -> None:
    """Sizes that either side does not know are not compared."""
    if not isinstance(setting, Calibration):
        return
    differences = [
        f"{name} is {planned}, not {actual}"
        for name, planned, actual in zip(
            Shape._fields, setting._shape, Shape.of(model), strict=True
        )
        if planned and actual and planned != actual
    ]
    if differences:
        raise ValueError(
            f"the calibration is for a model of another shape, whose {', '.join(differences)}; "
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


def _from_version_1(stored: dict[str, object]) -> dict[str, object]:
    """Its budgets bounded the mass that summaries stood for. Sampled, they lose about as much."""
    return {name: x for name, x in stored.items() if name != "summaries"} | {"version": 2}


def _parsed(stored: dict[str, Any]) -> Calibration:
    wanted = {"format", "version", "model", "tokens", *_SETTINGS, "budgets"}
    if missing := wanted - stored.keys():
        raise ValueError(f"it lacks {sorted(missing)}")
    if unknown := stored.keys() - wanted:
        raise ValueError(f"it has the unknown fields {sorted(unknown)}")
    shape = _parsed_shape(stored["model"])
    tokens = _count("tokens", stored["tokens"])
    budgets = stored["budgets"]
    if not isinstance(budgets, list) or len(budgets) != shape[0]:
        raise ValueError(f"budgets must hold a list for each of {shape[0]} layers")
    for number, layer in enumerate(budgets):
        if not (isinstance(layer, list) and len(layer) == shape[1] and all(map(_is_number, layer))):
            raise ValueError(f"layer {number} of budgets must hold {shape[1]} numbers above 0")
    config = AnchorConfig(**{name: stored[name] for name in _SETTINGS})
    return Calibration(tuple(budgets), config, tokens, shape)


def _parsed_shape(model: object) -> Shape:
    sizes = model if isinstance(model, dict) else {}
    unknown = [name for name in Shape._field_defaults if name in sizes and sizes[name] is None]
    known = [name for name in Shape._fields if name not in unknown]
    return Shape(**{name: _count(name, sizes.get(name)) for name in known})


def _count(name: str, count: object) -> int:
    if type(count) is not int or count < 1:
        raise ValueError(f"{name} must be a positive integer, got {count!r}")
    return count


def _is_number(x: object) -> bool:
    return isinstance(x, int | float) and not isinstance(x, bool) and 0 < x < 1e30
