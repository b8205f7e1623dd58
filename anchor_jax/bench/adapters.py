"""The time and memory of an adapter step: ours, and that of transformers with peft.

A step is the loss of one sequence and its gradient, for new adapters on every projection. Neither
side runs an optimizer.
"""

import resource
import sys
from typing import NotRequired, TypedDict

import jax
import numpy as np

from anchor_jax.bench import measure
from anchor_jax.models import Llama
from anchor_jax.models.runtime.compiling import ModelJit
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.system import memory, progress
from anchor_jax.tuning import merge, split

RANK = 8
_SPARE_BYTES = 2**30  # Of the free memory, which transformers must leave.
# Its settings, fastest first. It recomputes every nth layer in the backward pass, or none for 0.
_CHECKPOINTING = {
    0: "no checkpointing",
    2: "every second layer checkpointed",
    1: "all checkpointed",
}


class Step(TypedDict):
    seconds: float
    loss: float
    process_bytes: NotRequired[int]  # The most that its process held, if it ran on a CPU.


class Result(Step):
    tokens: int
    temporary_bytes: int  # As compiled.
    transformers: dict[str, Step | None]  # By setting. None did not fit in the free memory.
    speedup_over_transformers: NotRequired[float]  # At its fastest setting.


@ModelJit
def step(frozen: Llama, adapters: Weights, tokens: jax.Array) -> tuple[jax.Array, Weights]:
    """The loss of `tokens` [B, T], and its gradient."""
    return jax.value_and_grad(lambda x: merge(x, frozen).loss(tokens))(adapters)


def by_transformers(
    python: str, name: str, dtype: str, tokens: np.ndarray, repeats: int
) -> dict[str, Step | None]:
    """Call this before our model is loaded, so that transformers has all the memory."""
    job = {
        "name": name,
        "dtype": dtype,
        "rank": RANK,
        "tokens": tokens.tolist(),
        "repeats": repeats,
    }
    found: dict[str, Step | None] = {}
    for every, setting in _CHECKPOINTING.items():
        if every > 1 and any(found.values()):  # It would be neither the fastest nor the smallest.
            continue
        most_bytes = memory.free_bytes(jax.devices()[0]) - _SPARE_BYTES
        own = job | {"recomputes_every": every, "most_bytes": most_bytes}
        with progress.stage(f"Timing transformers, {setting}"):
            found[setting] = measure.by_transformers(python, "torch_adapters.py", own)
    return found


def run(model: Llama, tokens: np.ndarray, repeats: int, theirs: dict[str, Step | None]) -> Result:
    """Our step on `tokens` [T], beside what `by_transformers` found."""
    adapters, frozen = split(model, rank=RANK)
    with progress.stage("Compiling"):
        program = measure.Program(step, frozen, adapters, tokens[None])
    losses = []

    def once() -> float:
        clock = progress.Stopwatch()
        loss, gradient = program.result()
        seconds = clock.seconds
        if not all(np.isfinite(np.asarray(x)).all() for x in (loss, *gradient.values())):
            raise FloatingPointError("the loss or its gradient is not finite, so it gets no figure")
        losses.append(float(loss))
        return seconds

    seconds = measure.medians({"ours": once}, repeats)["ours"]
    result = Result(
        tokens=len(tokens),
        seconds=seconds,
        loss=losses[-1],
        temporary_bytes=program.memory()["temporary_bytes"],
        transformers=theirs,
    )
    if jax.default_backend() == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        result["process_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if fitting := [x["seconds"] for x in theirs.values() if x is not None]:
        result["speedup_over_transformers"] = min(fitting) / seconds
    return result


def table(result: Result) -> list[list[str]]:
    def cells(found: Step | None) -> list[str]:
        if found is None:
            return ["does not fit", "", "", ""]
        held = f"{found['process_bytes'] / 1e9:.1f} GB" if "process_bytes" in found else ""
        ratio = found["seconds"] / result["seconds"]
        return [f"{found['seconds']:.1f} s", f"{ratio:.2f}x", f"{found['loss']:.4f}", held]

    title = f"adapter step, {result['tokens']:,} tokens"
    return [
        [title, "time", "over ours", "loss", "process", "temporaries"],
        ["anchor-jax", *cells(result), f"{result['temporary_bytes'] / 1e9:.2f} GB"],
        *([f"transformers, {name}", *cells(x), ""] for name, x in result["transformers"].items()),
    ]
