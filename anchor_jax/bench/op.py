"""The op's benchmark, on synthetic inputs that go through the real selection."""

import contextlib
import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.backends import Backend
from anchor_jax.backends.tasks import Select
from anchor_jax.bench import measure
from anchor_jax.bench.measure import Program, Timer
from anchor_jax.core.mask import Mask
from anchor_jax.core.stripes import Stripes
from anchor_jax.op import dense
from anchor_jax.op.attention import anchor_attention, select_stripes
from anchor_jax.op.sparse import plan_for
from anchor_jax.selection.config import AnchorConfig
from anchor_jax.system import progress
from anchor_jax.testing import verify
from anchor_jax.testing.synthetic import striped_inputs, with_sink

_FLAT = -8.0  # For `with_sink`: scores so even that nothing is dropped.
_HANG_SECONDS = 30.0  # At the first of `GPU_CASES`, where an H100 needs under a second.


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: int
    density: float | None  # None takes the setting as it is.
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128


GPU_CASES = (
    Case(131072, 0.11),
    Case(131072, 0.22),
    Case(131072, 0.05),
    Case(131072, 1),
    Case(32768, 0.25),
    Case(8192, 0.35),
    Case(8192, 1),
)
CPU_CASES = (Case(8192, 0.34, 9, 3, 64), Case(32768, 0.11, 4, 1, 128))


def run(
    case: Case,
    config: AnchorConfig,
    dtype: np.dtype,
    implementation: Backend,
    repeats: int,
    torch_python: str | None = None,
    only: Literal["op", "attention"] | None = None,
    fit_inputs: bool = False,
    backward: bool = False,
) -> dict[str, Any]:
    """One row of results.

    The case's density is reached by the config's theta or budget. With `fit_inputs` the config
    stays as it is and the inputs change instead, and a budget is timed with a theta beside it.
    `only` times nothing but the op and its baseline, or nothing but attention on given stripes.
    """
    shape = (1, case.tokens, case.heads, case.head_dim)
    arrays = striped_inputs(0, shape, case.kv_heads, dtype, config.step)

    hang_seconds = _hang_seconds(case) if implementation.has_kernels else None
    program = functools.partial(Program, hang_seconds=hang_seconds)

    def stripes_for(config: AnchorConfig, query: jax.Array, key: jax.Array) -> Stripes:
        return select_stripes(query, key, config=config, implementation=implementation)

    def fitted(config: AnchorConfig, density: float) -> AnchorConfig:
        return measure.setting_for(
            density, config, lambda x: float(stripes_for(x, *arrays[:2]).density.mean())
        )

    def density_with_sink(nats: float) -> float:
        return float(selection.on(*with_sink(*arrays, nats)[:2]).result().density.mean())

    def attention(config: AnchorConfig, given: Stripes | None) -> Program:
        op = functools.partial(anchor_attention, config=config, implementation=implementation)
        return program(lambda q, k, v, given: op(q, k, v, stripes=given), *arrays, given)

    beside: dict[str, Timer] = {}
    with progress.stage(f"Preparing {case.tokens:,} tokens"):
        if case.density is not None and not fit_inputs:
            config = fitted(config, case.density)
        selection = program(functools.partial(stripes_for, config), *arrays[:2])
        if case.density is not None and fit_inputs:
            nats = _FLAT
            if case.density < 1:
                nats = measure.search(case.density, 32, _FLAT, density_with_sink)
            arrays = with_sink(*arrays, nats)
            selection = selection.on(*arrays[:2])
        (query, key, _), stripes = arrays, selection.result()
        main = attention(config, stripes if only == "attention" else None)
        error = verify.verify_samples(arrays, main.result(), stripes, config)
        if fit_inputs and case.density and config.budget and not (only or backward):
            by_theta = fitted(dataclasses.replace(config, theta=0.0, budget=None), case.density)
            beside["theta"] = theta_op = attention(by_theta, None)
            theta_stripes = stripes_for(by_theta, query, key)
            verify.verify_samples(arrays, theta_op.result(), theta_stripes, by_theta)
    density = float(stripes.density.mean())
    row = dataclasses.asdict(case) | {
        "inputs": "synthetic",
        "config": dataclasses.asdict(config),
        "density": density,
        "sampled_error": error,
    }
    if only == "attention":
        return row | {"seconds": measure.medians({"attention": main}, repeats)["attention"]}

    if backward:
        return row | _with_gradients(
            case, arrays, config, implementation, density, repeats, torch_python
        )

    whole = Mask.causal(np.array([case.tokens], np.int32))
    with contextlib.ExitStack() as stack:
        baselines: dict[str, Timer] = {
            "cudnn" if dense.has_cudnn(dtype, case.head_dim) else "dense": Program(
                functools.partial(dense.dense_attention, mask=whole),
                *arrays,
            )
        }
        if torch_python is not None:
            sizes = (case.tokens, case.heads, case.kv_heads, case.head_dim)
            baselines["torch"] = stack.enter_context(
                measure.torch_timer(torch_python, "attention", *sizes, dtype.name)
            )
        stages: dict[str, Timer] = {}
        if only is None:
            stages["anchor"] = program(
                functools.partial(implementation.anchors, plan=plan_for(query, whole, config)),
                Select(query, key, whole, jnp.zeros((1, case.heads))),
            )
            stages |= {"anchor and selection": selection, "attention": attention(config, stripes)}
        seconds = measure.medians({"op": main, **beside, **baselines, **stages}, repeats)
    pairs = density * case.heads * case.tokens * (case.tokens + 1) / 2
    dense_seconds = {name: seconds[name] for name in baselines}
    if beside:
        row["with_theta"] = {
            "theta": by_theta.theta,
            "density": float(theta_stripes.density.mean()),
            "seconds": seconds["theta"],
            "speedup": min(dense_seconds.values()) / seconds["theta"],
        }
    if stages:
        row["stage_seconds"] = {name: seconds[name] for name in stages}
    return row | {
        **measure.speedups(seconds["op"], dense_seconds, density),
        "tflops": 4 * case.head_dim * pairs / seconds["op"] / 1e12,
        **main.memory(),
    }


