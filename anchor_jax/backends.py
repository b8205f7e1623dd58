"""The backends, and which one serves a call."""

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.extend.backend
import jax.numpy as jnp
from jax.typing import DTypeLike

from anchor_jax import gpu, xla
from anchor_jax.paths import cache_dir
from anchor_jax.problem import Answer, Inputs, Plan

NAMES = ("mosaic", "triton", "xla")  # Best first.
_HEAD_SIZES = {"mosaic": (64, 128), "triton": (16, 32, 64, 128)}
_warned: set[str] = set()

# Tests and the tuning sweep pass a `Driver`, to pick the interpreter or other tile sizes.
type Implementation = Literal["mosaic", "triton", "xla"] | gpu.Driver | None


@dataclasses.dataclass(frozen=True)
class Target:
    """What is being compiled for."""

    platform: str
    major: int | None = None  # Of the CUDA compute capability.

    @classmethod
    def of(cls, platform: str) -> "Target":
        """Finds the GPU as Pallas does: from the abstract mesh, or else the default device."""
        if platform != "cuda":
            return cls(platform)
        device = jax.extend.backend.get_default_device()
        abstract = jax.sharding.get_abstract_mesh().abstract_device
        if abstract is not None and abstract.device_kind != device.device_kind:
            return cls(platform, 9 if re.search(r"\bG?H[128]00\b", abstract.device_kind) else 8)
        # With no GPU to ask, Mosaic compiles for Hopper.
        return cls(platform, int(getattr(device, "compute_capability", "9.0").split(".")[0]))

    @classmethod
    def here(cls) -> "Target":
        client = jax.devices()[0].client
        return cls.of("cuda" if "cuda" in client.platform_version.lower() else client.platform)


def driver(name: str, **options: Any) -> gpu.Driver:
    """Imported on first use: the package works on a JAX that lacks one of the Pallas backends."""
    kernels = importlib.import_module(f"anchor_jax.pallas_kernels.{name}")
    return gpu.Driver(kernels, kernels.Options(**options))


def objection(
    name: str, dtype: DTypeLike, head_dim: int, target: Target | None = None
) -> str | None:
    """Why backend `name` cannot serve such arrays on `target`; None if it can."""
    if name == "xla":
        return None
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 or float16, got {jnp.dtype(dtype).name}"
    if head_dim not in _HEAD_SIZES[name]:
        return f"takes head sizes {_HEAD_SIZES[name]}, got {head_dim}"
    if name == "triton" and importlib.util.find_spec("jax.experimental.pallas.triton") is None:
        return f"needs Pallas Triton, which jax {jax.__version__} does not have"
    if target is None:
        return None
    if target.major is None:
        return f"needs an NVIDIA GPU, and this call is compiled for {target.platform}"
    if name == "mosaic" and target.major != 9:
        return "needs a Hopper GPU (compute capability 9), such as an H100"
    if target.major < 8:
        return f"needs compute capability 8 or more, got {target.major}"
    return None


def check(
    implementation: Implementation, dtype: DTypeLike, head_dim: int, target: Target | None = None
) -> None:
    """Raises if a named backend cannot serve. It never falls back."""
    check_name(implementation)
    if isinstance(implementation, str) and (
        reason := objection(implementation, dtype, head_dim, target)
    ):
        raise ValueError(
            f"implementation={implementation!r} {reason}; leave it unset for the best that fits"
        )


def check_name(implementation: object) -> None:
    if not (implementation in (None, *NAMES) or isinstance(implementation, gpu.Driver)):
        raise ValueError(f"implementation must be None or one of {NAMES}, got {implementation!r}")


def choose(implementation: str | None, dtype: DTypeLike, head_dim: int, target: Target) -> str:
    check(implementation, dtype, head_dim, target)  # type: ignore[arg-type]
    return implementation or next(n for n in NAMES if not objection(n, dtype, head_dim, target))


def resolve(
    implementation: Implementation, dtype: DTypeLike, head_dim: int, target: Target
) -> Callable[[Inputs, Plan], Answer]:
    if isinstance(implementation, gpu.Driver):
        return implementation
    name = choose(implementation, dtype, head_dim, target)
    if name == "xla":
        return xla.run
    if implementation is None and name not in _warned and not selftest_record(name).exists():
        _warned.add(name)
        warnings.warn(
            f"anchor-jax picked its {name} kernels, which have not yet been checked on this GPU. "
            f"Run `anchor-jax selftest` once, or pass implementation={name!r}.",
            stacklevel=1,
        )
    return driver(name)


def selftest_record(name: str) -> Path:
    """The file that `selftest` leaves when a backend has passed on this kind of device."""
    try:
        version = importlib.metadata.version("anchor-jax")
    except importlib.metadata.PackageNotFoundError:
        version = "checkout"
    kind = re.sub(r"\W+", "-", jax.extend.backend.get_default_device().device_kind)
    return cache_dir() / "selftest" / f"{name}-{version}-{kind}-jax{jax.__version__}"
