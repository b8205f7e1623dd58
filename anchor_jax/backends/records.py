"""What has been found out on a GPU: verdicts, and the sweep's winners.

Each is a small JSON file in the folder of the toolchain's fingerprint, so none outlives a change of
device, driver, compiler or kernels. One that cannot be read or written is simply not there.
"""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from anchor_jax.backends import toolchain
from anchor_jax.backends.interface import Shape
from anchor_jax.backends.target import Gpu
from anchor_jax.system import files
from anchor_jax.system.paths import cache_dir

_VERSION = 1


class Records:
    """Of one backend on one GPU."""

    def __init__(self, gpu: Gpu, backend: str) -> None:
        self.name = f"{toolchain.fingerprint(gpu)}/{backend}"  # The same on hosts that are alike.
        self.folder = cache_dir() / "gpus" / self.name

    def failure(self) -> str | None:
        """One failure holds for every dtype and head size, until a selftest passes."""
        return self._read("failed").get("reason")

    def record_failure(self, reason: str) -> None:
        # The passes go too, so that they cannot count again if this record is lost.
        with contextlib.suppress(OSError):
            for path in self.folder.glob("passed-*.json"):
                path.unlink(missing_ok=True)
        self._write("failed", reason=reason)

    def forget_failure(self) -> None:
        with contextlib.suppress(OSError):
            self._path("failed").unlink()

    def has_passed(self, dtype: DTypeLike, head_dim: int) -> bool:
        return bool(self._read(_passed(dtype, head_dim)))

    def record_pass(self, dtype: DTypeLike, head_dim: int) -> None:
        self._write(_passed(dtype, head_dim))

    def tiling(self, shape: Shape) -> tuple[int, ...] | None:
        """The winner for this dtype, head size and step, at the nearest swept length within 2x."""
        found = [self._read(path.stem) for path in self.folder.glob(f"{_winner(shape)}-*.json")]
        by_distance = [(abs(math.log(x["keys"] / shape.keys)), x["tiling"]) for x in found if x]
        distance, tiling = min(by_distance, default=(math.inf, ()))
        return tuple(tiling) if distance <= math.log(2) else None

    def record_tiling(self, shape: Shape, tiling: tuple[int, ...]) -> None:
        self._write(f"{_winner(shape)}-{shape.keys}", keys=shape.keys, tiling=tiling)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.json"

    def _read(self, name: str) -> dict[str, Any]:
        try:
            record = json.loads(self._path(name).read_bytes())
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) and record.get("version") == _VERSION else {}

    def _write(self, name: str, **fields: object) -> None:
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            files.write_atomically(
                self._path(name), json.dumps({"version": _VERSION, **fields}).encode()
            )


def _passed(dtype: DTypeLike, head_dim: int) -> str:
    return f"passed-{jnp.dtype(dtype).name}-{head_dim}"


def _winner(shape: Shape) -> str:
    return f"tiling-{jnp.dtype(shape.dtype).name}-{shape.head_dim}-{shape.step}"
