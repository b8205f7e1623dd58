"""What a family says of itself. Each `config` here is a `LlamaConfig`."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple


class Norms(NamedTuple):
    """By their names in a checkpoint. One that comes after is inside the residual branch."""

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """A model's layers may differ in the last two only."""

    biased: frozenset[str] = frozenset()  # The projections that have a bias.
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False
    # After any norm, for scores that are not over the root of the head size.
    query_gain: float = 1.0
    branch_gain: float = 1.0  # On what attention and the MLP add to the residual stream.
    norms: Norms = Norms()  # noqa: RUF009 (it is immutable)
    has_experts: bool = False
    sliding_window: int | None = None  # The keys that a row sees, its own among them.
    rope: Literal["usual", "local", "none"] = "usual"  # The local one has its own base, unscaled.


@dataclasses.dataclass(frozen=True)
class Tensor:
    stored_as: str  # With `{}` for the layer's number if every layer has one, then the expert's.
    shape: tuple[int, ...]
    # Of a layer's projection [outputs, inputs], or its bias: the axis that a mesh splits.
    split: Literal["outputs", "inputs"] | None = None
    experts: int = 0  # How many such tensors a layer has, if it has several.
    # If it is some rows of the stored tensor: the first of them, and how many that has in all.
    within: tuple[int, int] | None = None

    @property
    def is_stacked(self) -> bool:
        return "{}" in self.stored_as

    @property
    def is_projection(self) -> bool:
        """Such a matrix can be quantized and, unless it is an expert's, can have an adapter."""
        return self.split is not None and len(self.shape) == 2

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape if self.within is None else (self.within[1], *self.shape[1:])

    @property
    def rows(self) -> slice:
        """Of the stored tensor."""
        first = self.within[0] if self.within else 0
        return slice(first, first + self.shape[0])

    def stack(self, config: Any) -> tuple[int, ...]:
        return (config.num_hidden_layers, self.experts)[: self.is_stacked + bool(self.experts)]

    def full_shape(self, config: Any) -> tuple[int, ...]:
        return (*self.stack(config), *self.shape)

    def stored_names(self, config: Any) -> dict[str, tuple[int, ...]]:
        """Each with its place in the stack."""
        places = itertools.product(*map(range, self.stack(config)))
        return {self.stored_as.format(*place): place for place in places}


type Table = dict[str, Tensor]  # By the decoder's names, such as `q_proj.weight`.
type Index = tuple[int | slice, ...]


class Bundle(NamedTuple):
    """A tensor that a file may have in place of several of the table's."""

    shape: tuple[int, ...]
    parts: dict[str, Index]  # By their stored names.


@dataclasses.dataclass(frozen=True)
class Family:
    architecture: str  # Its class in transformers.
    defaults: Mapping[str, Any]  # What transformers assumes where config.json is silent.
    layer: Callable[[Any, int], LayerSpec]  # From the config and the layer's number.
    weights: Callable[[Any], Table]
    # Entries that the decoder honours and that class does not, so that saving refuses them.
    unread: tuple[str, ...] = ()
    entries: tuple[str, ...] = ()  # Those of `config.FAMILY_ENTRIES` that it has.
    norm_offset: float = 0.0  # Added to every norm's weights.
    scales_embeddings: bool = False  # By the root of their width.
    # From a tensor's name in a file to that in the table; None for one that is not needed.
    rename: Callable[[str], str | None] = str
    bundles: Callable[[Any], Mapping[str, Bundle]] = lambda _: {}  # By their stored names.
    # From a config.json's entries to ours; and from a config, the entries that its file needs too.
    read: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict
    written: Callable[[Any], Mapping[str, Any]] = lambda _: {}


def slides(config: Any, number: int, by_default: bool) -> bool:
    return config.layer_types[number] == "sliding_attention" if config.layer_types else by_default
