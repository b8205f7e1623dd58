"""Tries a backend in a process of its own, since a kernel with a barrier bug hangs.

The child is `testing/selftest.py`. Its result has an `error` unless it passed, and then `failed`
says whether that is down to the kernels:

    "running"     A wrong result, a crash or a hang. This is recorded.
    "compiling"   This holds for one process, since the cause may be a full disk or a missing tool.
    absent        No verdict: no access to the GPU, no memory, or still compiling at the deadline.

Only a pass lets the op pick the backend.
"""

import functools
import json
import re
import signal
import subprocess
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from anchor_jax.backends import agreement
from anchor_jax.backends.records import Records
from anchor_jax.backends.target import Gpu
from anchor_jax.system import processes, progress

STARTED = "The GPU answers."  # The child's word that what follows is up to the kernels.
NO_ROOM = re.compile("RESOURCE_EXHAUSTED|OUT_OF_MEMORY|ALLOC_FAILED|out of memory", re.IGNORECASE)
_CRASHES = (-signal.SIGABRT, -signal.SIGFPE, -signal.SIGILL, -signal.SIGSEGV)
_FIRST_USE_SECONDS = 240  # Nearly all of it is for compiling.


def run(backend: str, gpu: Gpu | None, timeout: float, **job: object) -> dict[str, Any]:
    """The child's result. With a `gpu`, that is where it runs, and the verdict is recorded."""
    job |= {"backend": backend, "gpu": gpu and gpu.local_hardware_id}
    # Whatever share of the GPU the parent was told to take, the child takes only what it needs.
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if gpu is not None:
        env["JAX_PLATFORMS"] = "cuda,cpu"  # The parent's may put the CPU first.
    result = processes.run_json(
        ["anchor_jax.testing.selftest", json.dumps(job)], timeout, env, _judge_crash
    )
    if gpu is not None:
        records = _records(gpu, backend, bool(job.get("backward")))
        if result.get("failed") == "running":
            records.record_failure(result["error"])
        elif "error" not in result:
            if "only" not in job:
                records.forget_failure()
            for dtype, head_dim in result["checked"]:
                records.record_pass(dtype, head_dim)
    return result


def first_use(
    backend: str, gpu: Gpu, dtype: DTypeLike, head_dim: int, backward: bool = False
) -> dict[str, Any]:
    """The verdict in the form of `run`'s result: from the records, or else from a short trial.

    The processes of one run all take that of the first to ask.
    """
    records = _records(gpu, backend, backward)
    dtype = jnp.dtype(dtype).name

    def own_verdict() -> dict[str, Any]:
        if reason := records.failure():
            return {"error": reason, "failed": "running"}
        if records.has_passed(dtype, head_dim):
            return {}
        return _once(backend, gpu, dtype, head_dim, backward)

    question = f"{records.name}/verdict-{dtype}-{head_dim}"
    verdict = agreement.first_answer(question, own_verdict, timeout=2 * _FIRST_USE_SECONDS)
    if "error" not in verdict and (reason := records.failure()):
        raise RuntimeError(
            f"the {backend} kernels failed their check on this host ({reason}), and have passed "
            "it elsewhere in this run, whose processes must all use the same kernels; run "
            "`anchor-jax selftest` on this host, or give every process one implementation by name"
        )
    return verdict


@functools.cache
def _once(backend: str, gpu: Gpu, dtype: str, head_dim: int, backward: bool) -> dict[str, Any]:
    """Once a process, even if it gave no verdict or the verdict could not be saved."""
    progress.note(f"anchor-jax: checking the {backend} kernels on this GPU, once...")
    return run(backend, gpu, _FIRST_USE_SECONDS, only=(dtype, head_dim), backward=backward)


def _records(gpu: Gpu, backend: str, backward: bool) -> Records:
    return Records(gpu, backend + "-backward" * backward)


def _judge_crash(done: subprocess.CompletedProcess[str]) -> dict[str, Any]:
    _, started, after = done.stderr.partition(STARTED)
    has_crashed = started and done.returncode in _CRASHES and not NO_ROOM.search(after)
    return {"failed": "running"} if has_crashed else {}
