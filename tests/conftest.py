"""Keeps pytest's workers out of each other's way, and within the kernel's limits."""

import gc
import os
from pathlib import Path

import jax

_MAPS = Path("/proc/self/maps")

# XLA's idle threads spin, so each worker gets cores of its own.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)


def pytest_runtest_teardown():
    """Each compiled kernel is a few memory maps, and XLA aborts at Linux's 65,530."""
    if _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()
