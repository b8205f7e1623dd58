"""The backends by name."""

from anchor_jax.backends.interface import Backend
from anchor_jax.backends.pallas import Pallas
from anchor_jax.backends.xla import Xla

# Best first. The last serves every call.
BACKENDS: dict[str, Backend] = {
    "mosaic": Pallas("hopper", (64, 96, 128, 256), uses_wgmma=True, has_gradient_kernels=True),
    "mosaic_mma": Pallas("ampere", (16, 32, 64, 96, 128, 256)),
    "xla": Xla(),
}


def named(name: str) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"implementation must be None or one of {tuple(BACKENDS)}, got {name!r}")
    return BACKENDS[name]
