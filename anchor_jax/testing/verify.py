"""Holds a backend to the reference. The test suite and `selftest` both use this."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from anchor_jax.backends import Implementation
from anchor_jax.core.geometry import ceil_div
from anchor_jax.core.stripes import Stripes, weights_of
from anchor_jax.op.attention import anchor_attention, select_stripes
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import AnchorConfig, by_budget, probes_of, with_defaults
from anchor_jax.testing import reference

type Watch = Callable[[], contextlib.AbstractContextManager[None]]  # Is entered around a run.


@dataclasses.dataclass(frozen=True)
class Tolerance:
    nats: float  # Stripes may differ this close to the threshold.
    output: float  # Relative error, in norm, on the same stripes.

    @classmethod
    def of(cls, dtype: DTypeLike | None) -> "Tolerance":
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


class _Settings(NamedTuple):
    """The arguments of `verify` that are known while tracing."""

    config: AnchorConfig
    implementation: Implementation
    fused: bool
    local_window_size: int | None
    logits_soft_cap: float | None
    lookahead: bool


class _Results(NamedTuple):
    weights: np.ndarray  # [B, N, G, S], of the stripes.
    density: np.ndarray  # [B, N]
    out: np.ndarray  # [B, T, N, Dv]
    lse: np.ndarray  # [B, T, N]
    gradients: tuple[np.ndarray, ...]  # Of query, key and value; or none.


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
    head_thetas: ArrayLike | None = None,
    head_budgets: ArrayLike | None = None,
    lookahead: bool = True,
    watch: Watch | None = None,
    **where: ArrayLike,
) -> Verified:
    """Runs the op under `jit`, with `where` (its other arrays) traced, and checks every head.

    With `fused`, attention selects for itself, and must arrive at the stripes of `select_stripes`.
    With `gradients`, those of a random loss are checked too.
    A `local_window_size` is traced if it is an array.
    `watch` is entered for the run alone, after the compile.
    """
    traced = {name: np.asarray(x) for name, x in where.items()}
    window = local_window_size
    if isinstance(window, np.ndarray):
        traced["local_window_size"] = window
        window = None
    given_limits = {"head_thetas": head_thetas, "head_budgets": head_budgets}
    limits = {name: np.asarray(x, np.float32) for name, x in given_limits.items() if x is not None}
    cotangents = None
    if gradients:
        random = np.random.default_rng(0)
        d_out = random.normal(size=(*query.shape[:3], value.shape[3]))
        d_lse = random.normal(size=query.shape[:3])
        cotangents = (d_out.astype(query.dtype), d_lse.astype(np.float32))

    settings = _Settings(config, implementation, fused, window, logits_soft_cap, lookahead)
    arguments = (query, key, value, traced, limits, cotangents, settings)
    if watch is not None:
        _run.lower(*arguments).compile()  # The call below finds it in JAX's cache.
    with (watch or contextlib.nullcontext)():
        results = _Results(*jax.device_get(_run(*arguments)))

    queries, keys, values = jax.device_get((query, key, value))
    tolerance = Tolerance.of(query.dtype)
    worst = 0.0
    wanted = [np.zeros(x.shape) for x in (query, key, value)]  # Their gradients.
    for b, n, kv, head in reference.heads(
        queries,
        keys,
        config.step,
        q_offset=traced.get("q_offset"),
        query_seq_lengths=traced.get("query_seq_lengths"),
        key_value_seq_lengths=traced.get("key_value_seq_lengths"),
        segment_ids=traced.get("segment_ids"),
        local_window_size=local_window_size,
        logits_soft_cap=logits_soft_cap,
        sink_logits=traced.get("sink_logits"),
        lookahead=lookahead,
    ):
        own_limits = of_head(config, n, **limits)
        worst = max(
            worst, _check_head(head, values[b, :, kv], own_limits, tolerance, results, b, n)
        )
        if cotangents is not None:
            rows = len(head.query)
            d_out, d_lse = (x[b, :rows, n].astype(np.float64) for x in cotangents)
            found = head.gradients(values[b, :, kv], results.weights[b, n], d_out, d_lse)
            wanted[0][b, :rows, n] = found[0]
            wanted[1][b, :, kv] += found[1]
            wanted[2][b, :, kv] += found[2]
    for name, got, want in zip(("query", "key", "value"), results.gradients, wanted, strict=False):
        error = relative_error(got, want)
        _require(error <= tolerance.output, f"the gradient of {name} is off by {error:.2g}")
    return Verified(results.weights > 0, results.density, results.out, worst)


def _check_head(
    head: reference.Head,
    values: np.ndarray,
    limits: "Limits",
    tolerance: Tolerance,
    results: _Results,
    b: int,
    n: int,
) -> float:
    """The error of the output of sequence `b` and query head `n`, if all is within tolerance."""
    place = f"sequence {b}, head {n}"
    rows = len(head.query)
    groups = len(head.groups())
    weights = results.weights[b, n]
    out = results.out[b, :, n]
    lse = results.lse[b, :, n]
    check_stripes(head, limits, tolerance, weights[:groups], place)
    _require(not weights[groups:].any(), f"{place}: a group with no real row has stripes")
    is_zero = not (out[rows:].any() or lse[rows:].any())
    _require(is_zero, f"{place}: rows past the length are not zero")

    want_out, want_lse = head.attend(values, weights)
    error = relative_error(out[:rows], want_out)
    _require(error <= tolerance.output, f"{place}: the output is off by {error:.2g}")
    off = np.abs(lse[:rows] - want_lse).max(initial=0)
    _require(off <= tolerance.nats, f"{place}: the log-sum-exp is off by {off:.2g}")
    return error


@functools.partial(jax.jit, static_argnames="settings")
def _run(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    where: dict[str, jax.Array],
    limits: dict[str, jax.Array],
    cotangents: tuple[jax.Array, jax.Array] | None,
    settings: _Settings,
) -> tuple[jax.Array | tuple[jax.Array, ...], ...]:
    """The fields of `_Results`."""
    keywords: dict[str, Any] = settings._asdict() | where
    del keywords["fused"]
    selecting: dict[str, Any] = keywords | limits
    stripes = select_stripes(query, key, **selecting)
    keywords |= limits if settings.fused else {"stripes": stripes, "lookahead": None}
    op = functools.partial(anchor_attention, return_residual=True, **keywords)
    if cotangents is None:
        return stripes.weights(), stripes.density, *op(query, key, value), ()
    attended, pull_back = jax.vjp(op, query, key, value)
    return stripes.weights(), stripes.density, *attended, pull_back(cotangents)


def verify_samples(
    arrays: tuple[jax.Array, ...], out: jax.Array, stripes: Stripes, config: AnchorConfig
) -> float:
    """Holds the stripes and the output of three groups to the reference."""
    query, key, value = arrays
    _, length, heads, head_dim = query.shape
    tolerance = Tolerance.of(query.dtype)
    random = np.random.default_rng(0)
    group_rows = config.step * BLOCK
    groups = ceil_div(length, group_rows)
    errors = []
    for group in (groups - 1, groups // 2, groups // 5):
        n = int(random.integers(heads))
        rows = np.arange(group * group_rows, length)[:group_rows]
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
    config: AnchorConfig,
    head: int,
    head_thetas: ArrayLike | None = None,
    head_budgets: ArrayLike | None = None,
) -> Limits:
    config = with_defaults(config)
    if head_budgets is not None:
        budget = float(np.asarray(head_budgets)[head])
        return Limits(config.rule, None, budget, probes_of(by_budget(config)))
    if head_thetas is not None:
        config = dataclasses.replace(
            config, theta=float(np.asarray(head_thetas)[head]), budget=None
        )
    return Limits(config.rule, config.theta, config.budget, probes_of(config))


def check_stripes(
    head: reference.Head, limits: Limits, tolerance: Tolerance, weights: np.ndarray, place: str
) -> None:
    """Each key must have been drawn at a chance between those of estimates a little off."""
    lowest, highest = (
        head.received(head.chances(*limits, slack)) for slack in (-tolerance.nats, tolerance.nats)
    )
    draws = head.received(head.draws(), unjudged=0)
    is_kept = weights > 0
    missing = (~is_kept & (draws < lowest)).sum()
    extra = (is_kept & (draws >= highest)).sum()
    _require(not missing and not extra, f"{place}: {missing} stripes missing, {extra} extra")
    chances = 1 / weights[is_kept]
    least = np.maximum(lowest, draws)[is_kept]
    wrong = ((chances < least * (1 - 1e-6)) | (chances > highest[is_kept] * (1 + 1e-6))).sum()
    _require(not wrong, f"{place}: {wrong} stripes have the wrong weight")


def _require(holds: bool | np.bool_, message: str) -> None:
    if not holds:
        raise MismatchError(message)
