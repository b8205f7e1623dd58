"""The weights that a config calls for, read from safetensors one tensor at a time."""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from anchor_jax.models import parallel
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.families.family import Index, Tensor
from anchor_jax.models.hub import Source
from anchor_jax.models.weights.quantized import Quantized
from anchor_jax.system.tensors import open_file, read

_HEAD = "lm_head.weight"
_EMBEDDING = "model.embed_tokens.weight"

# By names like `q_proj.weight`. Each is an array or `Quantized`, with the layers as its first axis
# if it is theirs; or only such a one's shape; or None, in a model from which it has been split.
type Weights = dict[str, Any]


class _Place(NamedTuple):
    path: Path
    name: str  # In that file.
    part: Index = ()  # Of a bundle.


def projections(config: LlamaConfig) -> list[str]:
    """The modules, such as `q_proj`, that can have adapters, in the order of their draws."""
    table = config.weights.items()
    found = [(name.partition(".")[0], x) for name, x in table if x.is_projection and not x.experts]
    return [name for split in ("outputs", "inputs") for name, x in found if x.split == split]


def spec_of(config: LlamaConfig, name: str, mesh: Mesh | None) -> jax.P:
    module, _, kind = name.partition(".")
    tensor = config.weights[f"{module}.weight"]
    return parallel.spec_of(tensor.split, kind, parallel.axis_of(mesh), bool(tensor.experts))


def check_mesh(config: LlamaConfig, mesh: Mesh | None, bits: int | None) -> None:
    if mesh is None:
        return
    ways = parallel.ways(mesh)
    if not (reason := _objection(config, ways, bits)):
        return
    best = next(n for n in range(ways, 0, -1) if ways % n == 0 and not _objection(config, n, bits))
    other = parallel.spelt(parallel.replicas(mesh), parallel.shares(mesh) * ways // best, best)
    raise ValueError(f"mesh splits the model {ways} ways, which {reason}; {other} would work")


def _objection(config: LlamaConfig, ways: int, bits: int | None) -> str | None:
    width = "moe_intermediate_size" if config.layer.has_experts else "intermediate_size"
    for name in ("num_key_value_heads", width):
        if getattr(config, name) % ways:
            return f"must divide {name}, {getattr(config, name)}"
    for tensor in reversed(config.weights.values()):
        if bits is not None and tensor.split == "inputs":
            scales = Quantized._abstract(tensor.shape, bits)._scales.shape[-1]
            if scales % ways:
                return f"with bits={bits} must divide the {scales} scales of a row"
    return None


def load(
    source: Source, config: LlamaConfig, dtype: DTypeLike, mesh: Mesh | None, bits: int | None
) -> Weights:
    """The host holds one tensor at a time; each goes straight into its place on the devices."""
    places = _locate(source, config)

    def converted(tensor: Tensor, stored: str) -> np.ndarray | Quantized:
        array = read(*places[stored])[tensor.rows]
        if bits is None or not tensor.is_projection:
            return array.astype(dtype, copy=False)
        try:
            return Quantized.of(array, bits)
        except ValueError as error:
            raise ValueError(f"tensor {stored}: {error}") from error

    weights = abstract(config, dtype, mesh, bits)
    for name, tensor in config.weights.items():
        spec = spec_of(config, name, mesh)
        # One stored tensor lacks the stack's axes.
        sharding = parallel.sharding(mesh, jax.P(*spec[len(tensor.stack(config)) :]))
        put = functools.partial(place, sharding=sharding)
        for stored, at in tensor.stored_names(config).items():
            value = jax.tree.map(put, converted(tensor, stored))
            if not tensor.is_stacked:
                weights[name] = value
                continue
            if not any(at):  # The first of its stack.
                weights[name] = jax.tree.map(
                    lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), weights[name]
                )
            # Waiting keeps the reads from running ahead of the devices.
            weights[name] = jax.block_until_ready(_set_layer(weights[name], value, at, mesh, spec))
    return weights


