"""What a family says of itself."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol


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


@dataclasses.dataclass(frozen=True, match_args=False)  # To say that its members are read-only.
class Config(Protocol):
    """What families read of a `LlamaConfig`, which imports them.

    Of the entries that may be None, one is filled in if the family has a default for it.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    tie_word_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    sliding_window: int | None
    use_sliding_window: bool
    max_window_layers: int | None
    layer_types: Sequence[str] | None
    query_pre_attn_scalar: float | None
    sliding_window_pattern: int | None
    no_rope_layers: Sequence[int] | None
    no_rope_layer_interval: int | None
    num_experts: int | None
    num_experts_per_tok: int | None
    moe_intermediate_size: int | None
    decoder_sparse_step: int | None
    mlp_only_layers: Sequence[int] | None
    attention_multiplier: float | None
    residual_multiplier: float | None
    position_embedding_type: str | None

    @property
    def layer(self) -> LayerSpec:
        """What all layers share."""


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One weight of the decoder, and where a checkpoint keeps it."""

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

    def stack(self, config: Config) -> tuple[int, ...]:
        """The axes that the decoder puts before `shape`: none, [L], or [L, experts]."""
        if not self.is_stacked:
            return ()
        layers = config.num_hidden_layers
        return (layers, self.experts) if self.experts else (layers,)

    def full_shape(self, config: Config) -> tuple[int, ...]:
        return (*self.stack(config), *self.shape)

    def stored_names(self, config: Config) -> dict[str, tuple[int, ...]]:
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
    defaults: Mapping[str, object]  # What transformers assumes where config.json is silent.
    layer: Callable[[Config, int], LayerSpec]  # From the config and the layer's number.
    weights: Callable[[Config], Table]
    # Entries that the decoder honours and that class does not, so that saving refuses them.
    unread: tuple[str, ...] = ()
    entries: tuple[str, ...] = ()  # Those of `config.FAMILY_ENTRIES` that it has.
    norm_offset: float = 0.0  # Added to every norm's weights.
    scales_embeddings: bool = False  # By the root of their width.
    # From a tensor's name in a file to that in the table; None for one that is not needed.
    rename: Callable[[str], str | None] = str
    bundles: Callable[[Config], Mapping[str, Bundle]] = lambda _: {}  # By their stored names.
    # From a config.json's entries to ours; and from a config, the entries that its file needs too.
    read: Callable[[Mapping[str, object]], Mapping[str, object]] = dict
    written: Callable[[Config], Mapping[str, object]] = lambda _: {}


def slides(config: Config, number: int, by_default: bool) -> bool:
    """Whether a layer has a sliding window. `layer_types` overrules the family's own pattern."""
    return config.layer_types[number] == "sliding_attention" if config.layer_types else by_default
