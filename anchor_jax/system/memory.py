"""How much memory a device has left."""

import os
import re
from pathlib import Path

import jax

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")
# A container's limit and use, and the field of `memory.stat` for files that it can drop.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


def free_bytes(device: jax.Device) -> int:
    """Of an accelerator, what JAX may still take. CPU devices share the host's memory."""
    stats = device.memory_stats() or {}
    if "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return min([_host_bytes(), *_container_bytes()]) // jax.local_device_count(device.platform)


def _host_bytes() -> int:
    available = _MEMINFO.exists() and re.search(r"MemAvailable: +(\d+) kB", _MEMINFO.read_text())
    if available:
        return int(available[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4  # A guess, as on macOS.


def _container_bytes() -> list[int]:
    """What is left under each limit that is set. `/proc/meminfo` knows nothing of those."""
    left = []
    for limit_file, use_file, droppable_field in _CGROUP_FILES:
        try:
            limit = int((_CGROUP / limit_file).read_text())
            used = int((_CGROUP / use_file).read_text())
            stat = (_CGROUP / use_file).with_name("memory.stat").read_text()
        except (OSError, ValueError):  # There is no such file, or the limit is "max".
            continue
        droppable = re.search(rf"^{droppable_field} (\d+)", stat, re.MULTILINE)
        left.append(limit - used + (int(droppable[1]) if droppable else 0))
    return left
