"""All that a turn on a GPU should measure, most valuable first, since the turn may be short."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from anchor_jax import backends
from anchor_jax.backends import trial
from anchor_jax.bench import op, steps, summary, sweep
from anchor_jax.bench.op import Case
from anchor_jax.bench.random_weights import RANDOM_8B
from anchor_jax.bench.steps import Log, Result, Step
from anchor_jax.bench.summary import Summary
from anchor_jax.selection.config import AnchorConfig
from anchor_jax.system import files, progress

SECONDS = 560  # With Python's start, under ten minutes.
_LEAST_SECONDS = 20  # No step ends sooner.
_HEADLINE = op.GPU_CASES[0]
_SHORT = Case(8192, 0.35)
# Speedups over cuDNN. The first three come before the whole model.
_TARGETS = {
    _HEADLINE: "7x",
    Case(131072, 0.22): "3.8x",
    _SHORT: "1.5x",
    Case(131072, 0.05): "11x",
    Case(32768, 0.25): "2.8x",
    Case(131072, 1): "0.85x",
    Case(8192, 1): "0.85x",
}


def run(folder: Path, implementation: str | None, dtype: np.dtype, seconds: float) -> Summary:
    """Goes on from what `folder` holds. After each step, both of its files are up to date."""
    clock = progress.Stopwatch()
    candidates, notes = _candidates(implementation, dtype)
    setup = summary.setup()
    folder.mkdir(parents=True, exist_ok=True)
    log = Log(folder / "results.jsonl", setup)
    # What failed in an earlier run gets another try, but last, or it might use up every run.
    to_retry = {name for name, result in log.results.items() if "error" in result}
    while True:
        planned = plan(candidates, dtype, log.results)
        so_far = Summary(setup, dtype.name, planned, log.results, notes)
        files.write_atomically(folder / "results.md", so_far.markdown().encode())
        waiting = [*so_far.not_run, *(step for step in planned if step.name in to_retry)]
        left = seconds - clock.seconds
        if not waiting or left < _LEAST_SECONDS:
            return so_far
        step = waiting[0]
        own_clock = progress.Stopwatch()
        with progress.stage(step.name):
            result = step.run(min(step.most_seconds, left))
        if "error" in result and clock.seconds >= seconds:
            return so_far  # The run's time was up, which says nothing of the step.
        log.add(step, result, own_clock.seconds)
        to_retry.discard(step.name)
        progress.note(f"  {summary.outcome(result)}")


def plan(candidates: Sequence[str], dtype: np.dtype, results: Mapping[str, Result]) -> list[Step]:
    """The steps in order, if those that have no result yet succeed.

    A backend is left for the next if its headline fails, which checks itself, or if the op's first
    check would refuse it. If all are left, the first that had a right headline serves after all.
    """
    if backends.Target.here().platform == "cpu":
        return [_op(candidates[0], case) for case in op.CPU_CASES]
    tried: list[Step] = []
    timed: list[str] = []
    for backend in candidates:
        headline = _op(backend, _HEADLINE)
        tried.append(headline)
        if "error" in results.get(headline.name, {}):
            continue
        timed.append(backend)
        check = _check("First check", backend, only=(dtype.name, _HEADLINE.head_dim))
        tried.append(check)
        if "failed" not in results.get(check.name, {}):
            return [*tried, *_after_headline(backend, dtype)]
    if timed:
        return [*tried, *_after_headline(timed[0], dtype)]
    return [*tried, *(_check("Self-test", backend) for backend in candidates)]


def _after_headline(backend: str, dtype: np.dtype) -> list[Step]:
    _, *ops = (_op(backend, case) for case in _TARGETS)  # The first is the headline.
    length = f"--tokens={_HEADLINE.tokens}"
    decoding = Step(
        f"A decoded token, 8B model, {_HEADLINE.tokens:,} tokens",
        backend,
        _with_8b(backend, "--decode", length),
        most_seconds=180,
        target="1.3x or less",
    )
    prefill = Step(
        f"A prefill, 8B model, {_HEADLINE.tokens:,} tokens",
        backend,
        _with_8b(backend, length, f"--density={_HEADLINE.density}", "--fit-inputs", "--repeats=1"),
        most_seconds=420,
        target="2.4x",
    )
    stages = [_stages(backend, case) for case in (_HEADLINE, _SHORT)]
    tilings = sweep.plan(backend, _HEADLINE, dtype, AnchorConfig().step).values()
    return [
        *ops[:2],
        decoding,
        prefill,
        *stages,
        *ops[2:],
        *tilings,
        _check("Self-test", backend),
        *(_gradients(backend) if backends.named(backend).has_gradient_kernels else ()),
    ]


def _stages(backend: str, case: Case) -> Step:
    timing = steps.bench(backend, *steps.flags_of(case))
    return Step(f"Stages, {_describe(case)}", backend, timing, most_seconds=240)


def _gradients(backend: str) -> list[Step]:
    both = steps.bench(backend, *steps.flags_of(_HEADLINE), "--backward")
    title = f"Forward and backward, {_describe(_HEADLINE)}"
    return [
        _check("Self-test, backward", backend, backward=True),
        Step(title, backend, both, most_seconds=240, target="4x"),
    ]


def _op(backend: str, case: Case) -> Step:
    timing = steps.bench(backend, *steps.flags_of(case), "--only=op")
    target = _TARGETS.get(case, "")
    return Step(f"The op, {_describe(case)}", backend, timing, most_seconds=170, target=target)


def _with_8b(backend: str, *flags: str) -> Callable[[float], Result]:
    # Memory that is taken piece by piece may be left with no room for a cache of 16 GiB.
    return steps.bench(
        backend, f"--model={RANDOM_8B}", *flags, XLA_PYTHON_CLIENT_PREALLOCATE="true"
    )


def _check(title: str, backend: str, **job: object) -> Step:
    def checking(seconds: float) -> Result:
        return trial.run(backend, backends.Target.here().gpu, seconds, **job)

    return Step(title, backend, checking, most_seconds=240 if "only" in job else 420)


def _describe(case: Case) -> str:
    return f"{case.tokens:,} tokens, density {case.density}"


def _candidates(implementation: str | None, dtype: np.dtype) -> tuple[list[str], list[str]]:
    """The backends to try, best first, whatever their verdicts; and why others do not fit."""
    target = backends.Target.here()
    if implementation is not None:
        backends.check(implementation, dtype, _HEADLINE.head_dim, target)
        return [implementation], []
    objections = {
        name: backend.objection(dtype, _HEADLINE.head_dim, target)
        for name, backend in backends.BACKENDS.items()
    }
    fitting = [name for name, objection in objections.items() if objection is None]
    with_kernels = [name for name in fitting if backends.named(name).has_kernels]
    notes = [f"`{name}` {x}." for name, x in objections.items() if x and target.platform != "cpu"]
    return with_kernels or fitting, notes
