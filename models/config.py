"""A decoder's shape, in the words of a Hugging Face `config.json`."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from anchor_jax.models import config_checks as checks
from anchor_jax.models import spellings
from anchor_jax.models.families import FAMILIES, granite
from anchor_jax.models.families.family import Family, LayerSpec, Table
from anchor_jax.nn.rope import ORIGINAL, Rope

_GRANITE = dict.fromkeys(granite.FACTORS, 1e6) | {"position_embedding_type": None}
# Entries that only some families have, with the most that each may be.
FAMILY_ENTRIES = {
    **dict.fromkeys(("query_pre_attn_scalar", "rope_local_base_freq"), 1e12),
    **dict.fromkeys(("sliding_window_pattern", "no_rope_layer_interval"), 2**30),
    **dict.fromkeys(("num_experts", "num_experts_per_tok", "decoder_sparse_step"), 4096),
    "moe_intermediate_size": 2**30,
    **_GRANITE,
    **dict.fromkeys(("norm_topk_prob", "mlp_only_layers", "no_rope_layers"), None),
}
ACTIVATIONS = ("silu", "swish", "gelu_pytorch_tanh")
# What may be overridden even if the file does not have it.
_OPTIONAL = (
    *("max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters", "head_dim"),
    *("sliding_window", "use_sliding_window", "tie_word_embeddings", "rms_norm_eps"),
    *("attention_bias", "mlp_bias", "num_key_value_heads", "eos_token_id"),
    *("max_window_layers", "layer_types", ORIGINAL),
)
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# The default of a field that the family fills in.
_FAMILY: Any = type("FamilyDefault", (), {"__repr__": lambda _: "<the family's>"})()


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """Takes `config.json`'s names, and refuses what the model would get wrong.

        LlamaConfig(
            vocab_size=256,
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
        )

    What is left out defaults to the `model_type`'s, and otherwise the KV heads to the query heads.
    Once filled in they stay, also through `dataclasses.replace`. For a whole file,
    with its many entries that change no result, use `from_dict`. The fields, `stop_tokens`,
    `from_dict` and `to_dict` are public.
    """

    model_type: str = "llama"
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = _FAMILY
    head_dim: int = _FAMILY
    max_position_embeddings: int = _FAMILY
    hidden_act: str = _FAMILY
    rms_norm_eps: float = _FAMILY
    tie_word_embeddings: bool = _FAMILY
    attention_bias: bool = False
    mlp_bias: bool = False
    # Either spelling ends up in the first two.
    rope_theta: float = _FAMILY
    rope_scaling: Mapping[str, object] | None = dataclasses.field(default=None, hash=False)
    rope_parameters: Mapping[str, object] | None = dataclasses.field(default=None, repr=False)
    original_max_position_embeddings: int | None = _FAMILY  # Takes the place of the scaling's.
    sliding_window: int | None = _FAMILY
    use_sliding_window: bool = False
    max_window_layers: int | None = _FAMILY
    layer_types: Sequence[str] | None = None
    # Of Gemma 3; the first also of OLMo 3.
    rope_local_base_freq: float | None = _FAMILY
    query_pre_attn_scalar: float | None = _FAMILY
    sliding_window_pattern: int | None = _FAMILY
    # Of SmolLM3.
    no_rope_layers: Sequence[int] | None = _FAMILY
    no_rope_layer_interval: int | None = _FAMILY
    # Of Qwen3 MoE.
    num_experts: int | None = _FAMILY
    num_experts_per_tok: int | None = _FAMILY
    moe_intermediate_size: int | None = _FAMILY
    norm_topk_prob: bool | None = _FAMILY
    decoder_sparse_step: int | None = _FAMILY
    mlp_only_layers: Sequence[int] | None = _FAMILY
    # Of Granite; the last of Granite 4.
    embedding_multiplier: float | None = _FAMILY
    attention_multiplier: float | None = _FAMILY
    residual_multiplier: float | None = _FAMILY
    logits_scaling: float | None = _FAMILY
    position_embedding_type: str | None = _FAMILY
    eos_token_id: int | Sequence[int] | None = None
    # Only to be saved again.
    bos_token_id: int | None = dataclasses.field(default=None, compare=False)
    pad_token_id: int | None = dataclasses.field(default=None, compare=False)
    # Whether it is the text model of a checkpoint with images, which names its modules otherwise.
    # It is no field, since it is no part of what a cache or a result is known by.
    _has_images: dataclasses.InitVar[bool] = False

    def __post_init__(self, _has_images: bool) -> None:
        self._set(_has_images=_has_images)
        if not isinstance(self.model_type, str) or self.model_type not in FAMILIES:
            raise ValueError(f"model_type {self.model_type!r} is not one of {[*FAMILIES]}")
        if self.rope_scaling and self.rope_parameters:
            raise ValueError("give rope_scaling or rope_parameters, not both")
        self._set(**spellings.flat(vars(self)))
        has_context = self.max_position_embeddings is not _FAMILY
        defaults = self.family.defaults
        self._set(**{name: defaults.get(name) for name, x in vars(self).items() if x is _FAMILY})
        self._set(hidden_act=self.hidden_act or "silu")
        if self.hidden_act not in ACTIVATIONS:
            raise ValueError(f"hidden_act {self.hidden_act!r} is not one of {ACTIVATIONS}")
        flags = ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window")
        for name in (*flags, "norm_topk_prob"):
            if not isinstance(getattr(self, name), int | None):
                raise ValueError(f"{name} must be true or false, got {getattr(self, name)!r}")
        self._settle_sizes()
        self._settle_family_entries()
        self._settle_rope(has_context)
        self._set(
            rms_norm_eps=float(1e-6 if self.rms_norm_eps is None else self.rms_norm_eps),
            tie_word_embeddings=bool(self.tie_word_embeddings),
            eos_token_id=token_ids(self.eos_token_id),
        )
        self._check_layers()

    @classmethod
    def from_dict(
        cls, file: Mapping[str, object], overrides: Mapping[str, object] | None = None
    ) -> "LlamaConfig":
        """Reads the content of a `config.json`.

        Args:
            file: Its entries. Those that change no result are ignored.
            overrides: Entries that replace the file's.

        Raises:
            ValueError: For an entry that is out of range, or asks for what is not implemented.
        """
        if not isinstance(file, Mapping):
            raise TypeError(f"from_dict takes the content of a config.json, got {file!r}")
        has_images = file.get("model_type") == "gemma3"
        file = spellings.text_model(file)
        overrides = overrides or {}
        family = FAMILIES.get(str({**file, **overrides}.get("model_type")))
        known = (*file, *_OPTIONAL, *(family.entries if family else ()))
        if unknown := [name for name in overrides if name not in known]:
            raise ValueError(f"config_overrides has {unknown}, which config.json does not")

        file = spellings.flat(file)
        overrides = spellings.flat(overrides)
        given = file | overrides
        checks.check_supported(given)
        is_context_fixed = "max_position_embeddings" in overrides
        try:
            fields = _fields_in(given, family)
            if not is_context_fixed and (native := checks.context_without_dual_chunks(given)):
                fields["max_position_embeddings"] = native
            fields["rope_parameters"] = spellings.rope_parameters(file, overrides)
            config = cls(**fields, _has_images=has_images)
            if is_context_fixed:
                return config
            context = max(config.max_position_embeddings, config.rope.reach)
            return dataclasses.replace(config, max_position_embeddings=context)
        except ValueError as error:
            raise ValueError(f"config.json: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        """The content of a `config.json` that transformers reads as the same model."""
        family = self.family
        if unread := [name for name in family.unread if getattr(self, name)]:
            raise ValueError(f"transformers' {family.architecture} would ignore {unread[0]}")
        entries = {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if x.repr}
        entries["eos_token_id"] = [*self.stop_tokens] or None
        if self.rope_local_base_freq is not None:  # Then RoPE is spelt for each type of layer.
            full = {"rope_type": "default", "rope_theta": entries.pop("rope_theta")}
            full |= entries.pop("rope_scaling") or {}
            sliding = {"rope_type": "default", "rope_theta": entries.pop("rope_local_base_freq")}
            entries["rope_parameters"] = {"full_attention": full, "sliding_attention": sliding}
        if self.query_pre_attn_scalar is not None:
            entries["hidden_activation"] = entries.pop("hidden_act")
        # To transformers, a null is not the same as an absence.
        always = ("bos_token_id", "eos_token_id", "pad_token_id", "sliding_window")
        entries = {name: x for name, x in entries.items() if x is not None or name in always}
        return {"architectures": [family.architecture], **entries, **family.written(self)}

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end an answer: those of `eos_token_id`."""
        return token_ids(self.eos_token_id)

    @functools.cached_property
    def rope(self) -> Rope:
        """That of the layers whose `LayerSpec.rope` is the usual one."""
        given = {**(self.rope_scaling or {}), "rope_theta": self.rope_theta}
        return Rope.from_parameters(given, self.head_dim)

    @property
    def family(self) -> Family:
        """That of the `model_type`."""
        return FAMILIES[self.model_type]

    @functools.cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        """A sliding window that the context never reaches is none, so that layer is sparse."""
        specs = (self.family.layer(self, number) for number in range(self.num_hidden_layers))
        return tuple(
            x
            if (x.sliding_window or math.inf) < self.max_position_embeddings
            else dataclasses.replace(x, sliding_window=None)
            for x in specs
        )

    @property
    def layer(self) -> LayerSpec:
        """What all layers share."""
        return _common_part(self.layers[0])

    @property
    def global_layers(self) -> list[int]:
        """Those that can be sparse."""
        return [number for number, x in enumerate(self.layers) if x.sliding_window is None]

    @property
    def roots(self) -> tuple[str, ...]:
        """Where transformers has its layers: as we save it, and as its checkpoint had it."""
        return ("model", "model.language_model") if vars(self)["_has_images"] else ("model",)

    @property
    def weights(self) -> Table:
        """Every tensor that the model has."""
        return self.family.weights(self)

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _settle_sizes(self) -> None:
        for name in (*_SIZES, "max_position_embeddings"):
            checks.check_size(name, getattr(self, name))
        checks.check_size("num_hidden_layers", self.num_hidden_layers, checks.MOST_LAYERS)
        heads = self.num_attention_heads
        usual = {"num_key_value_heads": heads, "head_dim": self.hidden_size // heads}
        self._set(**{name: x for name, x in usual.items() if getattr(self, name) is None})
        for name in usual:
            checks.check_size(name, getattr(self, name))
        if heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError(
                f"num_key_value_heads ({self.num_key_value_heads}) must divide "
                f"num_attention_heads ({heads}), and head_dim ({self.head_dim}) must be even"
            )
        for name in ("rms_norm_eps", "sliding_window", "max_window_layers"):
            value = getattr(self, name)
            if not isinstance(value, int | float | None) or (value or 0) < 0:
                raise ValueError(f"{name} must be a number, and not negative, got {value!r}")
        if self.sliding_window is not None and self.sliding_window % 1:
            raise ValueError(f"sliding_window must be a whole number, got {self.sliding_window}")

    def _settle_family_entries(self) -> None:
        for name, most in FAMILY_ENTRIES.items():
            value = getattr(self, name)
            if name not in self.family.entries:
                if value:
                    raise ValueError(f"{name} is not supported for model_type {self.model_type!r}")
                self._set(**{name: None})
            elif most is not None and not (value is None and name not in self.family.defaults):
                checks.check_size(name, value, most)
        for name in ("layer_types", "no_rope_layers", "mlp_only_layers"):
            listed = getattr(self, name) or ()
            least = self.num_hidden_layers if listed and name != "mlp_only_layers" else 0
            checks.check_list(name, listed, least)
            self._set(**{name: tuple(listed) or None})

    def _settle_rope(self, has_context: bool) -> None:
        merged = spellings.rope_parameters(vars(self))
        given = {name: x for name, x in merged.items() if x is not None}
        theta = given.pop("rope_theta", self.family.defaults.get("rope_theta", 10000.0))
        kind = given.setdefault("rope_type", given.pop("type", "default"))
        if self.model_type == "phi3" and kind in ("su", "yarn"):  # Its earlier names.
            kind = given["rope_type"] = "longrope"
        if given.get("partial_rotary_factor") == 1:
            del given["partial_rotary_factor"]
        if "partial_rotary_factor" in given and self.model_type != "phi3":
            raise ValueError(f"partial_rotary_factor is not supported for {self.model_type!r}")
        if kind in ("llama3", "yarn", "longrope"):
            in_scaling = given.get(ORIGINAL, self.max_position_embeddings)
            given[ORIGINAL] = original = self.original_max_position_embeddings or in_scaling
            if kind != "llama3" and isinstance(original, int) and original > 0:
                given.setdefault("factor", self.max_position_embeddings / original)
        if "rope_local_base_freq" in self.family.entries and self.rope_local_base_freq is None:
            self._set(rope_local_base_freq=theta)
        is_plain = given == {"rope_type": "default"}
        self._set(rope_theta=theta, rope_scaling=None if is_plain else given, rope_parameters=None)
        reach = self.rope.reach  # Making the RoPE checks its parameters.
        if not has_context:
            self._set(max_position_embeddings=max(self.max_position_embeddings, reach))

    def _check_layers(self) -> None:
        kinds = self.layer_types or ()
        if others := set(kinds) - {"full_attention", "sliding_attention"}:
            raise ValueError(f"layer_types {sorted(others)} are not supported")
        for number, spec in enumerate(self.layers):
            if _common_part(spec) != self.layer:
                raise ValueError(f"layer {number} is {spec}, unlike layer 0; that is not supported")


def _fields_in(file: spellings.Entries, family: Family | None) -> dict[str, Any]:
    """The entries that are fields of `LlamaConfig`, less those of RoPE. That class checks them."""
    names = {field.name for field in dataclasses.fields(LlamaConfig)}
    names -= {"rope_theta", "rope_scaling"}
    # In another family's file, transformers ignores Granite's entries.
    names -= _GRANITE.keys() - (family.entries if family else ())
    defaults = family.defaults if family else {}
    required = {name: defaults.get(name) for name in ("model_type", *_SIZES)}
    entries = family.read(file) if family else file
    return required | {name: x for name, x in entries.items() if name in names}


def _common_part(spec: LayerSpec) -> LayerSpec:
    return dataclasses.replace(spec, sliding_window=None, rope="usual")


def token_ids(value: object) -> tuple[int, ...]:
    """An `eos_token_id`, in any of its forms."""
    match value:
        case None:
            return ()
        case int():
            return (value,)
        case list() | tuple() if all(isinstance(x, int) for x in value):
            return tuple(value)
    raise ValueError(f"eos_token_id must be a token id or a list of them, got {value!r}")
