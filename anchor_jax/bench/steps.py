"""Measurements that each run in a process of their own, and the log of their results."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anchor_jax.bench.op import Case
from anchor_jax.system import processes

# The JSON that a step's process printed: a benchmark's `results`, each a `Row`, or a check's
# `worst_error`. It has an `error` unless the step succeeded.
type Result = dict[str, Any]

_VERSION = 2


@dataclasses.dataclass(frozen=True)
class Step:
    title: str
    backend: str
    run: Callable[[float], Result]  # Within that many seconds.
    most_seconds: float
    target: str = ""  # On an H100.

    @property
    def name(self) -> str:
        return f"{self.title} ({self.backend})"


def bench(backend: str, *flags: str, **env: str) -> Callable[[float], Result]:
    """A `Step.run` that is `anchor-jax bench` with these flags."""
    arguments = ["anchor_jax", "bench", f"--implementation={backend}", *flags, "--json"]
    return lambda seconds: processes.run_json(arguments, seconds, env)


def flags_of(case: Case) -> list[str]:
    """For the default config, on inputs that give the case's density."""
    given = {name: x for name, x in dataclasses.asdict(case).items() if x is not None}
    return [*(f"--{name.replace('_', '-')}={x}" for name, x in given.items()), "--fit-inputs"]


class Log:
    """A JSON Lines file that only grows. `results` has each step's latest under this `setup`."""

    def __init__(self, path: Path, setup: dict[str, str]) -> None:
        self._path = path
        self._header = {"version": _VERSION, "setup": setup}
        self.results: dict[str, Result] = {}
        saved = path.read_bytes() if path.exists() else b""
        for line in saved.splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # Cut short, or not ours.
                entry = json.loads(line)
                if all(entry[name] == x for name, x in self._header.items()):
                    self.results[entry["step"]] = entry["result"]
        if saved and not saved.endswith(b"\n"):
            self._append("")

    def add(self, step: Step, result: Result, seconds: float) -> None:
        self.results[step.name] = result
        entry = {"step": step.name, "step_seconds": seconds, "result": result}
        self._append(json.dumps(entry | self._header))

    def _append(self, line: str) -> None:
        # One write, so that another run's lines fall between ours and not within them.
        with self._path.open("ab") as file:
            file.write(f"{line}\n".encode())
