"""Timing, memory, and finding the setting that gives a density."""

import contextlib
import copy
import dataclasses
import json
import math
import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp

from anchor_jax.bench.rows import Row
from anchor_jax.core.geometry import ceil_div
from anchor_jax.models.runtime.compiling import ModelJit
from anchor_jax.selection.config import AnchorConfig, at_nats
from anchor_jax.system import progress

_LONG_SECONDS = 15
_BURST_SECONDS = 0.1

type Timer = Callable[[], float]  # Runs something once, and returns its seconds.


class Program[Result]:
    """A compiled function with its arguments. Calling it is a `Timer`.

    If a run takes over `hang_seconds`, the process ends: nothing else stops a kernel that hangs.
    """

    def __init__(
        self, function: Callable[..., Result], *arguments: object, hang_seconds: float | None = None
    ) -> None:
        self._arguments = jax.block_until_ready(jax.device_put(arguments))
        jitted = function if isinstance(function, ModelJit) else jax.jit(function)
        self._compiled = jitted.lower(*arguments).compile()
        self._hang_seconds = hang_seconds

    def on(self, *arguments: object) -> Self:
        """With other arrays of the same types."""
        other = copy.copy(self)
        other._arguments = jax.block_until_ready(arguments)
        return other

    def result(self) -> Result:
        with _ending_after(self._hang_seconds):
            return jax.block_until_ready(self._compiled(*self._arguments))

    def __call__(self) -> float:
        seconds = self._mean_of(1)
        if jax.default_backend() == "cpu" or seconds >= _BURST_SECONDS:
            return seconds
        # A short program alone would mostly time the host, and a GPU at its idle clock.
        return self._mean_of(math.ceil(_BURST_SECONDS / seconds))

    def _mean_of(self, runs: int) -> float:
        with _ending_after(self._hang_seconds):
            clock = progress.Stopwatch()
            for _ in range(runs - 1):
                self._compiled(*self._arguments)  # A GPU takes them in order.
            jax.block_until_ready(self._compiled(*self._arguments))
            return clock.seconds / runs

    def memory(self) -> Row:
        return memory_of(self._compiled)


@contextlib.contextmanager
def _ending_after(seconds: float | None) -> Iterator[None]:
    def end() -> None:
        progress.note(f"anchor-jax: error: a kernel hung for {seconds:g} s")
        os._exit(1)  # A clean exit would wait for the GPU.

    timer = threading.Timer(seconds or threading.TIMEOUT_MAX, end)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def torch_timer(python: str, *arguments: object) -> Iterator[Timer]:
    """A function of `torch_baseline.py`, by its name and arguments, in another Python."""
    script = Path(__file__).with_name("torch_baseline.py")
    command = [python, "-I", str(script), *map(str, arguments)]
    pipe = subprocess.PIPE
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


def by_transformers(python: str, script: str, job: object) -> Any:
    """What a `script` of this folder prints for a `job`, in another Python. Both are JSON."""
    command = [python, "-I", str(Path(__file__).with_name(script))]
    done = subprocess.run(
        command, input=json.dumps(job), capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"it ended with {done.returncode}"
        raise ValueError(f"--torch-python {python} could not run transformers: {reason}")
    return json.loads(done.stdout.splitlines()[-1])


def memory_of(compiled: jax.stages.Compiled) -> Row:
    """From the compiler's buffer assignment."""
    sizes = compiled.memory_analysis()
    assert sizes is not None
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


def bandwidth(size: int, repeats: int) -> float:
    """The device's bytes a second: the better of summing and of rewriting `size` bytes."""
    array = jax.random.bits(jax.random.key(0), (ceil_div(size, 4 * 4096), 4096), jnp.uint32)
    programs: dict[str, Timer] = {
        "sum": Program(lambda x: x.sum(1), array),
        "rewrite": Program(jnp.invert, array),
    }
    seconds = medians(programs, repeats)
    return array.nbytes / min(seconds["sum"], seconds["rewrite"] / 2)


def speedups(seconds: float, baselines: dict[str, float], density: float | None = None) -> Row:
    """Against the fastest baseline. The share of the limit only means something for the op."""
    fastest = min(baselines, key=lambda name: baselines[name])
    speedup = baselines[fastest] / seconds
    row: Row = {
        "seconds": seconds,
        "baseline_seconds": baselines,
        "baseline": fastest,
        "speedup": speedup,
    }
    if density is not None:
        row["share_of_limit"] = speedup * density
    return row


def setting_for(
    density: float, config: AnchorConfig, density_of: Callable[[AnchorConfig], float]
) -> AnchorConfig:
    """Bisects the config's theta or budget for `density`, to within 1% if it can."""
    if density == 1 and config.budget is None:
        return dataclasses.replace(config, theta=math.inf)
    low, high = (-8.0, 24.0) if config.budget is None else (0.0, 16.0)
    return at_nats(config, search(density, low, high, lambda x: density_of(at_nats(config, x))))


def search(
    density: float,
    sparse: float,
    dense: float,
    reach: Callable[[float], float],
    tolerance: float = 0.01,
) -> float:
    """The number between `sparse` and `dense` at which `reach` gives `density`."""
    for _ in range(14):
        middle = (sparse + dense) / 2
        reached = reach(middle)
        if abs(reached / density - 1) < tolerance:
            return middle
        if reached < density:
            sparse = middle
        else:
            dense = middle
    progress.note(f"Density {density} is out of reach here; the nearest is {reached:.3f}.")
    return middle
