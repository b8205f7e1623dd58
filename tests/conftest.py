"""Keeps pytest's workers out of each other's way, and within the machine's limits."""

import ctypes
import gc
import os
import time
from pathlib import Path

import jax

_SELF = Path("/proc/self")
_MOST_MAPS = 40_000  # Each compiled kernel is a few memory maps, and XLA aborts at Linux's 65,530.
_MOST_BYTES = 6 * 2**30
_next_check = 0.0

# XLA's idle threads spin, so each worker gets cores of its own.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)


def pytest_runtest_teardown():
    """Drops what JAX has compiled, once that takes too many memory maps or too much memory."""
    global _next_check
    if time.process_time() < _next_check or not _SELF.exists():
        return  # Listing the maps takes longer than many a test.
    maps = (_SELF / "maps").read_bytes().count(b"\n")
    resident = int((_SELF / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    if maps > _MOST_MAPS or resident > _MOST_BYTES:
        jax.clear_caches()
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # Or glibc would keep the freed memory, and each later check would fail too.
    _next_check = time.process_time() + 5
