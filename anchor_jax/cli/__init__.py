"""The `anchor-jax` command."""

import argparse
import contextlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

import jax

import anchor_jax
from anchor_jax.cli import (
    bench,
    calibrate,
    chat,
    evaluate,
    export,
    generate,
    harness,
    options,
    prefill,
    selftest,
    tune,
)
from anchor_jax.system import cluster, progress, terminal
from anchor_jax.system.paths import cache_dir
from anchor_jax.testing.verify import MismatchError

_COMMANDS = {
    "prefill": prefill,
    "generate": generate,
    "chat": chat,
    "eval": evaluate,
    "lm-eval": harness,
    "calibrate": calibrate,
    "tune": tune,
    "export": export,
    "bench": bench,
    "selftest": selftest,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="anchor-jax", description="Sparse prefill for long prompts, in JAX."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {anchor_jax.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(
            name, help=summary, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
    args = parser.parse_args(argv)
    _keep_compilations()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        status = _run(args)
    except Exception:
        if not cluster.is_joined():
            raise
        traceback.print_exc()
        status = 1
    return cluster.abandon(status) if status and cluster.is_joined() else status


def _run(args: argparse.Namespace) -> int:
    try:
        options.join_cluster(args)
        with contextlib.ExitStack() as stack:
            if not cluster.is_first():
                nowhere = stack.enter_context(open(os.devnull, "w"))
                stack.enter_context(contextlib.redirect_stdout(nowhere))
                stack.enter_context(contextlib.redirect_stderr(nowhere))
            stack.enter_context(terminal.plain_output())
            stack.enter_context(warnings.catch_warnings())
            warnings.showwarning = lambda message, *_, **__: progress.note(f"Warning: {message}")
            return _COMMANDS[args.command].run(args) or 0
    except KeyboardInterrupt:
        print("\nanchor-jax: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (ValueError, FloatingPointError, ModuleNotFoundError, MismatchError) as error:
        message = str(error)
    except MemoryError:
        message = "out of memory; use fewer tokens or a smaller file"
    except jax.errors.JaxRuntimeError as error:
        less = (
            "a smaller --batch-size or --row-length," if args.command == "tune" else "fewer tokens"
        )
        if "RESOURCE_EXHAUSTED" in str(error):
            message = f"out of memory; use {less} or a 16-bit --dtype ({error})"
        elif cluster.is_joined():
            message = f"a step failed, perhaps because another process has ended: {error}"
        else:
            raise
    progress.note(f"anchor-jax: error: {message}")
    return 1


def _keep_compilations() -> None:
    """On disk, unless the user has chosen a place or the cache folder cannot be written."""
    folder = cache_dir() / "compilations"
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
