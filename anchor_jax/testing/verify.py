"""Holds a backend to the reference. The test suite and `selftest` both use this."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from anchor_jax.backends import Implementation
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.stripes import Stripes, weights_of
from anchor_jax.op.attention import anchor_attention, select_stripes
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import AnchorConfig, by_budget, probes_of, with_defaults
from anchor_jax.testing import reference


@dataclasses.dataclass(frozen=True)
class Tolerance:
    nats: float  # Stripes may differ this close to the threshold.
    output: float  # Relative error, in norm, on the same stripes.

    @classmethod
    def of(cls, dtype: Any) -> "Tolerance":
        return cls(1e-3, 1e-4) if dtype == np.float32 else cls(0.1, 1e-2)


@dataclasses.dataclass(frozen=True)
class Verified:
    stripes: np.ndarray  # bool [B, N, groups, S]
    density: np.ndarray  # [B, N]
    out: np.ndarray
    error: float  # Of the worst head.


class MismatchError(AssertionError):
    """A backend disagrees with the reference."""


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(got.astype(np.float64) - want) / max(np.linalg.norm(want), 1e-30))


def verify(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    config: AnchorConfig,
    implementation: Implementation,
    *,
    fused: bool = False,
    gradients: bool = False,
    local_window_size: int | np.ndarray | None = None,
    logits_soft_cap: float | None = None,
    head_thetas: Any = None,
    head_budgets: Any = None,
    lookahead: bool = True,
    watch: Callable[[], contextlib.AbstractContextManager[None]] | None = None,
    **where: Any,
) -> Verified:
    """Runs the op under `jit`, with `where` (its other arrays) traced, and checks every head.

    With `fused`, attention selects for itself, and must arrive at the stripes of `select_stripes`.
    With `gradients`, those of a random loss are checked too.
    A `local_window_size` is traced if it is an array.
    `watch` is entered for the run alone, after the compile.
    """
    where = {name: np.asarray(x) for name, x in where.items()}
    fixed = {"local_window_size": local_window_size, "logits_soft_cap": logits_soft_cap}
    fixed |= {"lookahead": lookahead}
    if isinstance(local_window_size, np.ndarray):
        where["local_window_size"] = fixed.pop("local_window_size")
    limits = {"head_thetas": head_thetas, "head_budgets": head_budgets}
    limits = {name: np.asarray(x, np.float32) for name, x in limits.items() if x is not None}
    random, slopes = np.random.default_rng(0), None
    if gradients:
        d_out = random.normal(size=(*query.shape[:3], value.shape[3]))
        d_lse = random.normal(size=query.shape[:3])
        slopes = (d_out.astype(query.dtype), d_lse.astype(np.float32))
    arguments = (
        query,
        key,
        value,
        where,
        limits,
        slopes,
        config,
        implementation,
        fused,
        tuple(fixed.items()),
    )
    if watch is not None:
        _run.lower(*arguments).compile()  # The call below finds it in JAX's cache.
    with (watch or contextlib.nullcontext)():
        stripes, density, out, lse, found = jax.device_get(_run(*arguments))
    queries, keys, values = jax.device_get((query, key, value))
    config, tolerance, worst = with_defaults(config), Tolerance.of(query.dtype), 0.0
    wanted = [np.zeros(x.shape) for x in (query, key, value)]
    for b, n, kv, head in reference.heads(queries, keys, config.step, **where, **fixed):  # type: ignore[arg-type]
        rows = len(head.query)
        groups, place = len(head.groups()), f"sequence {b}, head {n}"
        check_stripes(head, of_head(config, n, **limits), tolerance, stripes[b, n, :groups], place)
        _require(not stripes[b, n, groups:].any(), f"{place}: a group with no real row has stripes")
        is_zero = not (out[b, rows:, n].any() or lse[b, rows:, n].any())
        _require(is_zero, f"{place}: rows past the length are not zero")
        want_out, want_lse = head.attend(values[b, :, kv], stripes[b, n])
        error = relative_error(out[b, :rows, n], want_out)
        _require(error <= tolerance.output, f"{place}: the output is off by {error:.2g}")
        off = np.abs(lse[b, :rows, n] - want_lse).max(initial=0)
        _require(off <= tolerance.nats, f"{place}: the log-sum-exp is off by {off:.2g}")
        worst = max(worst, error)
        if slopes is not None:
            mine = (np.float64(x[b, :rows, n]) for x in slopes)
            wanted[0][b, :rows, n], *shares = head.gradients(values[b, :, kv], stripes[b, n], *mine)  # type: ignore[arg-type]
            for total, share in zip(wanted[1:], shares, strict=True):
                total[b, :, kv] += share
    for name, got, want in zip(("query", "key", "value"), found, wanted, strict=False):
        error = relative_error(got, want)
        _require(error <= tolerance.output, f"the gradient of {name} is off by {error:.2g}")
    return Verified(stripes > 0, density, out, worst)


@functools.partial(jax.jit, static_argnames=("implementation", "fused", "fixed"))
def _run(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    where: dict[str, Any],
    limits: dict[str, Any],
    slopes: tuple[jax.Array, jax.Array] | None,
    config: AnchorConfig,
    implementation: Implementation,
    fused: bool,
    fixed: tuple[tuple[str, Any], ...],
) -> Any:
    common: dict[str, Any] = {"config": config, "implementation": implementation, **where}
    common |= fixed
    stripes = select_stripes(query, key, **limits, **common)
    common |= limits if fused else {"stripes": stripes, "lookahead": None}
    op = functools.partial(anchor_attention, return_residual=True, **common)
    if slopes is None:
        return stripes.weights(), stripes.density, *op(query, key, value), ()
    attended, pull_back = jax.vjp(op, query, key, value)
    return stripes.weights(), stripes.density, *attended, pull_back(slopes)


def verify_samples(
    arrays: tuple[jax.Array, ...], out: jax.Array, stripes: Stripes, config: AnchorConfig
) -> float:
    """Holds the stripes and the output of three groups to the reference."""
    (query, key, value), config = arrays, with_defaults(config)
    _, length, heads, head_dim = query.shape
    random, tolerance = np.random.default_rng(0), Tolerance.of(query.dtype)
    size, errors = config.step * BLOCK, []
    groups = ceil_div(length, size)
    for group in (groups - 1, groups // 2, groups // 5):
        n, rows = int(random.integers(heads)), np.arange(group * size, length)[:size]
        keys, values = (np.asarray(x[0, :, n // (heads // key.shape[2])]) for x in (key, value))
        head = reference.Head(
            np.asarray(query[0, rows, n]), keys, config.step, 1 / math.sqrt(head_dim), int(rows[0])
        )
        weights = np.asarray(weights_of(stripes._planes[0, n, group], length))
        check_stripes(
            head, of_head(config, n), tolerance, weights[None], f"head {n}, group {group}"
        )
        want, _ = head.attend(values, weights[None])
        errors.append(relative_error(np.asarray(out[0, rows, n]), want))
    _require(np.max(errors) <= tolerance.output, f"sampled rows are off by {np.max(errors):.2g}")
    return max(errors)


class Limits(NamedTuple):
    """One head's arguments to the reference's selection."""

    rule: str
    theta: float | None
    budget: float | None
    probes: int


def of_head(
    config: AnchorConfig, head: int, head_thetas: Any = None, head_budgets: Any = None
) -> Limits:
    config = with_defaults(config)
    if head_budgets is not None:
        return Limits(config.rule, None, float(head_budgets[head]), probes_of(by_budget(config)))
    if head_thetas is not None:
        config = dataclasses.replace(config, theta=float(head_thetas[head]), budget=None)
    return Limits(config.rule, config.theta, config.budget, probes_of(config))


def check_stripes(
    head: reference.Head, limits: Limits, tolerance: Tolerance, weights: np.ndarray, place: str
) -> None:
    """Each key must have been drawn at a chance between those of estimates a little off."""
    lowest, highest = (
        head.received(head.chances(*limits, slack)) for slack in (-tolerance.nats, tolerance.nats)
    )
    draws, is_kept = head.received(head.draws(), unjudged=0), weights > 0
    missing, extra = (~is_kept & (draws < lowest)).sum(), (is_kept & (draws >= highest)).sum()
    _require(not missing and not extra, f"{place}: {missing} stripes missing, {extra} extra")
    chances, least = 1 / weights[is_kept], np.maximum(lowest, draws)[is_kept]
    wrong = ((chances < least * (1 - 1e-6)) | (chances > highest[is_kept] * (1 + 1e-6))).sum()
    _require(not wrong, f"{place}: {wrong} stripes have the wrong weight")


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise MismatchError(message)
