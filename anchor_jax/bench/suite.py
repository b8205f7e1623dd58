"""All that one short turn on a GPU should measure: selftest, a sweep of the kernels, the table."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from anchor_jax import backends, processes, progress
from anchor_jax.bench import model, op

_SWEPT = op.Case(32768, 0.25)


def run(folder: Path, backend: str, seconds: float) -> list[dict[str, Any]]:
    """Every step is a process with a timeout, and is saved to `folder` as soon as it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    clock, steps = progress.Stopwatch(), []

    def step(name: str, most_seconds: float, *arguments: str) -> dict[str, Any]:
        left = min(most_seconds, seconds - clock.seconds)
        result: dict[str, Any] = {"error": "no time was left"}
        if left > 5:
            with progress.stage(name):
                result = processes.run_json(["anchor_jax", *arguments, "--json"], left)
        steps.append({"step": name, **result})
        with (folder / "results.jsonl").open("a") as log:
            print(json.dumps(steps[-1]), file=log)
        return result

    def flags(case: op.Case) -> list[str]:
        return [f"--{k.replace('_', '-')}={v}" for k, v in dataclasses.asdict(case).items()]

    # The sweep goes on even if this fails: each candidate checks its own output.
    step("selftest", 150, "selftest", "--timeout=140")
    bench = ["bench", f"--implementation={backend}"]
    if backend != "xla":
        timed = []
        for candidate in backends.driver(backend).kernels.CANDIDATES:
            chosen = f"--kernel-options={json.dumps(dataclasses.asdict(candidate))}"
            result = step(
                f"sweep {candidate}", 45, *bench, *flags(_SWEPT), chosen, "--attention-only"
            )
            if "error" not in result:
                timed.append((result["results"][0]["seconds"], chosen))
        bench += [min(timed)[1]] if timed else []

    is_cpu = backends.Target.here().platform == "cpu"
    cases = op.CPU_CASES if is_cpu else op.GPU_CASES
    for case in cases:
        step(f"{case.tokens} tokens at density {case.density}", 200, *bench, *flags(case))
    if not is_cpu:
        whole = [f"--model={model.RANDOM_8B}", "--tokens=131072", "--density=0.11", "--repeats=3"]
        step("the whole 8B model", seconds, *bench, *whole)
    return steps
