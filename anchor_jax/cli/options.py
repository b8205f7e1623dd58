"""The flags that the commands share, and what they load."""

import argparse
import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from anchor_jax import backends
from anchor_jax.models import Llama, Tokenizer, parallel
from anchor_jax.models.calibration import Calibration, Setting, check_shape
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.hub import Source
from anchor_jax.models.runtime.llama import checked_dtype, read_config
from anchor_jax.models.weights import checkpoint
from anchor_jax.models.weights.quantized import BITS
from anchor_jax.op.checks import DTYPES
from anchor_jax.selection.config import AnchorConfig, as_flags, with_defaults
from anchor_jax.selection.rule import RULES
from anchor_jax.system import cluster, files, progress

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_COUNT = 2**24
_CONFIG_FLAGS = [field.name for field in dataclasses.fields(AnchorConfig)]


def positive[T: (int, float)](
    kind: Callable[[str], T], most: int = MOST_COUNT
) -> Callable[[str], T]:
    def number(text: str) -> T:
        if not 0 < (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
        if kind is int and value > most:
            raise argparse.ArgumentTypeError(f"must be at most {most:,}, got {text:.40}")
        return value

    number.__name__ = "integer" if kind is int else "number"
    return number


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of those of these flags that the command has, and the user has set."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def refuse(args: argparse.Namespace, mode: str, *names: str) -> None:
    """Raises if one of these flags is set, since in this `mode` nothing would read it."""
    for name, value in given(args, names).items():
        if value is not False:
            raise ValueError(f"--{name.replace('_', '-')} does not go with {mode}")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def add_template(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--raw", action="store_true", help="do not use the chat template")
    add_template_variables(parser)


def add_template_variables(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--template-variables",
        type=json_object,
        metavar="JSON",
        help='for the chat template, such as {"enable_thinking": false}',
    )


def add_model(
    parser: argparse.ArgumentParser,
    default: str | None = DEFAULT_MODEL,
    usual_bits: str = "as stored",
    with_limit: bool = True,
) -> None:
    model = parser.add_argument_group("model")
    usual = f" ({default})" if default else ""
    model.add_argument(
        "--model", default=default, metavar="NAME", help=f"hub name or folder{usual}"
    )
    model.add_argument("--revision", metavar="COMMIT", help="or a branch or tag, on the hub")
    model.add_argument(
        "--dtype",
        choices=DTYPES,
        help="bfloat16 on a GPU; float32 on a CPU, with bfloat16 products in a prefill if faster",
    )
    model.add_argument(
        "--bits", type=int, choices=BITS, help=f"quantize the layers' matrices ({usual_bits})"
    )
    model.add_argument(
        "--config-overrides",
        type=json_object,
        metavar="JSON",
        help="entries that replace config.json's, such as max_position_embeddings",
    )
    _add_devices(parser)
    _add_attention(parser, with_limit)


def _add_devices(parser: argparse.ArgumentParser) -> None:
    devices = parser.add_argument_group("several devices")
    devices.add_argument(
        "--mesh",
        type=_mesh_shape,
        metavar="data=2,sequence=4,model=2",
        help="split the batch, the tokens and the heads",
    )
    devices.add_argument(
        "--coordinator", metavar="HOST:PORT", help="of process 0; Slurm needs none"
    )
    devices.add_argument("--num-processes", type=positive(int), metavar="N")
    devices.add_argument("--process-id", type=int, metavar="I")


def _add_attention(parser: argparse.ArgumentParser, with_limit: bool) -> None:
    attention = parser.add_argument_group("attention")
    attention.add_argument("--rule", choices=RULES, help="(variance)")
    if with_limit:
        limit = attention.add_mutually_exclusive_group()
        limit.add_argument("--theta", type=float, help="drop keys this many nats below the anchor")
        limit.add_argument(
            "--budget", type=float, help="sample the faint keys; smaller keeps more (0.015)"
        )
        limit.add_argument(
            "--calibration", metavar="PLAN.json", help="a budget for each head, from calibrate"
        )
    attention.add_argument("--step", type=int, help="blocks of 128 queries that share stripes (4)")
    attention.add_argument(
        "--probes",
        type=int,
        metavar="N",
        help="rows of a block that are scored exactly (4; with a theta or the mean rule, 0)",
    )
    attention.add_argument(
        "--implementation", choices=backends.BACKENDS, help="(the best that fits)"
    )


def _mesh_shape(text: str) -> dict[str, int]:
    pairs = [
        re.fullmatch(r"\s*(data|sequence|model)\s*=\s*([1-9]\d{0,5})\s*", x)
        for x in text.split(",")
    ]
    shape = {x[1]: int(x[2]) for x in pairs if x}
    if len(shape) != len(pairs):
        raise argparse.ArgumentTypeError(
            f"must be like data=2,sequence=4,model=2 or model=2, got {text}"
        )
    return {"data": 1, "sequence": 1, "model": 1} | shape


def join_cluster(args: argparse.Namespace) -> None:
    """Only with --mesh: the tasks of a Slurm job may well be separate runs."""
    if getattr(args, "mesh", None):
        cluster.join(args.coordinator, args.num_processes, args.process_id)
    elif given(args, ("coordinator", "num_processes", "process_id")):
        raise ValueError("several processes need --mesh, such as --mesh sequence=2")


def refuse_in_cluster(what: str) -> None:
    if cluster.is_joined():
        raise ValueError(f"{what} takes one process, with any number of devices")


def mesh(args: argparse.Namespace) -> jax.sharding.Mesh | None:
    if args.mesh is None:
        return None
    count = math.prod(args.mesh.values())
    there = jax.device_count()
    cluster.check_hidden_gpus(count)
    if count > there or (count < there and cluster.is_joined()):
        model = math.gcd(args.mesh["model"], there)
        data = math.gcd(args.mesh["data"], there // model)
        raise ValueError(
            f"--mesh has {count} devices, and there are {there}; "
            f"--mesh {parallel.spelt(data, there // model // data, model)} would work"
        )
    # The heads go to neighbouring devices, since they communicate the most.
    devices = np.array(jax.devices()[:count]).reshape(*args.mesh.values())
    return jax.sharding.Mesh(devices, tuple(args.mesh))


def config(args: argparse.Namespace) -> AnchorConfig:
    return with_defaults(AnchorConfig(**given(args, _CONFIG_FLAGS)))


def setting(args: argparse.Namespace) -> Setting:
    if getattr(args, "calibration", None) is None:
        return config(args)
    for name in given(args, _CONFIG_FLAGS):
        raise ValueError(f"--{name} does not go with --calibration, whose plan has its own")
    if "plan" not in args:  # It is read once, so that it may be a pipe.
        args.plan = Calibration.load(args.calibration)
    return args.plan


def flags(args: argparse.Namespace) -> str:
    """The setting, as a user would give it."""
    if isinstance(chosen := setting(args), AnchorConfig):
        return as_flags(chosen)
    return f"--calibration {args.calibration}"


def setting_identity(args: argparse.Namespace) -> str:
    """A run is told from another by this, so a plan goes by its content and not its path."""
    if not isinstance(plan := setting(args), Calibration):
        return flags(args)
    # Version 1 of a tuning run's folder fixes this spelling.
    spelt = repr((plan.budgets, plan.config))
    content = spelt.replace(", probes=", ", summaries=True, probes=").encode()
    return f"calibration {hashlib.sha256(content).hexdigest()[:16]}"


def setting_fields(args: argparse.Namespace) -> dict[str, object]:
    """For JSON."""
    if isinstance(chosen := setting(args), AnchorConfig):
        return {"config": dataclasses.asdict(chosen)}
    fields = dataclasses.asdict(chosen.config) | {"budget": None}
    return {"config": fields, "calibration": args.calibration}


def source(args: argparse.Namespace) -> Source:
    return Source.of(args.model, args.revision)


def inspect_model(args: argparse.Namespace) -> tuple[LlamaConfig, Tokenizer]:
    """Checks the flags and reads the small files, so that a mistake costs no download."""
    chosen = setting(args)
    with progress.stage(f"Reading {args.model}"):
        shape = read_config(source(args), args.config_overrides)
        check_shape(chosen, shape)
        checkpoint.check_mesh(shape, mesh(args), args.bits)
        backend(args, shape.head_dim)
        return shape, Tokenizer.from_pretrained(args.model, revision=args.revision)


def load_model(args: argparse.Namespace, name: str | Path | None = None) -> Llama:
    with progress.stage("Loading the weights"):
        return Llama.from_pretrained(
            name or args.model,
            args.dtype,
            setting(args),
            args.implementation,
            args.config_overrides,
            bits=args.bits,
            mesh=mesh(args),
            revision=None if name else args.revision,
        )


def backend(args: argparse.Namespace, head_dim: int) -> str:
    dtype = checked_dtype(args.dtype)
    return backends.choose(args.implementation, dtype, head_dim, backends.Target.here())


def precision(model: Llama) -> str:
    words = [model.dtype.name]
    if model.product_dtype != model.dtype:
        words.append(f"with {model.product_dtype} products")
    if model.bits is not None:
        words.append(f"with {model.bits}-bit weights")
    return " ".join(words)


def print_json(result: object) -> None:
    """Strict JSON, which has no infinity: that becomes a string."""
    print(json.dumps(json.loads(json.dumps(result), parse_constant=str), indent=2))


def print_table(rows: list[list[str]]) -> None:
    widths = [max(len(row[i]) for row in rows) for i in range(len(rows[0]))]
    for first, *rest in rows:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        print("  ".join([first.ljust(widths[0]), *cells]).rstrip())


def json_object(text: str) -> dict[str, object]:
    try:
        value = files.parse_json(text, "must be a JSON object, and this")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object, got {text:.80}")
    return value
