"""Times each tiling of the attention kernel."""

import json

import numpy as np

from anchor_jax import backends
from anchor_jax.backends.records import Records
from anchor_jax.bench import steps
from anchor_jax.bench.op import Case
from anchor_jax.bench.steps import Result, Step
from anchor_jax.system import progress

type Tiling = tuple[int, ...]


def plan(backend: str, case: Case, dtype: np.dtype, step: int) -> dict[Tiling, Step]:
    shape = backends.Shape(dtype, case.head_dim, step, case.tokens)
    flags = (*steps.flags_of(case), f"--dtype={dtype.name}", f"--step={step}", "--only=attention")
    return {
        tiling: Step(
            f"Attention alone, {case.tokens:,} tokens, {tiling}",
            backend,
            steps.bench(backend, *flags, f"--kernel-options={json.dumps({'tiling': tiling})}"),
            most_seconds=150,
        )
        for tiling in backends.named(backend).candidates(shape, backends.Target.here())
    }


def run(
    backend: str, case: Case, dtype: np.dtype, step: int
) -> tuple[dict[Tiling, Result], Tiling | None]:
    """Each result; and the fastest tiling that was right, which the op uses from now on."""
    results = {}
    for tiling, timing in plan(backend, case, dtype, step).items():
        with progress.stage(timing.title):
            results[tiling] = timing.run(timing.most_seconds)
    timed = [
        (result["results"][0]["seconds"], tiling)
        for tiling, result in results.items()
        if "error" not in result
    ]
    if not timed:
        return results, None
    _, fastest = min(timed)
    shape = backends.Shape(dtype, case.head_dim, step, case.tokens)
    gpu = backends.Target.here().gpu
    assert gpu is not None  # A tiling has been timed on it.
    Records(gpu, backend).record_tiling(shape, fastest)
    return results, fastest
