"""Check every backend that this machine can run against the reference."""

import argparse
from typing import Any

from anchor_jax import backends
from anchor_jax.cli import options
from anchor_jax.system import hardware, processes, progress
from anchor_jax.testing import selftest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--implementation", choices=backends.BACKENDS, help="check this one alone")
    parser.add_argument(
        "--timeout",
        type=options.positive(float),
        metavar="SECONDS",
        help="for each backend (300 on a GPU, 600 on a CPU)",
    )
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    processes.share_gpu()
    timeout = args.timeout or (600 if backends.Target.here().platform == "cpu" else 300)
    with progress.stage(f"Checking the backends on {hardware.describe()}"):
        results = list(selftest.run(args.implementation, timeout))
    ran = [result for result in results if result["mode"] != "skipped"]
    passed = bool(ran) and not any("error" in result for result in ran)
    if args.json:
        options.print_json({"hardware": hardware.describe(), "passed": passed, "backends": results})
    else:
        for result in results:
            direction = "backward: " if result.get("backward") else ""
            print(f"{result['backend']:10} {direction}{_verdict(result)}")
    return int(not passed)


def _verdict(result: dict[str, Any]) -> str:
    if result["mode"] == "skipped":
        return f"skipped: it {result['reason']}"
    if "error" in result:
        doubt = "" if "failed" in result else " (no verdict on the backend itself)"
        return f"FAILED ({result['mode']}): {result['error']}{doubt}"
    return (
        f"passed ({result['mode']}): {result['cases']} cases in {result['seconds']:.0f} s, "
        f"worst error {result['worst_error']:.1e}"
    )
