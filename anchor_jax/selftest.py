"""Checks each backend against the reference, on synthetic inputs.

As a program, this is the child process: `python -m anchor_jax.selftest NAME run|interpreted`.
"""

import concurrent.futures
import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from anchor_jax import backends, processes, progress
from anchor_jax.config import AnchorConfig
from anchor_jax.synthetic import striped_inputs
from anchor_jax.verify import MismatchError, verify

# Dtype, head size, setting, and whether the batch is ragged and continues a prefix.
_CASES = (
    (jnp.bfloat16, 128, AnchorConfig(theta=7.0), False),
    (jnp.float16, 64, AnchorConfig(budget=0.1, step=2), True),
    (jnp.bfloat16, 64, AnchorConfig(rule="mean", theta=6.0, step=3), True),
    (jnp.float16, 128, AnchorConfig(budget=0.1), False),
)


def run(implementation: str | None, timeout: float) -> Iterator[dict[str, Any]]:
    """A result for each backend that can run here, or for the one named."""
    target, jobs = backends.Target.here(), []
    for name in [implementation] if implementation else backends.NAMES:
        reason = backends.objection(name, jnp.bfloat16, 128, target)
        if reason is None:
            jobs.append((name, "run"))
        elif target.platform == "cpu" and _can_interpret(name):
            jobs.append((name, "interpreted"))
        else:
            yield {"backend": name, "mode": "skipped", "reason": reason}

    def one(job: tuple[str, str]) -> dict[str, Any]:
        result = processes.run_json([__name__, *job], timeout)
        if job[1] == "run":
            _record(job[0], passed="error" not in result)
        return {"backend": job[0], "mode": job[1], **result}

    with concurrent.futures.ThreadPoolExecutor() as pool:
        yield from pool.map(one, jobs)


def _can_interpret(name: str) -> bool:
    # Before 0.12, Mosaic's interpreter cannot run a wgmma whose left operand is in registers.
    is_new_enough = name != "mosaic" or jax.__version_info__ >= (0, 12)
    return is_new_enough and backends.objection(name, jnp.bfloat16, 128) is None


def _record(name: str, passed: bool) -> None:
    record = backends.selftest_record(name)
    with contextlib.suppress(OSError):  # All that a read-only home costs is a warning.
        record.unlink(missing_ok=True)
        if passed:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()


def _check(name: str, interpreted: bool) -> dict[str, Any]:
    clock, errors = progress.Stopwatch(), []
    implementation: Any = "xla"
    if name != "xla":  # With several launches, as a long prompt has.
        driver = backends.driver(name, interpret=interpreted)
        implementation = dataclasses.replace(driver, groups_per_launch=3)
    length, heads, kv_heads = (900, 1, 1) if interpreted else (3000, 4, 2)
    for number, (dtype, head_dim, config, ragged) in enumerate(_CASES[: 2 if interpreted else 4]):
        dtype = jnp.float32 if name == "xla" and number % 2 == 0 else dtype
        shape = (1 + ragged, length, heads, head_dim)
        query, key, value = striped_inputs(number, shape, kv_heads, dtype, config.step)
        where: dict[str, Any] = {}
        if ragged:
            offset = length // 2 + 1
            query = query[:, offset:]
            where = {"q_offset": [offset, 3], "key_value_seq_lengths": [length, 200]}
        try:
            errors.append(verify(query, key, value, config, implementation, **where).error)
        except MismatchError as error:
            return {"error": f"{query.dtype}, head size {head_dim}, {config}: {error}"}
    return {"cases": len(errors), "worst_error": max(errors), "seconds": clock.seconds}


if __name__ == "__main__":
    processes.make_room_for_interpreter()
    print(json.dumps(_check(sys.argv[1], sys.argv[2] == "interpreted")))
