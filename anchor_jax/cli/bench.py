"""Time the op, or a whole prefill, beside the fastest dense attention here.

With no arguments, it runs this platform's table on synthetic inputs. With --model it times a whole
prefill: of a checkpoint on Python's language reference, or of random-llama-3.1-8b.
"""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from anchor_jax import backends, gpu, hardware, plotting, processes
from anchor_jax.bench import model as model_bench
from anchor_jax.bench import op, report, suite
from anchor_jax.cli import options
from anchor_jax.evaluation import texts
from anchor_jax.models import prompts
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.llama import checked_dtype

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
    parser.add_argument("--repeats", type=count, default=5, metavar="N", help="(%(default)s)")
    parser.add_argument("--torch-python", metavar="PYTHON", help="also time its PyTorch, on a CPU")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the results")
    parser.add_argument(
        "--suite",
        type=Path,
        metavar="DIR",
        help="run selftest, the kernel sweep and the table within 10 minutes, saving to DIR",
    )
    # How the suite steers its steps.
    parser.add_argument("--kernel-options", type=options.json_object, help=argparse.SUPPRESS)
    parser.add_argument("--attention-only", action="store_true", help=argparse.SUPPRESS)
    options.add_json(parser)
    options.add_model(parser, default=None)


def run(args: argparse.Namespace) -> int:
    if args.density is not None and args.density > 1:
        raise ValueError(f"--density must be at most 1, got {args.density}")
    if args.density is not None and args.theta is not None:
        raise ValueError("give --density or --theta, not both: --density sets theta")
    if args.plot:
        plotting.check_can_save(args.plot)
    if args.suite:
        processes.share_gpu()
        backend, rows, failures = _suite(args)
    else:
        (backend, rows), failures = _whole_model(args) if args.model else _op(args), []

    dtype = checked_dtype(args.dtype).name
    title = f"{backend} backend, {dtype}, {hardware.describe()}"
    if args.json:
        about = {"hardware": hardware.describe(), "backend": backend, "dtype": dtype}
        options.print_json(about | {"results": rows} | ({"failed": failures} if args.suite else {}))
    else:
        print(title)
        if rows:
            options.print_table(report.table(rows))
        for failure in failures:
            print(f"FAILED: {failure}")
    if args.plot and rows:
        report.plot(rows, title, args.plot)
    return int(bool(failures))


def _op(args: argparse.Namespace) -> tuple[str, list[dict[str, Any]]]:
    _refuse(args, "the op alone; give --model", "bits")
    is_cpu = jax.default_backend() == "cpu"
    if args.torch_python and not is_cpu:
        raise ValueError("--torch-python is the CPU's baseline; on a GPU, the baseline is cuDNN")
    cases = op.CPU_CASES if is_cpu else op.GPU_CASES
    given = {name: getattr(args, name) for name in _SHAPE if getattr(args, name)}
    if args.density or args.theta is not None or args.budget:
        given["density"] = args.density
    if given:
        nearest = min(cases, key=lambda case: abs(case.tokens - given.get("tokens", case.tokens)))
        cases = (dataclasses.replace(nearest, **given),)
    backend, dtype = options.backend(args, cases[0].head_dim), checked_dtype(args.dtype)
    config, driver = _setting(args), _driver(args, backend)
    return backend, [
        op.run(case, config, dtype, driver, args.repeats, args.torch_python, args.attention_only)
        for case in cases
    ]


def _whole_model(args: argparse.Namespace) -> tuple[str, list[dict[str, Any]]]:
    _refuse(args, "--model", *_SHAPE[1:], "torch_python")
    if args.model == model_bench.RANDOM_8B:
        _refuse(args, f"--model {args.model}", "bits")
        config = LlamaConfig.from_json(model_bench.LLAMA_8B, args.config_overrides)
        count, inputs = args.tokens or texts.DEFAULT_TOKENS, "synthetic weights and tokens"
        prompts.check_fits(config, count)
        tokens = np.random.default_rng(0).integers(config.vocab_size, size=count, dtype=np.int32)
        driver = _driver(args, options.backend(args, config.head_dim))
        model = model_bench.random_model(config, checked_dtype(args.dtype), driver or "xla")
    else:
        config, tokenizer = options.inspect_model(args)
        tokens = texts.first_tokens(texts.read(None), tokenizer, config, args.tokens)
        model, inputs = options.load_model(args), "real weights and text"
    row = model_bench.run(model, tokens, _setting(args), args.density, args.repeats)
    return options.backend(args, config.head_dim), [{"model": args.model, "inputs": inputs, **row}]


def _suite(args: argparse.Namespace) -> tuple[str, list[dict[str, Any]], list[str]]:
    _refuse(
        args,
        "--suite",
        *_SHAPE,
        "density",
        "model",
        "dtype",
        "theta",
        "budget",
        "torch_python",
        "bits",
    )
    if (args.rule, args.step, args.repeats) != ("variance", 4, 5):
        raise ValueError("--rule, --step and --repeats do not go with --suite")
    backend = options.backend(args, 128)
    steps = suite.run(args.suite, backend, seconds=580)
    failures = [
        f"{step['step']}: {step.get('error', 'see results.jsonl')}"
        for step in steps
        if "error" in step or step.get("passed") is False
    ]
    rows = [row for step in steps for row in step.get("results", ()) if "speedup" in row]
    return backend, rows, failures


def _setting(args: argparse.Namespace) -> Any:
    """The op's benchmark searches over theta unless it is told to use the budget."""
    config = options.setting(args)
    is_searched = args.density or not (args.model or args.theta is not None)
    return (
        dataclasses.replace(config, theta=10, budget=None)
        if is_searched and not args.budget
        else config
    )


def _driver(args: argparse.Namespace, backend: str) -> gpu.Driver | None:
    return None if backend == "xla" else backends.driver(backend, **(args.kernel_options or {}))


def _refuse(args: argparse.Namespace, mode: str, *names: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} does not go with {mode}")