def _hang_seconds(case: Case) -> float:
    def work(x: Case) -> int:
        return x.tokens**2 * x.heads * x.head_dim

    return _HANG_SECONDS * max(1, work(case) / work(GPU_CASES[0]))


def _with_gradients(
    case: Case,
    arrays: tuple[jax.Array, ...],
    config: AnchorConfig,
    implementation: Backend,
    density: float,
    repeats: int,
    torch_python: str | None,
) -> dict[str, Any]:
    """The forward and the backward pass together."""
    dtype = arrays[0].dtype
    d_out = jax.random.normal(jax.random.key(0), arrays[0].shape, dtype)

    def both(op: Any) -> Program:
        return Program(lambda d_out, *x: jax.vjp(op, *x)[1](d_out), d_out, *arrays)

    def ours(config: AnchorConfig) -> Program:
        op = functools.partial(anchor_attention, config=config, implementation=implementation)
        return both(functools.partial(op, lookahead=True))  # The stripes that have this `density`.

    main = ours(config)
    with contextlib.ExitStack() as stack:
        if dense.has_cudnn(dtype, case.head_dim):
            baselines: dict[str, Timer] = {"cudnn": both(dense.cudnn_attention)}
        else:
            baselines = {"dense": ours(dense.EVERYTHING)}
        if torch_python is not None:
            sizes = (case.tokens, case.heads, case.kv_heads, case.head_dim)
            timer = measure.torch_timer(torch_python, "gradients", *sizes, dtype.name)
            baselines["torch"] = stack.enter_context(timer)
        seconds = measure.medians({"op": main, **baselines}, repeats)
    found = measure.speedups(seconds.pop("op"), seconds, density)
    return {"passes": "forward and backward", **found, **main.memory()}
