"""The backends that are packages of `pallas_kernels`."""

import dataclasses
import importlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from anchor_jax.backends import toolchain
from anchor_jax.backends.driver import Driver
from anchor_jax.backends.interface import Backend, Shape
from anchor_jax.backends.target import Target
from anchor_jax.backends.tasks import Attend, Attended, Backward, FewRows, Gradients, Plan, Select
from anchor_jax.core.online_softmax import Softmax
from anchor_jax.core.scoring import Scoring


@dataclasses.dataclass(frozen=True)
class Pallas(Backend):
    """A package by name. `configured` imports it, and returns the `Driver` that does the work.

    So nothing imports Mosaic, which is slow, until a call needs the kernels.
    """

    package: str  # "hopper" or "ampere".
    head_sizes: tuple[int, ...]
    uses_wgmma: bool = False
    has_gradient_kernels: bool = False
    has_kernels = True

    def objection(self, dtype: DTypeLike, head_dim: int, target: Target | None) -> str | None:
        if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
            return f"takes bfloat16 or float16, got {jnp.dtype(dtype).name}"
        if head_dim not in self.head_sizes:
            return f"takes head sizes {self.head_sizes}, got {head_dim}"
        if target is None:
            return None
        if target.major is None:
            return f"needs an NVIDIA GPU, and this call is compiled for {target.platform}"
        if self.uses_wgmma and target.major != 9:
            return "needs a Hopper GPU (compute capability 9), such as an H100"
        if target.major < 8:
            return f"needs compute capability 8 or more, got {target.major}"
        if self.uses_wgmma and (version := toolchain.miscompiles_wgmma()):
            return f"{toolchain.NEEDS_NEWER}: ptxas {version} miscompiles kernels of its kind"
        return None

    def candidates(self, shape: Shape, target: Target) -> Sequence[tuple[int, ...]]:
        return self.configured(target).options.tilings(shape.head_dim, shape.step, shape.keys)

    def configured(self, target: Target | None = None, **options: object) -> Driver:
        kernels = importlib.import_module(f"anchor_jax.pallas_kernels.{self.package}")
        major = (target and target.major) or Target.of("cuda").major
        return Driver(kernels, kernels.Options(major=major, **options))

    def select(self, task: Select, plan: Plan) -> jax.Array:
        return self.configured().select(task, plan)

    def attend(self, task: Attend, plan: Plan) -> Attended:
        return self.configured().attend(task, plan)

    def gradients(self, task: Backward, plan: Plan) -> Gradients:
        return self.configured().gradients(task, plan)

    def attend_few(self, task: FewRows, scoring: Scoring) -> Softmax:
        return self.configured().attend_few(task, scoring)
