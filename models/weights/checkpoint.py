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
from anchor_jax.models.families.family import Index, Table
from anchor_jax.models.hub import Source
from anchor_jax.models.weights.quantized import Quantized
from anchor_jax.system.tensors import open_file, read

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"

type Weights = dict[str, Any]  # By names like `q_proj.weight`; those of the layers are stacked.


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
    if mesh is None or not (reason := _objection(config, ways := parallel.ways(mesh), bits)):
        return
    best = next(n for n in range(ways, 0, -1) if ways % n == 0 and not _objection(config, n, bits))
    raise ValueError(
        f"mesh splits the model {ways} ways, which {reason}; "
        f"sequence={parallel.shares(mesh) * ways // best},model={best} would work"
    )


def _objection(config: LlamaConfig, ways: int, bits: int | None) -> str | None:
    width = "moe_intermediate_size" if config.layer.has_experts else "intermediate_size"
    for name in ("num_key_value_heads", width):
        if getattr(config, name) % ways:
            return f"must divide {name}, {getattr(config, name)}"
    for tensor in reversed(config.weights.values()):
        if bits is not None and tensor.split == "inputs":
            groups = Quantized._abstract(tensor.shape, bits)._scales.shape[-1]
            if groups % ways:
                return f"with bits={bits} must divide the {groups} scales of a row"
    return None


def load(
    source: Source, config: LlamaConfig, dtype: DTypeLike, mesh: Mesh | None, bits: int | None
) -> Weights:
    """The host holds one tensor at a time; each goes straight into its place on the devices."""
    tensors = config.weights
    files = _locate(source, config, tensors)

    def converted(name: str, stored: str) -> Any:
        array = read(*files[stored])[tensors[name].rows]
        if bits is None or not tensors[name].is_projection:
            return array.astype(dtype, copy=False)
        try:
            return Quantized.of(array, bits)
        except ValueError as error:
            raise ValueError(f"tensor {stored}: {error}") from error

    weights = abstract(config, dtype, mesh, bits)
    for name, tensor in tensors.items():
        spec = spec_of(config, name, mesh)
        one = parallel.sharding(mesh, jax.P(*spec[len(tensor.stack(config)) :]))
        for stored, at in tensor.stored_names(config).items():
            value = jax.tree.map(functools.partial(place, sharding=one), converted(name, stored))
            if not tensor.is_stacked:
                weights[name] = value
                continue
            if not any(at):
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

    def one(name: str, shape: tuple[int, ...]) -> Any:
        like: Any = jax.ShapeDtypeStruct(shape, dtype)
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
        if "norm" in name or name.endswith(".bias"):
            return jnp.full(like.shape, ("norm" in name) * (1 - config.family.norm_offset), dtype)
        return jax.random.normal(key, like.shape, dtype) / math.sqrt(like.shape[-1])

    shapes, weights = abstract(config, dtype, mesh), {}
    for (name, like), own in zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True):
        weights[name] = jax.jit(functools.partial(draw, name, like), out_shardings=like.sharding)(
            own
        )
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


def _check_header(name: str, header: Any, wanted: tuple[int, ...]) -> None:
    if (shape := tuple(header.get_shape())) != wanted:
        raise ValueError(f"tensor {name} is {shape}; config.json needs {wanted}")
    if (kind := header.get_dtype()) not in ("F32", "BF16", "F16", "F64"):
        raise ValueError(f"tensor {name} is {kind}; it must be F32, BF16 or F16")


def _locate(source: Source, config: LlamaConfig, tensors: Table) -> dict[str, _Place]:
    """Where each stored tensor lies, once every header has been checked."""
    shapes = {name: t.stored_shape for t in tensors.values() for name in t.stored_names(config)}
    bundles = config.family.bundles(config)
    allowed = {_HEAD: shapes[_EMBEDDING]} | shapes | {name: x.shape for name, x in bundles.items()}
    files: dict[str, _Place] = {}
    for path in _shards(source):
        with open_file(path) as file:
            for stored in file.keys():  # noqa: SIM118 (not a dict)
                name = config.family.rename(stored)
                if name is None or name.endswith("rotary_emb.inv_freq"):  # Old files have that.
                    continue
                if name in allowed:
                    _check_header(name, file.get_slice(stored), allowed[name])
                parts = bundles[name].parts if name in bundles else {name: ()}
                for part, index in parts.items():
                    if part in files:
                        raise ValueError(f"tensor {part} is in both {files[part].path} and {path}")
                    files[part] = _Place(path, stored, index)

    if config.tie_word_embeddings and (head := files.pop(_HEAD, None)):
        embedding = files.setdefault(_EMBEDDING, head)
        if embedding != head and not np.array_equal(read(*head), read(*embedding)):
            raise ValueError(
                f"config.json ties the embeddings, but {_HEAD} differs from {_EMBEDDING}; "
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
def _set_layer(stack: Any, value: Any, at: tuple[int, ...], mesh: Mesh | None, spec: jax.P) -> Any:
    specs = (spec, jax.P(*spec[len(at) :]), jax.P())
    return parallel.on_shards(with_layer, mesh, specs, spec)(stack, value, at)


def with_layer[Tree](stack: Tree, value: Tree, at: Any) -> Tree:
    """`at` is a layer, or a layer and an expert."""
    at = at if isinstance(at, tuple) else (at,)

    def put(all_: jax.Array, one: jax.Array) -> jax.Array:
        corner = (*at, *[jnp.zeros_like(at[0])] * one.ndim)
        return jax.lax.dynamic_update_slice(all_, jnp.expand_dims(one, range(len(at))), corner)

    return jax.tree.map(put, stack, value)
