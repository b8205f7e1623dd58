"""A backend that has a set of GPU kernels, ready for one target."""

import dataclasses
from types import ModuleType
from typing import Any

from anchor_jax.backends.interface import Backend


@dataclasses.dataclass(frozen=True)
class WithKernels(Backend):
    """`kernels` is a package of `pallas_kernels`, and `options` one of its `Options`."""

    kernels: ModuleType
    options: Any
    has_kernels = True

    @property
    def has_callbacks(self) -> bool:  # type: ignore[override]
        return self.options.interpret
