"""The weights that a config calls for, read from safetensors one tensor at a time."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.sharding import Mesh
from jax.typing import DTypeLike

from anchor_jax.models import parallel
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.hub import Source
from anchor_jax.models.quantized import Quantized

type Weights = dict[str, Any]  # By names like `q_proj.weight`; those of the layers are stacked.

PROJECTIONS = (*parallel.SPLIT_OUTPUTS, *parallel.SPLIT_INPUTS)
QUANTIZED = tuple(f"{module}.weight" for module in PROJECTIONS)


@dataclasses.dataclass(frozen=True)
class Tensor:
    stored_as: str  # With `{}` for the layer's number, if every layer has one.
    shape: tuple[int, ...]

    @property
    def is_stacked(self) -> bool:
        return "{}" in self.stored_as

    def full_shape(self, config: LlamaConfig) -> tuple[int, ...]:
        return (config.num_hidden_layers, *self.shape) if self.is_stacked else self.shape

    def stored_names(self, config: LlamaConfig) -> list[str]:
        count = config.num_hidden_layers if self.is_stacked else 1
        return [self.stored_as.format(layer) for layer in range(count)]


def layout(config: LlamaConfig) -> dict[str, Tensor]:
    hidden, wide = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    modules: dict[str, tuple[int, ...]] = {"model.embed_tokens": (config.vocab_size, hidden)}
    if not config.tie_word_embeddings:
        modules["lm_head"] = (config.vocab_size, hidden)
    modules["model.norm"] = (hidden,)
    per_layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
    }
    if config.qk_norm:
        per_layer |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (config.head_dim,))
    modules |= {"model.layers.{}." + name: shape for name, shape in per_layer.items()}

    tensors = {}
    for stored_as, shape in modules.items():
        name = stored_as.rpartition(".")[2]
        tensors[f"{name}.weight"] = Tensor(f"{stored_as}.weight", shape)
        if name in config.biased:
            tensors[f"{name}.bias"] = Tensor(f"{stored_as}.bias", shape[:1])
    return tensors


def load(
    source: Source, config: LlamaConfig, dtype: DTypeLike, mesh: Mesh | None, bits: int | None
) -> Weights:
    """The host holds one tensor at a time; each goes straight into its place on the devices."""
    tensors = layout(config)
    files = _locate(source, config, tensors)

    def converted(name: str, stored: str) -> Any:
        array = read(files[stored], stored)
        if bits is None or name not in QUANTIZED:
            return array.astype(dtype, copy=False)
        try:
            return Quantized.of(array, bits)
        except ValueError as error:
            raise ValueError(f"tensor {stored}: {error}") from error

    weights = abstract(config, dtype, mesh, bits)
    for name, tensor in tensors.items():
        spec = parallel.weight_spec(name, parallel.axis_of(mesh))
        one = parallel.sharding(mesh, jax.P(*spec[1:]) if tensor.is_stacked else spec)
        for layer, stored in enumerate(tensor.stored_names(config)):
            value = jax.tree.map(functools.partial(place, sharding=one), converted(name, stored))
            if not tensor.is_stacked:
                weights[name] = value
                continue
            if layer == 0:
                weights[name] = jax.tree.map(
                    lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), weights[name]
                )
            # Waiting keeps the reads from running ahead of the devices.
            weights[name] = jax.block_until_ready(
                _set_layer(weights[name], value, layer, mesh, spec)
            )
    return weights


def abstract(
    config: LlamaConfig, dtype: DTypeLike, mesh: Mesh | None = None, bits: int | None = None
) -> Weights:
    """Shapes alone: enough to compile a model."""

    def one(name: str, shape: tuple[int, ...]) -> Any:
        like: Any = jax.ShapeDtypeStruct(shape, dtype)
        if bits is not None and name in QUANTIZED:
            like = Quantized._abstract(shape, bits)
        sharding = parallel.sharding(mesh, parallel.weight_spec(name, parallel.axis_of(mesh)))
        return jax.tree.map(lambda x: x.update(sharding=sharding), like)

    return {name: one(name, tensor.full_shape(config)) for name, tensor in layout(config).items()}


def abstract_adapter(config: LlamaConfig, module: str, rank: int) -> Weights:
    """A projection with an adapter computes `weight + lora_b @ lora_a / sqrt(inputs)`.

    The divisor lets `lora_a` start at unit size. Zeroth-order steps move every entry by about the
    same amount, which would soon swamp small entries.
    """
    layers, outputs, inputs = layout(config)[f"{module}.weight"].full_shape(config)
    return {
        f"{module}.lora_a": jax.ShapeDtypeStruct((layers, rank, inputs), jnp.float32),
        f"{module}.lora_b": jax.ShapeDtypeStruct((layers, outputs, rank), jnp.float32),
    }


def random(config: LlamaConfig, dtype: DTypeLike, seed: int = 0) -> Weights:
    """Synthetic weights that keep activations near unit size."""

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def draw(key: jax.Array, name: str, shape: tuple[int, ...]) -> jax.Array:
        if "norm" in name:
            return jnp.ones(shape, dtype)
        return jax.random.normal(key, shape, dtype) / math.sqrt(shape[-1])

    shapes = abstract(config, dtype)
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    return {name: draw(k, name, x.shape) for k, (name, x) in zip(keys, shapes.items(), strict=True)}


def open_file(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from error


def read(path: Path, name: str) -> np.ndarray:
    # Opened anew each time, so that the pages of earlier tensors do not stay mapped.
    with open_file(path) as file:
        return file.get_tensor(name)


def _locate(source: Source, config: LlamaConfig, tensors: dict[str, Tensor]) -> dict[str, Path]:
    """Each stored tensor's file, once every header has been checked against the config."""
    if single := source.find("model.safetensors"):
        paths = [single]
    elif index := source.json("model.safetensors.index.json", required=False):
        paths = [source.require(file) for file in sorted(set(index.get("weight_map", {}).values()))]
    else:
        paths = [source.require("model.safetensors")]

    shapes = {name: t.shape for t in tensors.values() for name in t.stored_names(config)}
    files: dict[str, Path] = {}
    for path in paths:
        with open_file(path) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if name.endswith("rotary_emb.inv_freq"):  # Old checkpoints store this constant.
                    continue
                if name in files:
                    raise ValueError(f"tensor {name} is in both {files[name]} and {path}")
                files[name], header = path, file.get_slice(name)
                shape, kind = tuple(header.get_shape()), header.get_dtype()
                if shape != shapes.get(name, shape):
                    raise ValueError(f"tensor {name} is {shape}; config.json needs {shapes[name]}")
                if name in shapes and kind not in ("F32", "BF16", "F16", "F64"):
                    raise ValueError(f"tensor {name} is {kind}; it must be F32, BF16 or F16")

    head, embedding = "lm_head.weight", "model.embed_tokens.weight"
    if config.tie_word_embeddings and head in files and embedding in files:
        is_copy = np.array_equal(read(files.pop(head), head), read(files[embedding], embedding))
        if not is_copy:
            raise ValueError(
                f"config.json ties the embeddings, but {head} differs from {embedding}; "
                "override tie_word_embeddings to false to use it"
            )
    for fault, names in (
        ("lacks", shapes.keys() - files),
        ("has unexpected", files - shapes.keys()),
    ):
        if names:
            listed = ", ".join(sorted(names)[:4]) + (", ..." if len(names) > 4 else "")
            raise ValueError(f"model {source.name!r} {fault} tensors ({len(names)}): {listed}")
    return files


def place(array: np.ndarray, sharding: jax.sharding.Sharding | None) -> jax.Array:
    if sharding is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


@functools.partial(jax.jit, static_argnums=(3, 4), donate_argnums=0)
def _set_layer(stack: Any, value: Any, layer: int, mesh: Mesh | None, spec: jax.P) -> Any:
    specs = (spec, jax.P(*spec[1:]), jax.P())
    return parallel.on_shards(with_layer, mesh, specs, spec)(stack, value, layer)


def with_layer[Tree](stack: Tree, value: Tree, layer: jax.Array) -> Tree:
    return jax.tree.map(
        lambda all_, one: jax.lax.dynamic_update_index_in_dim(all_, one, layer, 0), stack, value
    )
