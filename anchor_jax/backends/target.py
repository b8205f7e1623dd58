"""What a call is being compiled for."""

import contextlib
import dataclasses
import re
from collections.abc import Hashable
from typing import Protocol, TypeGuard

import jax
import jax.extend.backend


class Gpu(Hashable, Protocol):
    """What we read of one of JAX's CUDA devices."""

    @property
    def device_kind(self) -> str: ...
    @property
    def compute_capability(self) -> str: ...
    @property
    def local_hardware_id(self) -> int | None: ...


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    major: int | None = None  # Of the CUDA compute capability.
    gpu: Gpu | None = None  # A device of that kind that this process can run on, if it has one.

    @classmethod
    def of(cls, platform: str, device: object = None) -> "Target":
        """For `device`, which may be abstract; or else the mesh's, or the default, as in Pallas."""
        if platform != "cuda":
            return cls(platform)
        local = _local_gpus()
        default = jax.extend.backend.get_default_device()
        # The arrays may be on a GPU though the default device is none.
        hints = (device, jax.sharding.get_abstract_mesh().abstract_device, default, *local)
        gpus = [x for x in hints if _is_gpu(x)]
        if not gpus:
            return cls(platform, 9)  # With no GPU to ask, Mosaic compiles for Hopper.
        kind = gpus[0].device_kind
        real = [x for x in gpus if _is_real(x) and x.device_kind == kind]
        if not real:
            return cls(platform, 9 if re.search(r"\bG?H[128]00\b", kind) else 8)
        major = int(real[0].compute_capability.split(".")[0])
        # Another process's GPU is checked through one of ours of its kind.
        return cls(platform, major, next((x for x in real if x in local), None))

    @classmethod
    def here(cls) -> "Target":
        client = jax.devices()[0].client
        return cls.of("cuda" if "cuda" in client.platform_version.lower() else client.platform)

    def told_to_mosaic(self) -> contextlib.AbstractContextManager[object]:
        """Mosaic emits Hopper's code unless its default or abstract device has a capability."""
        if self.gpu is not None:
            return jax.default_device(self.gpu)
        mesh = jax.sharding.get_abstract_mesh()
        if self.major != 8 or mesh.abstract_device is None:
            return contextlib.nullcontext()
        device = _Ampere(**dataclasses.asdict(mesh.abstract_device))
        return jax.sharding.use_abstract_mesh(mesh.update(abstract_device=device))


def _is_gpu(device: object) -> TypeGuard[Gpu | jax.sharding.AbstractDevice]:
    if isinstance(device, jax.sharding.AbstractDevice):
        return device.platform != "cpu"
    return _is_real(device)


def _is_real(device: object) -> TypeGuard[Gpu]:
    return hasattr(device, "compute_capability")


def _local_gpus() -> list[Gpu]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


class _Ampere(jax.sharding.AbstractDevice):
    compute_capability = "8.0"
