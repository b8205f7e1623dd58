"""What this machine is, and what it is good at."""

import functools
import os
import platform
import re
from pathlib import Path

import jax


def describe() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return f"{device.device_kind}, jax {jax.__version__}"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    named = re.search(r"model name\s*: (.*)", _cpuinfo())
    return f"{named[1] if named else platform.machine()} CPU, {cores} cores, jax {jax.__version__}"


def is_faster_in_bfloat16() -> bool:
    """Whether it multiplies bfloat16 natively. Of CPUs, only x86 under Linux is asked."""
    return jax.default_backend() != "cpu" or "avx512_bf16" in _cpuinfo()


@functools.cache
def _cpuinfo() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""
