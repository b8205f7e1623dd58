"""Time the op, or a whole prefill, beside the fastest dense attention here.

With no arguments, it runs this platform's table: the default config on synthetic inputs, with a
theta beside it. With --model it times a whole prefill: of a checkpoint on Python's language
reference, or of random-llama-3.1-8b.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax

from anchor_jax import backends
from anchor_jax.bench import adapters, decoding, op, questions, random_weights, report, suite, sweep
from anchor_jax.bench import model as model_bench
from anchor_jax.bench import prompts as prompts_bench
from anchor_jax.bench.rows import Row
from anchor_jax.cli import options
from anchor_jax.evaluation import texts
from anchor_jax.models import Llama
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.llama import checked_dtype
from anchor_jax.selection.config import AnchorConfig, with_defaults
from anchor_jax.system import cluster, hardware, plotting, processes, progress

_SHAPE = ("tokens", "heads", "kv_heads", "head_dim")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = options.positive(int)
    for name in _SHAPE:
        parser.add_argument(f"--{name.replace('_', '-')}", type=count, metavar="N")
    parser.add_argument(
        "--density",
        type=options.positive(float),
        help="set theta, or the budget if --budget is given, to reach this density",
    )
    parser.add_argument(
        "--fit-inputs",
        action="store_true",
        help="reach --density by changing the synthetic inputs or weights, and not the config",
    )
    parser.add_argument("--repeats", type=count, default=5, metavar="N", help="(%(default)s)")
    parser.add_argument(
        "--torch-python", metavar="PYTHON", help="also time its PyTorch or transformers, on a CPU"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the results")
    parser.add_argument(
        "--suite",
        type=Path,
        metavar="DIR",
        help="measure each target for up to 10 minutes, into DIR; another run goes on from there",
    )
    parser.add_argument(
        "--sweep",
        action="store_true",
        help="time the GPU kernel's tilings for this shape; the op then uses the fastest",
    )
    parser.add_argument(
        "--decode", action="store_true", help="time a generated token, at 1k and 8k of context"
    )
    parser.add_argument(
        "--backward", action="store_true", help="time the op's forward and backward pass together"
    )
    parser.add_argument(
        "--questions",
        action="store_true",
        help="time the first token of two questions about a text",
    )
    parser.add_argument(
        "--prompts", type=count, metavar="N", help="time N short prompts as a list, and one by one"
    )
    parser.add_argument(
        "--adapters", action="store_true", help="time a model's loss and its adapters' gradient"
    )
    # How the suite steers its steps.
    parser.add_argument("--kernel-options", type=options.json_object, help=argparse.SUPPRESS)
    parser.add_argument("--only", choices=("op", "attention"), help=argparse.SUPPRESS)
    options.add_json(parser)
    options.add_model(parser, default=None)


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    if args.adapters:
        return _adapters(args)
    if args.prompts:
        return _prompts(args)
    if args.questions:
        return _questions(args)
    if args.decode:
        return _decode(args)
    if args.sweep:
        return _sweep(args)
    args.plot = args.plot if cluster.is_first() else None
    if args.plot:
        plotting.check_can_save(args.plot)
    if args.suite:
        return _suite(args)

    backend, rows = _whole_model(args) if args.model else _op(args)
    dtype = checked_dtype(args.dtype).name
    if args.json:
        options.print_json(_about_backend(backend, dtype) | {"results": rows})
    else:
        print(_title(backend, dtype))
        options.print_table(report.table(rows))
    if args.plot:
        report.plot(rows, _title(backend, dtype), args.plot)
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    """Those that several modes share. Each mode refuses the others that it would not read."""
    if args.density is not None and args.density > 1:
        raise ValueError(f"--density must be at most 1, got {args.density}")
    if args.density is not None and args.theta is not None and not args.fit_inputs:
        raise ValueError("give --density or --theta, not both: --density sets theta")
    is_other_mode = args.decode or args.sweep or args.suite
    has_model = args.model or args.questions or args.prompts or args.adapters
    times_prefill = has_model and not is_other_mode
    if args.mesh and not times_prefill:
        raise ValueError("--mesh splits a whole prefill: give --model or --questions")
    if args.calibration and (args.density or not times_prefill):
        raise ValueError("--calibration times a whole prefill: give --model, and no --density")
    if args.backward:
        options.refuse(args, "--backward", "model", "decode", "sweep", "suite")


def _op(args: argparse.Namespace) -> tuple[str, list[Row]]:
    options.refuse(args, "the op alone; give --model", "bits")
    if args.torch_python and jax.default_backend() != "cpu":
        raise ValueError("--torch-python is the CPU's baseline; on a GPU, the baseline is cuDNN")
    cases = _cases(args)
    backend = options.backend(args, cases[0].head_dim)
    rows = [
        op.run(
            case,
            _setting(args),
            checked_dtype(args.dtype),
            _configured(args, backend, case.head_dim, case.tokens),
            args.repeats,
            torch_python=args.torch_python,
            only=args.only,
            fit_inputs=args.fit_inputs or not _sets_limit(args),
            backward=args.backward,
        )
        for case in cases
    ]
    return backend, rows


def _sets_limit(args: argparse.Namespace) -> bool:
    return bool(options.given(args, ("density", "theta", "budget")))


def _cases(args: argparse.Namespace) -> tuple[op.Case, ...]:
    cases = op.CPU_CASES if jax.default_backend() == "cpu" else op.GPU_CASES
    given = options.given(args, _SHAPE)
    if _sets_limit(args):
        given["density"] = args.density
    if not given:
        return cases
    nearest = min(cases, key=lambda case: abs(case.tokens - given.get("tokens", case.tokens)))
    return (dataclasses.replace(nearest, **given),)


def _decode(args: argparse.Namespace) -> int:
    options.refuse(args, "--decode", *_SHAPE[1:], "density", "theta", "budget", "probes")
    options.refuse(args, "--decode", "suite", "sweep", "plot", "fit_inputs")
    _check_transformers(args)
    args.model = args.model or options.DEFAULT_MODEL
    contexts = [args.tokens] if args.tokens else decoding.CONTEXTS
    is_random = args.model == random_weights.RANDOM_8B
    model = _random_model(args, max(contexts)) if is_random else options.load_model(args)
    rows = [
        decoding.run(model, args.model, context, args.repeats, args.torch_python)
        for context in contexts
    ]
    _print_for_model(args, model, rows, report.decoding_table(rows))
    return 0


def _questions(args: argparse.Namespace) -> int:
    options.refuse(args, "--questions", *_SHAPE[1:], "density", "suite", "sweep", "plot")
    options.refuse(args, "--questions", "decode", "backward", "torch_python", "fit_inputs")
    args.model = args.model or options.DEFAULT_MODEL
    config, tokenizer = options.inspect_model(args)
    tokens = texts.first_tokens(
        texts.read(None), tokenizer, config, args.tokens or questions.DOCUMENT_TOKENS
    )
    model = options.load_model(args)
    row = questions.run(model, tokenizer, tokens.tolist(), args.repeats)
    first = row["first_seconds"]
    second = row["second_seconds"]
    table = [
        ["first token, after a document of", f"{len(tokens):,} tokens"],
        ["first question", f"{first:.2f} s"],
        ["second question", f"{second:.2f} s"],
        ["second over first", f"{second / first:.1%}"],
    ]
    _print_for_model(args, model, [row], table)
    return 0


def _prompts(args: argparse.Namespace) -> int:
    options.refuse(args, "--prompts", *_SHAPE, "density", "suite", "sweep", "plot")
    options.refuse(args, "--prompts", "decode", "backward", "questions", "fit_inputs")
    _check_transformers(args)
    args.model = args.model or options.DEFAULT_MODEL
    _, tokenizer = options.inspect_model(args)
    model = options.load_model(args)
    row = prompts_bench.run(
        model, tokenizer, args.model, args.prompts, args.repeats, args.torch_python
    )
    _print_for_model(args, model, [row], prompts_bench.table(row))
    return 0


def _adapters(args: argparse.Namespace) -> int:
    options.refuse(args, "--adapters", *_SHAPE[1:], "density", "suite", "sweep", "plot", "mesh")
    options.refuse(args, "--adapters", "decode", "backward", "questions", "prompts", "fit_inputs")
    _check_transformers(args)
    args.model = args.model or options.DEFAULT_MODEL
    config, tokenizer = options.inspect_model(args)
    tokens = texts.first_tokens(texts.read(None), tokenizer, config, args.tokens)
    args.dtype = checked_dtype(args.dtype).name  # So that no product is rounded.
    theirs = {}
    if args.torch_python:
        theirs = adapters.by_transformers(
            args.torch_python, args.model, args.dtype, tokens, args.repeats
        )
    model = options.load_model(args)
    row = adapters.run(model, tokens, args.repeats, theirs)
    _print_for_model(args, model, [row], adapters.table(row))
    return 0


def _sweep(args: argparse.Namespace) -> int:
    options.refuse(args, "--sweep", "suite", "model", "plot", "torch_python", "bits")
    options.refuse(args, "--sweep", "theta", "budget", "probes")
    processes.share_gpu()
    case = _cases(args)[0]
    dtype = checked_dtype(args.dtype)
    backend = options.backend(args, case.head_dim)
    if not backends.named(backend).has_kernels:
        raise ValueError(f"--sweep tunes the GPU kernels, and here the backend is {backend}")
    results, won = sweep.run(backend, case, dtype, options.config(args).step)
    if args.json:
        steps = [{"step": f"sweep {tiling}", **result} for tiling, result in results.items()]
        options.print_json(_about_backend(backend, dtype.name) | {"steps": steps, "tiling": won})
    else:
        for tiling, result in results.items():
            outcome = result.get("error") or f"{result['results'][0]['seconds'] * 1e3:.2f} ms"
            print(f"sweep {tiling}: {outcome}")
        print(f"The op will use {won}." if won else "FAILED: no tiling gave a result.")
    return int(won is None)


def _whole_model(args: argparse.Namespace) -> tuple[str, list[Row]]:
    options.refuse(args, "--model", *_SHAPE[1:])
    _check_transformers(args)
    is_random = args.model == random_weights.RANDOM_8B
    if args.fit_inputs and not (is_random and args.density):
        raise ValueError(
            f"with --model, --fit-inputs needs --density and {random_weights.RANDOM_8B}"
        )
    if is_random:
        inputs = "synthetic weights and tokens"
        count = args.tokens or texts.DEFAULT_TOKENS
        model = _random_model(args, count)
        tokens = random_weights.tokens(model.config, count)
    else:
        inputs = "real weights and text"
        config, tokenizer = options.inspect_model(args)
        tokens = texts.first_tokens(texts.read(None), tokenizer, config, args.tokens)
        model = options.load_model(args)
    model = model.with_attention(options.setting(args) if args.calibration else _setting(args))
    if args.fit_inputs:
        model = random_weights.with_density(model, tokens, args.density)
    density = None if args.fit_inputs else args.density
    row = model_bench.run(model, args.model, tokens, density, args.repeats, args.torch_python)
    if args.calibration:
        row["config"]["budget"] = None  # Each head has its own.
        row["calibration"] = args.calibration
    backend = options.backend(args, model.config.head_dim)
    return backend, [{"model": args.model, "inputs": inputs, **row}]


def _random_model(args: argparse.Namespace, tokens: int) -> Llama:
    options.refuse(args, f"--model {args.model}", "bits", "torch_python")
    config = LlamaConfig.from_dict(random_weights.LLAMA_8B, args.config_overrides)
    prompts.check_fits(config, tokens)
    dtype = checked_dtype(args.dtype)
    mesh = options.mesh(args)
    with progress.stage("Drawing the weights"):
        return random_weights.model(config, dtype, args.implementation, mesh)


def _suite(args: argparse.Namespace) -> int:
    options.refuse(args, "--suite", *_SHAPE, "density", "model", "dtype", "theta", "budget", "bits")
    options.refuse(args, "--suite", "torch_python", "fit_inputs")
    if options.config(args) != with_defaults(AnchorConfig()) or args.repeats != 5:
        raise ValueError("--rule, --step, --probes and --repeats do not go with --suite")
    processes.share_gpu()
    found = suite.run(args.suite, args.implementation, checked_dtype(None), suite.SECONDS)
    if args.json:
        about = _about_backend(found.backend, found.dtype)
        left = {"failed": found.failures, "not_run": [step.name for step in found.not_run]}
        options.print_json(about | {"results": found.rows} | left)
    else:
        print(found.markdown(), end="")
    if args.plot and (speedups := [row for row in found.rows if "speedup" in row]):
        report.plot(speedups, _title(found.backend, found.dtype), args.plot)
    return int(bool(found.failures))


def _setting(args: argparse.Namespace) -> AnchorConfig:
    """`--density` searches over theta unless it is told to use the budget, or the inputs."""
    config = options.config(args)
    if args.density and not (args.budget or args.fit_inputs):
        return dataclasses.replace(config, theta=10, budget=None)
    return config


def _configured(args: argparse.Namespace, name: str, head_dim: int, keys: int) -> backends.Backend:
    target = backends.Target.here()
    if args.kernel_options:
        return backends.named(name).configured(target, tiling=tuple(args.kernel_options["tiling"]))
    shape = backends.Shape(checked_dtype(args.dtype), head_dim, options.config(args).step, keys)
    return backends.resolve(name, shape, target)


def _check_transformers(args: argparse.Namespace) -> None:
    if args.torch_python and (
        args.bits or args.config_overrides or args.revision or jax.default_backend() != "cpu"
    ):
        raise ValueError(
            "--torch-python times transformers on a CPU, and without --bits, --revision or "
            "--config-overrides"
        )


def _print_for_model(
    args: argparse.Namespace, model: Llama, rows: Sequence[object], table: list[list[str]]
) -> None:
    if args.json:
        about = {"model": args.model, "dtype": model.dtype.name, "hardware": hardware.describe()}
        options.print_json(about | {"results": rows})
    else:
        print(f"{args.model}, {options.precision(model)}, {hardware.describe()}")
        options.print_table(table)


def _about_backend(backend: str, dtype: str) -> dict[str, object]:
    return {"hardware": hardware.describe(), "backend": backend, "dtype": dtype}


def _title(backend: str, dtype: str) -> str:
    return f"{backend} backend, {dtype}, {hardware.describe()}"
