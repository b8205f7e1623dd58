"""Timing, memory, and finding the setting that gives a density."""

import contextlib
import dataclasses
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from anchor_jax.models.runtime.compiling import ModelJit
from anchor_jax.selection.config import AnchorConfig, at_nats
from anchor_jax.system import progress

_LONG_SECONDS = 15

type Timer = Callable[[], float]  # Runs something once, and returns its seconds.


class Program:
    """A compiled function with its arguments. Calling it is a `Timer`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._arguments = jax.block_until_ready(jax.device_put(arguments))
        jitted = function if isinstance(function, ModelJit) else jax.jit(function)
        self._compiled = jitted.lower(*arguments).compile()

    def result(self) -> Any:
        return jax.block_until_ready(self._compiled(*self._arguments))

    def __call__(self) -> float:
        clock = progress.Stopwatch()
        self.result()
        return clock.seconds

    def memory(self) -> dict[str, int]:
        return memory_of(self._compiled)


@contextlib.contextmanager
def torch_timer(python: str, *arguments: object) -> Iterator[Timer]:
    """A function of `torch_baseline.py`, by its name and arguments, in another Python."""
    script, pipe = Path(__file__).with_name("torch_baseline.py"), subprocess.PIPE
    command = [python, "-I", str(script), *map(str, arguments)]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, bufsize=0) as child,
    ):

        def once() -> float:
            assert child.stdin and child.stdout
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(b"\n")
            if line := child.stdout.readline():
                return float(line)
            errors.seek(0)
            reason = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ValueError(f"--torch-python {python} could not run PyTorch: {reason}")

        yield once


def memory_of(compiled: jax.stages.Compiled) -> dict[str, int]:
    """From the compiler's buffer assignment."""
    sizes: Any = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    temporary = sizes.temp_size_in_bytes
    return {"peak_bytes": held + temporary, "temporary_bytes": temporary}


def medians(timers: dict[str, Timer], repeats: int) -> dict[str, float]:
    """Takes turns, so that a machine whose speed drifts slows all alike.

    A first run only warms up, unless it is so long that warming up is lost in it.
    """
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    for turn in progress.bar(range(1 + repeats), "Timing"):
        for name, timer in timers.items():
            if len(seconds[name]) == repeats:
                continue
            taken = timer()
            if turn or taken > _LONG_SECONDS:
                seconds[name].append(taken)
            if jax.default_backend() == "cpu":
                time.sleep(min(taken, 0.2))  # A thread pool spins after its work.
    return {name: statistics.median(times) for name, times in seconds.items()}


def speedups(
    seconds: float, baselines: dict[str, float], density: float | None = None
) -> dict[str, Any]:
    """Against the fastest baseline. The share of the limit only means something for the op."""
    fastest = min(baselines, key=lambda name: baselines[name])
    speedup = baselines[fastest] / seconds
    row = {
        "seconds": seconds,
        "baseline_seconds": baselines,
        "baseline": fastest,
        "speedup": speedup,
    }
    return row if density is None else row | {"share_of_limit": speedup * density}


def setting_for(
    density: float, config: AnchorConfig, density_of: Callable[[AnchorConfig], float]
) -> AnchorConfig:
    """Bisects the config's theta or budget for `density`, to within 1% if it can."""
    if density == 1 and config.budget is None:
        return dataclasses.replace(config, theta=math.inf)
    low, high = (-8.0, 24.0) if config.budget is None else (0.0, 16.0)
    return at_nats(config, search(density, low, high, lambda x: density_of(at_nats(config, x))))


def search(density: float, sparse: float, dense: float, reach: Callable[[float], float]) -> float:
    """The number between `sparse` and `dense` at which `reach` gives `density`, to within 1%."""
    for _ in range(14):
        middle = (sparse + dense) / 2
        reached = reach(middle)
        if abs(reached / density - 1) < 0.01:
            return middle
        sparse, dense = (middle, dense) if reached < density else (sparse, middle)
    progress.note(f"Density {density} is out of reach here; the nearest is {reached:.3f}.")
    return middle