def abstract(
    config: LlamaConfig, dtype: DTypeLike, mesh: Mesh | None = None, bits: int | None = None
) -> Weights:
    """Shapes alone: enough to compile a model."""

    def one(name: str, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct | Quantized:
        like: jax.ShapeDtypeStruct | Quantized = jax.ShapeDtypeStruct(shape, dtype)
        if bits is not None and config.weights[name].is_projection:
            like = Quantized._abstract(shape, bits)
        sharding = parallel.sharding(mesh, spec_of(config, name, mesh))
        return jax.tree.map(lambda x: x.update(sharding=sharding), like)

    return {name: one(name, tensor.full_shape(config)) for name, tensor in config.weights.items()}


def abstract_adapter(config: LlamaConfig, module: str, rank: int) -> Weights:
    """A projection with an adapter computes `weight + lora_b @ lora_a / sqrt(inputs)`.

    The divisor lets `lora_a` start at unit size. Zeroth-order steps move every entry by about the
    same amount, which would soon swamp small entries.
    """
    layers, outputs, inputs = config.weights[f"{module}.weight"].full_shape(config)
    return {
        f"{module}.lora_a": jax.ShapeDtypeStruct((layers, rank, inputs), jnp.float32),
        f"{module}.lora_b": jax.ShapeDtypeStruct((layers, outputs, rank), jnp.float32),
    }


def random(config: LlamaConfig, dtype: DTypeLike, mesh: Mesh | None, key: jax.Array) -> Weights:
    """Weights that keep activations near unit size."""

    def draw(name: str, like: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
        if "norm" in name:
            return jnp.full(like.shape, 1 - config.family.norm_offset, dtype)
        if name.endswith(".bias"):
            return jnp.zeros(like.shape, dtype)
        return jax.random.normal(key, like.shape, dtype) / math.sqrt(like.shape[-1])

    shapes = abstract(config, dtype, mesh)
    weights = {}
    for (name, like), own in zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True):
        draw_in_place = jax.jit(functools.partial(draw, name, like), out_shardings=like.sharding)
        weights[name] = draw_in_place(own)
    return weights


def _shards(source: Source) -> list[Path]:
    if single := source.find("model.safetensors"):
        return [single]
    if not (index := source.json("model.safetensors.index.json", required=False)):
        return [source.require("model.safetensors")]
    places = index.get("weight_map")
    if not (isinstance(places, dict) and all(isinstance(x, str) for x in places.values())):
        raise ValueError(f"{source.name}'s index needs a weight_map from tensors to files")
    return [source.require(file) for file in sorted(set(places.values()))]


def _check_header(name: str, shape: tuple[int, ...], kind: str, wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise ValueError(f"tensor {name} is {shape}; config.json needs {wanted}")
    if kind not in ("F32", "BF16", "F16", "F64"):
        raise ValueError(f"tensor {name} is {kind}; it must be F32, BF16 or F16")


def _locate(source: Source, config: LlamaConfig) -> dict[str, _Place]:
    """Where each stored tensor lies, once every header has been checked."""
    shapes = {
        name: tensor.stored_shape
        for tensor in config.weights.values()
        for name in tensor.stored_names(config)
    }
    places = _read_headers(source, config, shapes)
    if config.tie_word_embeddings and (head := places.pop(_HEAD, None)):
        embedding = places.setdefault(_EMBEDDING, head)
        if embedding != head and not np.array_equal(read(*head), read(*embedding)):
            raise ValueError(
                f"config.json ties the embeddings, but {_HEAD} differs from {_EMBEDDING}; "
                "override tie_word_embeddings to false to use it"
            )
    faults = {"lacks": shapes.keys() - places, "has unexpected": places - shapes.keys()}
    for fault, names in faults.items():
        if names:
            listed = ", ".join(sorted(names)[:4]) + (", ..." if len(names) > 4 else "")
            raise ValueError(f"model {source.name!r} {fault} tensors ({len(names)}): {listed}")
    return places


def _read_headers(
    source: Source, config: LlamaConfig, shapes: dict[str, tuple[int, ...]]
) -> dict[str, _Place]:
    """Every tensor that the files hold, by the table's stored name. A bundle gives its parts."""
    bundles = config.family.bundles(config)
    wanted = {_HEAD: shapes[_EMBEDDING]} | shapes | {name: x.shape for name, x in bundles.items()}
    places: dict[str, _Place] = {}
    for path in _shards(source):
        with open_file(path) as file:
            for in_file in file.keys():  # noqa: SIM118 (not a dict)
                name = config.family.rename(in_file)
                if name is None or name.endswith("rotary_emb.inv_freq"):  # Old files have that.
                    continue
                if name in wanted:
                    header = file.get_slice(in_file)
                    _check_header(name, tuple(header.get_shape()), header.get_dtype(), wanted[name])
                parts = bundles[name].parts if name in bundles else {name: ()}
                for part, index in parts.items():
                    if part in places:
                        raise ValueError(f"tensor {part} is in both {places[part].path} and {path}")
                    places[part] = _Place(path, in_file, index)
    return places


def place(array: np.ndarray, sharding: jax.sharding.Sharding | None) -> jax.Array:
    if sharding is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


@functools.partial(jax.jit, static_argnums=(3, 4), donate_argnums=0)
def _set_layer[Tree](
    stack: Tree, value: Tree, at: tuple[int, ...], mesh: Mesh | None, spec: jax.P
) -> Tree:
    specs = (spec, jax.P(*spec[len(at) :]), jax.P())
    return parallel.on_shards(with_layer, mesh, specs, spec)(stack, value, at)


def with_layer[Tree](stack: Tree, value: Tree, at: tuple[int | jax.Array, ...]) -> Tree:
    """`stack` with `value` in its place. `at` is a layer, or a layer and an expert."""

    def put(all_: jax.Array, one: jax.Array) -> jax.Array:
        corner = (*at, *[jnp.zeros_like(at[0])] * one.ndim)
        return jax.lax.dynamic_update_slice(all_, jnp.expand_dims(one, range(len(at))), corner)

    return jax.tree.map(put, stack, value)
