"""All that one short turn on a GPU should measure: selftest, a sweep of the kernels, the table."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from anchor_jax import backends
from anchor_jax.backends.records import Records
from anchor_jax.bench import model, op
from anchor_jax.system import processes, progress


class Steps:
    """Every step is a process with a timeout, and is saved to `folder` as soon as it ends."""

    def __init__(self, folder: Path | None, seconds: float) -> None:
        self.folder, self.seconds, self.clock = folder, seconds, progress.Stopwatch()
        self.done: list[dict[str, Any]] = []
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)

    def run(self, name: str, most_seconds: float, *arguments: str) -> dict[str, Any]:
        left = min(most_seconds, self.seconds - self.clock.seconds)
        result: dict[str, Any] = {"error": "no time was left"}
        if left > 5:
            with progress.stage(name):
                result = processes.run_json(["anchor_jax", *arguments, "--json"], left)
        self.done.append({"step": name, **result})
        if self.folder is not None:
            # One write, so that another run's lines fall between ours and not within them.
            with (self.folder / "results.jsonl").open("ab") as log:
                log.write(f"{json.dumps(self.done[-1])}\n".encode())
        return result


def run(folder: Path, backend: str, seconds: float) -> list[dict[str, Any]]:
    steps = Steps(folder, seconds)
    # The sweep goes on even if this fails: each candidate checks its own output.
    steps.run("selftest", 200, "selftest", "--timeout=190")
    bench = ["bench", f"--implementation={backend}"]
    if won := sweep(steps, backend, op.GPU_CASES[0], np.dtype("bfloat16")):
        bench.append(_tiling_flag(won))

    is_cpu = backends.Target.here().platform == "cpu"
    for case in op.CPU_CASES if is_cpu else op.GPU_CASES:
        steps.run(f"{case.tokens} tokens at density {case.density}", 200, *bench, *_flags(case))
    if not is_cpu:
        steps.run("forward and backward", 200, *bench, *_flags(op.GPU_CASES[0]), "--backward")
        whole = [f"--model={model.RANDOM_8B}", "--tokens=131072", "--density=0.11", "--repeats=3"]
        steps.run("the whole 8B model", seconds, *bench, *whole)
    return steps.done


def sweep(
    steps: Steps, backend: str, case: op.Case, dtype: np.dtype, step: int = 4
) -> tuple[int, ...] | None:
    """Times each tiling. The fastest that gave the right answer is what the op uses from now on."""
    timed, target = [], backends.Target.here()
    shape = backends.Shape(dtype, case.head_dim, step, case.tokens)
    for tiling in backends.named(backend).candidates(shape, target):
        result = steps.run(
            f"sweep {tiling}",
            90,
            *("bench", f"--implementation={backend}", f"--dtype={dtype.name}", f"--step={step}"),
            *(*_flags(case), _tiling_flag(tiling), "--attention-only"),
        )
        if "error" not in result:
            timed.append((result["results"][0]["seconds"], tiling))
    if not timed:
        return None
    Records(target.gpu, backends.canonical(backend)).record_tiling(shape, min(timed)[1])
    return min(timed)[1]


def _flags(case: op.Case) -> list[str]:
    given = {name: x for name, x in dataclasses.asdict(case).items() if x is not None}
    return [*(f"--{name.replace('_', '-')}={x}" for name, x in given.items()), "--fit-inputs"]


def _tiling_flag(tiling: tuple[int, ...]) -> str:
    return f"--kernel-options={json.dumps({'tiling': tiling})}"
