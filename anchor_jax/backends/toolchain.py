"""All that decides what code a GPU runs: the device, its driver, the compiler and our source."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import jax
import jaxlib.version
from jax._src import lib  # JAX has no public way to ask which CUDA it uses.

from anchor_jax import pallas_kernels
from anchor_jax.backends.target import Gpu

# JAX's own Mosaic attention refuses a causal mask from CUDA 12.8.0 to 12.9.0, whose ptxas
# miscompiles it. CUDA 12.9.1 has ptxas 12.9.86.
_FIRST_BAD = (12, 8, 0)
_FIRST_MENDED = (12, 9, 86)
NEEDS_NEWER = "needs CUDA 12.9.1 or newer"


@functools.cache
def ptxas_version() -> tuple[int, ...] | None:
    """Of the ptxas in JAX's CUDA folder, or else on the path, or else in CUDA's usual place."""
    if lib.cuda_versions is None:
        return None
    folders = [lib.cuda_path and f"{lib.cuda_path}/bin", os.getenv("PATH"), "/usr/local/cuda/bin"]
    if ptxas := shutil.which("ptxas", path=os.pathsep.join(filter(None, folders))):
        with contextlib.suppress(OSError):
            printed = subprocess.run([ptxas, "--version"], capture_output=True, text=True).stdout
            if found := re.search(r"V(\d+)\.(\d+)\.(\d+)", printed):
                return tuple(map(int, found.groups()))
    return None


def miscompiles_wgmma() -> str | None:
    """The compiler's version, if it is one that is known to."""
    version = ptxas_version()
    is_bad = version is not None and _FIRST_BAD <= version < _FIRST_MENDED
    return ".".join(map(str, version or ())) if is_bad else None


def fingerprint(gpu: Gpu) -> str:
    parts = (
        (gpu.device_kind, gpu.compute_capability),
        driver_version(),
        (ptxas_version(), jax.__version__, jaxlib.version.__version__),
        source_digest(),
    )
    digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
    return "-".join([*re.findall(r"\w+", gpu.device_kind), digest])


@functools.cache
def driver_version() -> str:
    """The CUDA version that the driver offers, and on Linux its own."""
    module = Path("/proc/driver/nvidia/version")
    offered = lib.cuda_versions and lib.cuda_versions.cuda_driver_get_version()
    return f"{offered} {module.read_text() if os.access(module, os.R_OK) else ''}"


@functools.cache
def source_digest() -> str:
    """Of all our code that a compiled call comes from."""
    package = Path(__file__).parents[1]
    folders = [package / name for name in ("core", "selection", "backends", "op")]
    folders.append(Path(*pallas_kernels.__path__))  # It may be installed apart from the rest.
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
