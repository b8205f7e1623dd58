"""The op's benchmark, on synthetic inputs that go through the real selection."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.backends import Backend
from anchor_jax.backends.tasks import Select
from anchor_jax.bench import measure
from anchor_jax.bench.measure import Program, Timer
from anchor_jax.bench.rows import Row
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


class _Inputs(NamedTuple):
    query: jax.Array  # [1, T, N, D]
    key: jax.Array  # [1, T, K, D]
    value: jax.Array  # [1, T, K, D]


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
) -> Row:
    """One row of results. A wrong answer gets none: sampled rows are checked first.

    The case's density is reached by the config's theta or budget. With `fit_inputs` the config
    stays as it is and the inputs change instead, and a budget is timed with a theta beside it.
    `only` times nothing but the op and its baseline, or nothing but attention on given stripes.
    """
    shape = (1, case.tokens, case.heads, case.head_dim)
    inputs = _Inputs(*striped_inputs(0, shape, case.kv_heads, dtype, config.step))
    bench = _Bench(case, inputs, implementation, repeats, torch_python)

    with progress.stage(f"Preparing {case.tokens:,} tokens"):
        if case.density is not None and not fit_inputs:
            config = bench.fitted_config(config, case.density)
        selection = bench.selection(config)
        if case.density is not None and fit_inputs:
            bench = bench.with_fitted_inputs(selection, case.density)
            selection = selection.on(bench.inputs.query, bench.inputs.key)
        stripes = selection.result()
        ours = bench.checked(config, stripes, is_given=only == "attention")

        by_theta = None
        if fit_inputs and case.density and config.budget and not (only or backward):
            any_theta = dataclasses.replace(config, theta=0.0, budget=None)
            theta_config = bench.fitted_config(any_theta, case.density)
            by_theta = bench.checked(theta_config, bench.stripes(theta_config))

    row: Row = {
        "tokens": case.tokens,
        "density": ours.density,
        "heads": case.heads,
        "kv_heads": case.kv_heads,
        "head_dim": case.head_dim,
        "inputs": "synthetic",
        "config": dataclasses.asdict(config),
        "sampled_error": ours.error,
    }
    if only == "attention":
        row["seconds"] = measure.medians({"attention": ours.program}, repeats)["attention"]
        return row
    if backward:
        return row | bench.time_both_passes(ours)
    stages = {} if only else bench.stages(config, selection, stripes)
    return row | bench.time_forward(ours, by_theta, stages)


class _Checked(NamedTuple):
    """The op under one config, whose sampled rows were right."""

    config: AnchorConfig
    program: Program[jax.Array]
    density: float
    error: float


@dataclasses.dataclass(frozen=True)
class _Bench:
    """The programs of one case on one backend, and their timing."""

    case: Case
    inputs: _Inputs
    backend: Backend
    repeats: int
    torch_python: str | None

    def stripes(self, config: AnchorConfig) -> Stripes:
        query, key, _ = self.inputs
        return select_stripes(query, key, config=config, implementation=self.backend)

    def selection(self, config: AnchorConfig) -> Program[Stripes]:
        select = functools.partial(select_stripes, config=config, implementation=self.backend)
        return self._program(select, self.inputs.query, self.inputs.key)

    def attention(self, config: AnchorConfig, given: Stripes | None) -> Program[jax.Array]:
        """On the `given` stripes; or with None the whole op, which selects its own."""

        def op(inputs: _Inputs, given: Stripes | None) -> jax.Array:
            return anchor_attention(
                *inputs, config=config, implementation=self.backend, stripes=given
            )

        return self._program(op, self.inputs, given)

    def checked(self, config: AnchorConfig, stripes: Stripes, is_given: bool = False) -> _Checked:
        """`stripes` are those that the config selects. The op is spared that if it `is_given`."""
        program = self.attention(config, stripes if is_given else None)
        error = verify.verify_samples(self.inputs, program.result(), stripes, config)
        return _Checked(config, program, float(stripes.density.mean()), error)

    def fitted_config(self, config: AnchorConfig, density: float) -> AnchorConfig:
        return measure.setting_for(density, config, lambda x: float(self.stripes(x).density.mean()))

    def with_fitted_inputs(self, selection: Program[Stripes], density: float) -> "_Bench":
        """Raises the sink's score until `selection` gives the density."""

        def reached(nats: float) -> float:
            query, key, _ = with_sink(*self.inputs, nats)
            return float(selection.on(query, key).result().density.mean())

        nats = _FLAT
        if density < 1:
            nats = measure.search(density, sparse=32, dense=_FLAT, reach=reached)
        return dataclasses.replace(self, inputs=_Inputs(*with_sink(*self.inputs, nats)))

    def stages(
        self, config: AnchorConfig, selection: Program[Stripes], stripes: Stripes
    ) -> dict[str, Timer]:
        query, key, _ = self.inputs
        anchors = functools.partial(self.backend.anchors, plan=plan_for(query, self._mask, config))
        task = Select(query, key, self._mask, jnp.zeros((1, self.case.heads)))
        return {
            "anchor": self._program(anchors, task),
            "anchor and selection": selection,
            "attention": self.attention(config, stripes),
        }

    def time_forward(
        self, ours: _Checked, by_theta: _Checked | None, stages: dict[str, Timer]
    ) -> Row:
        case = self.case
        timers: dict[str, Timer] = {"op": ours.program}
        if by_theta is not None:
            timers["theta"] = by_theta.program
        baseline = Program(functools.partial(dense.dense_attention, mask=self._mask), *self.inputs)
        baselines: dict[str, Timer] = {"cudnn" if self._has_cudnn else "dense": baseline}
        with contextlib.ExitStack() as stack:
            baselines |= self._torch(stack, "attention")
            seconds = measure.medians(timers | baselines | stages, self.repeats)
        dense_seconds = {name: seconds[name] for name in baselines}

        row: Row = {}
        if by_theta is not None:
            row["with_theta"] = {
                "theta": by_theta.config.theta,
                "density": by_theta.density,
                "seconds": seconds["theta"],
                "speedup": min(dense_seconds.values()) / seconds["theta"],
            }
        if stages:
            row["stage_seconds"] = {name: seconds[name] for name in stages}
        row |= measure.speedups(seconds["op"], dense_seconds, ours.density)
        # A pair takes a multiplication and an addition for each of D entries, in two matmuls.
        pairs = ours.density * case.heads * case.tokens * (case.tokens + 1) / 2
        row["tflops"] = 4 * case.head_dim * pairs / seconds["op"] / 1e12
        return row | ours.program.memory()

    def time_both_passes(self, ours: _Checked) -> Row:
        """The forward and the backward pass together."""
        query = self.inputs.query
        d_out = jax.random.normal(jax.random.key(0), query.shape, query.dtype)

        def both_passes(op: Callable[..., jax.Array]) -> Program[tuple[jax.Array, ...]]:
            return Program(lambda d_out, *x: jax.vjp(op, *x)[1](d_out), d_out, *self.inputs)

        def our_op(config: AnchorConfig) -> Callable[..., jax.Array]:
            # Looking ahead gives the stripes whose density was measured.
            return functools.partial(
                anchor_attention, config=config, implementation=self.backend, lookahead=True
            )

        program = both_passes(our_op(ours.config))
        timers: dict[str, Timer] = {"op": program}
        if self._has_cudnn:
            timers["cudnn"] = both_passes(dense.cudnn_attention)
        else:
            timers["dense"] = both_passes(our_op(dense.EVERYTHING))
        with contextlib.ExitStack() as stack:
            seconds = measure.medians(timers | self._torch(stack, "gradients"), self.repeats)
        speedups = measure.speedups(seconds.pop("op"), seconds, ours.density)
        return {"passes": "forward and backward", **speedups, **program.memory()}

    @property
    def _mask(self) -> Mask:
        return Mask.causal(np.array([self.case.tokens], np.int32))

    @property
    def _has_cudnn(self) -> bool:
        return dense.has_cudnn(self.inputs.query.dtype, self.case.head_dim)

    def _program[T](self, function: Callable[..., T], *arguments: object) -> Program[T]:
        hang_seconds = _hang_seconds(self.case) if self.backend.has_kernels else None
        return Program(function, *arguments, hang_seconds=hang_seconds)

    def _torch(self, stack: contextlib.ExitStack, function: str) -> dict[str, Timer]:
        """PyTorch's timer, if one was asked for. Its process lasts as long as `stack`."""
        if self.torch_python is None:
            return {}
        case = self.case
        sizes = (case.tokens, case.heads, case.kv_heads, case.head_dim)
        dtype = self.inputs.query.dtype.name
        timer = measure.torch_timer(self.torch_python, function, *sizes, dtype)
        return {"torch": stack.enter_context(timer)}


def _hang_seconds(case: Case) -> float:
    def work(x: Case) -> int:
        return x.tokens**2 * x.heads * x.head_dim

    return _HANG_SECONDS * max(1, work(case) / work(GPU_CASES[0]))
