"""Checks each backend against the reference, on synthetic inputs.

As a program, this is the child of `backends/trial.py`: `python -m anchor_jax.testing.selftest JOB`.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax import backends
from anchor_jax.backends import trial
from anchor_jax.backends.driver import Driver
from anchor_jax.core.stripes import Stripes
from anchor_jax.op.attention import anchor_attention, select_stripes
from anchor_jax.selection.config import AnchorConfig
from anchor_jax.system import processes, progress
from anchor_jax.testing import few_rows, verify
from anchor_jax.testing.synthetic import striped_inputs, with_sink

TOKENS = 3000  # Of each case, unless its backend is interpreted.
HANG_SECONDS = 30.0  # For one compiled program on a GPU, which should need under a second.
# The child inherits the user's environment, whose JAX settings say nothing of the kernels.
_USUAL = {
    **dict.fromkeys(
        ("jax_enable_x64", "jax_debug_nans", "jax_debug_infs", "jax_disable_jit"), False
    ),
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_transfer_guard": "allow",
}


class _Case(NamedTuple):
    dtype: str
    head_dim: int
    config: AnchorConfig
    is_ragged: bool  # And continues a prefix.
    is_packed: bool = False  # In segments, with a soft cap.
    sliding_window: int | None = None


_CASES = (
    _Case("bfloat16", 128, AnchorConfig(theta=7.0), False),
    _Case("float16", 64, AnchorConfig(budget=0.1, step=2), True),
    _Case("bfloat16", 64, AnchorConfig(rule="mean", theta=6.0, step=3), True),
    _Case("float16", 128, AnchorConfig(budget=0.1), False),
    _Case("bfloat16", 128, AnchorConfig(), False, is_packed=True),
    _Case("float16", 96, AnchorConfig(), True, sliding_window=300),
    _Case("bfloat16", 256, AnchorConfig(), True),
    _Case("bfloat16", 32, AnchorConfig(), True),
    _Case("float16", 16, AnchorConfig(theta=7.0), False),
)
# An odd step takes the tiling of short prompts, which is checked with weights and without.
_FIRST_USE = (
    _Case("", 0, AnchorConfig(), False),
    _CASES[2],
    _CASES[4],
    _Case("", 0, AnchorConfig(step=3), False),
)
_BACKWARD = (_CASES[0], *_CASES[4:7])
LONG = (65536, 32, 8, 128)  # Tokens, heads, KV heads and head size: those of Llama-3.1-8B.


def run(implementation: str | None, timeout: float) -> Iterator[dict[str, Any]]:
    """A result for each backend that can run here, or for the one named."""
    target = backends.Target.here()
    jobs = []  # The backend, the mode, and whether to check the backward kernels.
    for name in [implementation] if implementation else backends.BACKENDS:
        backend = backends.named(name)
        if (reason := backend.objection(jnp.bfloat16, 128, target)) is None:
            jobs.append((name, "run", False))
            if backend.has_gradient_kernels:
                jobs.append((name, "run", True))
        elif target.platform == "cpu" and _can_interpret(backend):
            jobs.append((name, "interpreted", False))
        else:
            yield {"backend": name, "mode": "skipped", "reason": reason}

    def one(job: tuple[str, str, bool]) -> dict[str, Any]:
        name, mode, backward = job
        result = trial.run(name, target.gpu, timeout, mode=mode, backward=backward)
        return {"backend": name, "mode": mode, "backward": backward, **result}

    with concurrent.futures.ThreadPoolExecutor() as pool:
        yield from pool.map(one, jobs)


def _can_interpret(backend: backends.Backend) -> bool:
    # Before 0.12, Mosaic's interpreter cannot run a wgmma whose left operand is in registers.
    is_new_enough = jax.__version_info__ >= (0, 12) or not getattr(backend, "uses_wgmma", False)
    return backend.has_kernels and is_new_enough


def child(
    backend: str,
    gpu: int | None,
    mode: str = "run",
    only: tuple[str, int] | None = None,
    backward: bool = False,
) -> dict[str, object]:
    """The result, whose fields `trial.py` reads. `only` is one dtype and head size to check."""
    for name, value in _USUAL.items():
        jax.config.update(name, value)
    if gpu is not None:
        _start_on(gpu)
    progress.note(trial.STARTED)
    is_on_gpu = gpu is not None and backends.named(backend).has_kernels
    watch = _Watch(HANG_SECONDS if is_on_gpu else threading.TIMEOUT_MAX)
    clock = progress.Stopwatch()
    errors = []
    place = ""
    cases = _cases(backend, mode, only, backward)
    try:
        for number, case in enumerate(cases):
            place = f"{case.dtype}, head size {case.head_dim}, {case.config}"
            errors.append(_check(number, case, backend, mode, watch, backward))
            if not backward:
                place = f"{case.dtype}, head size {case.head_dim}, decoding"
                errors[-1] = max(errors[-1], _check_decoding(case, backend, mode, watch))
        if is_on_gpu and only is None and not backward:
            place = f"the default config at {LONG[0]:,} tokens"
            errors.append(check_long(backend, *LONG, watch=watch))
    except Exception as error:
        result: dict[str, object] = {"error": f"{place}: {str(error)[:500] or repr(error)}"}
        if isinstance(error, MemoryError) or trial.NO_ROOM.search(str(error)):
            return result
        has_run = watch.is_running or isinstance(error, verify.MismatchError)
        return result | {"failed": "running" if has_run else "compiling"}
    return {
        "cases": len(errors),
        "worst_error": max(errors),
        "seconds": clock.seconds,
        "checked": sorted({case[:2] for case in cases}),
    }


def check_long(
    backend: backends.Implementation,
    length: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    *,
    watch: verify.Watch,
) -> float:
    """What users run: the default config, in one call. Only samples are held to the reference."""
    arrays = striped_inputs(0, (1, length, heads, head_dim), kv_heads, jnp.bfloat16)
    arrays = with_sink(*arrays, 16.0)

    def both(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[jax.Array, Stripes]:
        stripes = select_stripes(query, key, implementation=backend)
        return anchor_attention(query, key, value, implementation=backend), stripes

    compiled = jax.jit(both).lower(*arrays).compile()
    with watch():
        out, stripes = jax.block_until_ready(compiled(*arrays))
    return verify.verify_samples(arrays, out, stripes, AnchorConfig())


def _start_on(gpu: int) -> None:
    jax.config.update("jax_cuda_visible_devices", str(gpu))
    if backends.Target.here().gpu is None:
        raise RuntimeError("a second process cannot use the GPU")
    jnp.ones(1).block_until_ready()


def _cases(backend: str, mode: str, only: tuple[str, int] | None, backward: bool) -> list[_Case]:
    if only is not None:
        cases = list(_BACKWARD[:2] if backward else _FIRST_USE)
        return [case._replace(dtype=only[0], head_dim=only[1]) for case in cases]
    if backward:
        return list(_BACKWARD)
    fits = functools.partial(backends.named(backend).objection, target=None)
    if fits(jnp.float32, 64) is None:
        return [x if i % 2 else x._replace(dtype="float32") for i, x in enumerate(_CASES[:4])]
    cases = [case for case in _CASES if fits(case.dtype, case.head_dim) is None]
    return cases[:2] if mode == "interpreted" else cases


def _check(
    seed: int, case: _Case, backend: str, mode: str, watch: verify.Watch, backward: bool
) -> float:
    is_interpreted = mode == "interpreted"
    length, heads, kv_heads = (900, 1, 1) if is_interpreted else (TOKENS, 4, 2)
    target = backends.Target.here()
    implementation = backends.named(backend).configured(target, interpret=is_interpreted)
    if isinstance(implementation, Driver):  # With several launches, as a long prompt has.
        implementation = dataclasses.replace(implementation, groups_per_launch=3)
    shape = (1 + case.is_ragged, length, heads, case.head_dim)
    query, key, value = striped_inputs(seed, shape, kv_heads, case.dtype, case.config.step)
    where: dict[str, Any] = {"gradients": backward, "local_window_size": case.sliding_window}
    if case.is_ragged:
        offset = length // 2 + 1
        query = query[:, offset:]
        where |= {"q_offset": [offset, 3], "key_value_seq_lengths": [length, 200]}
    if case.is_packed:
        ids = np.tile(np.digitize(np.arange(length), (77, length - 200)), (shape[0], 1))
        where |= {"segment_ids": ids, "logits_soft_cap": 20.0}
    return verify.verify(query, key, value, case.config, implementation, watch=watch, **where).error


def _check_decoding(case: _Case, backend: str, mode: str, watch: verify.Watch) -> float:
    """One row, or a follow-up, on a batch whose second sequence leaves some splits empty."""
    is_interpreted = mode == "interpreted"
    rows = 40 if case.is_ragged or case.is_packed else 1
    length, heads, kv_heads = (400, 2, 1) if is_interpreted else (TOKENS, 8, 2)
    spans = ((length - rows - 9, length - 9), (3, 3 + min(rows, 7)))
    problem = few_rows.Problem(
        *(case.dtype, case.head_dim, rows, spans, heads, kv_heads, length),
        cuts=(77, length - 30) if case.is_packed else (),
        window=case.sliding_window,
        cap=20.0 if case.is_packed else None,
        has_sink_logits=case.is_packed,
    )
    target = backends.Target.here()
    return problem.verify(
        backends.named(backend).configured(target, interpret=is_interpreted), watch
    )


@dataclasses.dataclass
class _Watch:
    """Only the run is timed, so a slow compile is never taken for a hang."""

    seconds: float
    is_running: bool = False  # Stays true if the run raises.

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        hung = {"error": f"a kernel hung for {self.seconds:g} s", "failed": "running"}
        timer = threading.Timer(self.seconds, _finish, [hung])
        self.is_running = True
        timer.start()
        yield
        timer.cancel()
        self.is_running = False


def _finish(result: dict[str, object]) -> None:
    print(f"\n{json.dumps(result)}", flush=True)
    os._exit(0)  # A clean exit would wait for a GPU that may never answer.


def main() -> None:
    processes.make_room_for_interpreter()
    _finish(child(**json.loads(sys.argv[1])))


if __name__ == "__main__":
    main()
