"""Loads a model and a tokenizer by the arguments of the harness's transformers model, `HFLM`."""

import copy
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import transformers
from jax.sharding import Mesh
from jax.typing import DTypeLike

from anchor_jax.models import Calibration, Llama, Tokenizer
from anchor_jax.models import tokenizer as tokenizing
from anchor_jax.models.hub import Source
from anchor_jax.selection.config import AnchorConfig
from anchor_jax.system import tensors

type LibraryTokenizer = transformers.PreTrainedTokenizerFast

# They tell PyTorch how to get the same results. No checkpoint's code runs, trusted or not.
_HARMLESS = (
    *("batch_size", "max_batch_size", "logits_cache", "use_fast_tokenizer", "trust_remote_code"),
    *("max_memory_per_gpu", "max_cpu_memory", "offload_folder", "low_cpu_mem_usage"),
    *("attn_implementation", "use_safetensors", "use_cache"),
)
_QUANTIZE = "give the checkpoint that is not quantized, with bits=4 or bits=8"
# Each with the values that work beside None, and what to do in place of any other.
_LIMITED: dict[str, tuple[tuple[object, ...], str]] = {
    "backend": (("default", "causal"), 'only "causal" models run'),
    "softmax_dtype": (("float32", "float"), 'the softmax is in "float32"'),
    "mixed_precision_dtype": ((), "give dtype"),
    "peft": ((), "merge the adapter into the weights, or give a folder from anchor-jax tune"),
    "delta": ((), "add it to the weights"),
    "gguf_file": ((), _QUANTIZE),
    "autogptq": ((False,), _QUANTIZE),
    "gptqmodel": ((False,), _QUANTIZE),
    "load_in_4bit": ((False,), _QUANTIZE),
    "load_in_8bit": ((False,), _QUANTIZE),
    "device_map": ((), "give parallelize=True"),
    "token": ((), "set HF_TOKEN"),
    "cache_dir": ((), "set HF_HUB_CACHE"),
}
_OF_CONFIG = ("max_position_embeddings", "rope_parameters", "rope_scaling", "rope_theta")
_OF_ATTENTION = tuple(field.name for field in dataclasses.fields(AnchorConfig))
_OF_LOADING = ("dtype", "bits", "calibration", "parallelize", "tp_plan")
_DTYPES = {"float": "float32", "half": "float16"}  # PyTorch's other names.
_STORED_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


def loading_arguments(arguments: Mapping[str, object]) -> dict[str, object]:
    """Those that `load_model` reads. The others must be harmless."""
    found = {}
    for name, value in arguments.items():
        if name in (*_OF_LOADING, *_OF_ATTENTION, *_OF_CONFIG):
            if value is not None and value is not False:
                found[name] = value
        elif name == "device":
            _check_device(value)
        elif name in _LIMITED:
            working, cure = _LIMITED[name]
            if value not in (None, *working):
                shown = name if name == "token" else f"{name}={value!r}"  # That is a secret.
                raise ValueError(f"{shown} is not supported; {cure}")
        elif name not in _HARMLESS:
            raise TypeError(
                f"{name} is not an argument of HarnessModel, which takes those of the harness's "
                f"HFLM, and {', '.join(('dense', 'bits', 'calibration', *_OF_ATTENTION))}"
            )
    return found


def _check_device(device: object) -> None:
    """As for `HFLM`, the harness's default of "cuda:0" is the CPU where there is no GPU."""
    is_default = device in (None, "cuda", "cuda:0")
    if not (is_default or device == jax.default_backend()):
        raise ValueError(
            f"device={device!r} is not supported: JAX picks the device, here {jax.devices()[0]}; "
            "set JAX_PLATFORMS or CUDA_VISIBLE_DEVICES"
        )


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Where a model or a tokenizer is."""

    name: str
    source: Source  # It stays at `commit`.
    commit: str  # Empty for a folder.

    @classmethod
    def find(cls, name: str, revision: str | None, subfolder: str, main_file: str) -> "Checkpoint":
        """As for `HFLM`, a folder has no use for `revision`."""
        if (folder := Source.of(name).folder) is not None:
            return cls(name, Source.of(folder / subfolder), "")
        if subfolder:
            patterns = [f"{subfolder}/*.{x}" for x in ("json", "jinja", "safetensors")]
            snapshot = huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns
            )
            return cls(name, Source.of(Path(snapshot, subfolder)), Path(snapshot).name)
        commit = Source.of(name, revision).require(main_file).parent.name
        return cls(name, Source.of(name, commit), commit)


def load_model(source: Source, arguments: Mapping[str, Any]) -> Llama:
    """`arguments` are from `loading_arguments`."""
    settings = {name: arguments[name] for name in _OF_ATTENTION if name in arguments}
    plan = arguments.get("calibration")
    if plan and settings:
        raise ValueError(f"{sorted(settings)} do not go with a calibration, which has its own")
    if (tp_plan := arguments.get("tp_plan", "auto")) != "auto":
        raise ValueError(f'tp_plan={tp_plan!r} is not supported; "auto" would work')
    is_split = "parallelize" in arguments or "tp_plan" in arguments
    return Llama.from_pretrained(
        source.name,
        _dtype(source, arguments.get("dtype", "auto")),
        Calibration.load(plan) if plan else AnchorConfig(**settings),
        config_overrides={name: arguments[name] for name in _OF_CONFIG if name in arguments},
        bits=arguments.get("bits"),
        mesh=Mesh(np.array(jax.devices()), ("model",)) if is_split else None,
        revision=source.revision,
    )


def _dtype(source: Source, given: DTypeLike) -> DTypeLike:
    """For "auto", that which the config names, or else that of the stored weights."""
    if given != "auto":
        return _DTYPES.get(str(given), given)
    config = source.json("config.json")
    if named := config.get("dtype") or config.get("torch_dtype"):
        return named
    shards = source.json("model.safetensors.index.json", required=False).get("weight_map")
    first = source.find(min(shards.values()) if shards else "model.safetensors")
    if first is None:
        return "float32"  # A tuned folder, whose matrices are integers.
    with tensors.open_file(first) as file:
        stored = [file.get_slice(name).get_dtype() for name in file.keys()]  # noqa: SIM118
    return next((_STORED_DTYPES[x] for x in stored if x in _STORED_DTYPES), "float32")


def load_tokenizer(checkpoint: Checkpoint, add_bos_token: bool | None = None) -> LibraryTokenizer:
    """By transformers' class for the family, as `HFLM` does. Some rebuild `tokenizer.json`."""
    source = checkpoint.source
    source.require("tokenizer.json")
    for name in (*tokenizing.FILES, "config.json"):
        source.find(name)
    options = {} if add_bos_token is None else {"add_bos_token": add_bos_token}
    try:
        return transformers.AutoTokenizer.from_pretrained(
            source.folder or source.name,
            revision=source.revision,
            local_files_only=True,
            trust_remote_code=False,
            **options,
        )
    except Exception as error:  # The libraries raise nothing narrower.
        raise ValueError(f"the tokenizer of {checkpoint.name!r} does not load: {error}") from error


def copy_tokenizer(tokenizer: Tokenizer | LibraryTokenizer) -> LibraryTokenizer:
    """The harness gives it a padding token, and a call that truncates changes its state."""
    library = tokenizer._library if isinstance(tokenizer, Tokenizer) else tokenizer
    if not isinstance(library, transformers.PreTrainedTokenizerFast):
        raise TypeError(
            "tokenizer must be a name, a folder, a Tokenizer or one of transformers, "
            f"got {tokenizer!r}"
        )
    return copy.deepcopy(library)
