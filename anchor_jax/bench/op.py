"""The op's benchmark, on synthetic inputs that go through the real selection."""

import contextlib
import dataclasses
import functools
import math
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax import bits, dense, gpu, progress, reference, verify, xla
from anchor_jax.attention import anchor_attention, select_stripes
from anchor_jax.bench import measure
from anchor_jax.bench.measure import Program, Timer
from anchor_jax.config import AnchorConfig
from anchor_jax.geometry import ceil_div
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.stripes import Stripes
from anchor_jax.synthetic import striped_inputs


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: int
    density: float | None  # None takes the setting as it is.
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128


GPU_CASES = tuple(
    Case(tokens, density)
    for tokens, density in ((131072, 0.11), (32768, 0.25), (8192, 0.35), (8192, 1), (131072, 1))
)
CPU_CASES = (Case(8192, 0.34, 9, 3, 64), Case(32768, 0.11, 4, 1, 128))


def run(
    case: Case,
    config: AnchorConfig,
    dtype: np.dtype,
    driver: gpu.Driver | None,
    repeats: int,
    torch_python: str | None = None,
    attention_only: bool = False,
) -> dict[str, Any]:
    """One row of results. With no `driver`, the backend is xla."""
    implementation: Any = driver or "xla"
    shape = (1, case.tokens, case.heads, case.head_dim)
    arrays = query, key, _ = striped_inputs(0, shape, case.kv_heads, dtype, config.step)

    def stripes_for(config: AnchorConfig) -> Stripes:
        return select_stripes(query, key, config=config, implementation=implementation)

    with progress.stage(f"Preparing {case.tokens:,} tokens"):
        if case.density is not None:
            config = measure.setting_for(
                case.density, config, lambda config: float(stripes_for(config).density.mean())
            )
        stripes, common = stripes_for(config), {"config": config, "implementation": implementation}

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, given: Stripes | None) -> jax.Array:
            return anchor_attention(q, k, v, stripes=given, **common)

        main = Program(attend, *arrays, stripes if attention_only else None)
        error = _check_samples(arrays, main.result(), stripes, config)
    density = float(stripes.density.mean())
    row = dataclasses.asdict(case) | {
        "inputs": "synthetic",
        "config": dataclasses.asdict(config),
        "density": density,
        "sampled_error": error,
    }
    if attention_only:
        return row | {"seconds": measure.medians({"attention": main}, repeats)["attention"]}

    with contextlib.ExitStack() as stack:
        baselines: dict[str, Timer] = {
            "cudnn" if dense.has_cudnn(dtype, case.head_dim) else "dense": Program(
                lambda q, k, v: dense.dense_attention(q, k, v, None, jnp.array([case.tokens])),
                *arrays,
            )
        }
        if torch_python is not None:
            baselines["torch"] = stack.enter_context(_torch_timer(torch_python, case, dtype))
        stages = {
            "anchor": Program(
                functools.partial(_anchors, config=config, driver=driver), query, key
            ),
            "anchor and selection": Program(
                functools.partial(select_stripes, **common), query, key
            ),
            "attention": Program(attend, *arrays, stripes),
        }
        seconds = measure.medians({"op": main, **baselines, **stages}, repeats)
    pairs = density * case.heads * case.tokens * (case.tokens + 1) / 2
    return row | {
        **measure.speedups(seconds["op"], {name: seconds[name] for name in baselines}, density),
        "tflops": 4 * case.head_dim * pairs / seconds["op"] / 1e12,
        "stage_seconds": {name: seconds[name] for name in stages},
        **main.memory(),
    }


def _anchors(
    query: jax.Array, key: jax.Array, config: AnchorConfig, driver: gpu.Driver | None
) -> jax.Array:
    """The first stage alone."""
    _, length, heads, head_dim = query.shape
    scale, size = 1 / math.sqrt(head_dim), config.step * BLOCK
    if driver is not None:
        return driver.kernels.score_anchors(
            *(query, key, jnp.array([[0, length, 0]])),
            blocks=ceil_div(length, BLOCK),
            step=config.step,
            scale=scale,
            log_sum_exp=config.rule == "variance",
            options=driver.options,
        )

    def one_head(arrays: tuple[jax.Array, jax.Array]) -> jax.Array:
        def one_group(start: jax.Array) -> jax.Array:
            positions = start + jnp.arange(size)
            rows = arrays[0][:, positions].astype(jnp.float32) * scale
            stop = jnp.int32(length)
            state = xla.exact_region(arrays[1], None, stop, rows, start, positions, config.step)
            return state.lse if config.rule == "variance" else state.top

        return jax.lax.map(one_group, jnp.arange(0, length, size))

    by_head = query[0].swapaxes(0, 1).reshape(-1, heads // key.shape[2], length, head_dim)
    return jax.lax.map(one_head, (by_head, key[0].swapaxes(0, 1)))


def _check_samples(
    arrays: tuple[jax.Array, ...], out: jax.Array, stripes: Stripes, config: AnchorConfig
) -> float:
    """Holds the stripes of three groups, and 16 rows of each, to the reference."""
    query, key, value = arrays
    _, length, heads, head_dim = query.shape
    random, tolerance = np.random.default_rng(0), verify.Tolerance.of(query.dtype)
    size, errors = config.step * BLOCK, []
    groups = ceil_div(length, size)
    for group in (groups - 1, groups // 2, groups // 5):
        n, rows = int(random.integers(heads)), np.arange(group * size, length)[:size]
        keys, values = (np.asarray(x[0, :, n // (heads // key.shape[2])]) for x in (key, value))
        head = reference.Head(
            np.asarray(query[0, rows, n]), keys, config.step, 1 / math.sqrt(head_dim), rows[0]
        )
        mask = np.asarray(bits.unpack(stripes._words[0, n, group], length))
        verify.check_stripes(head, config, tolerance, mask[None], f"head {n}, group {group}")
        rows = np.unique(random.choice(rows, 16))
        want, _ = head.attend_rows(values, rows, mask)
        errors.append(verify.relative_error(np.asarray(out[0, rows, n]), want))
    if not np.max(errors) <= tolerance.output:
        raise verify.MismatchError(f"sampled rows are off by {np.max(errors):.2g}")
    return max(errors)


@contextlib.contextmanager
def _torch_timer(python: str, case: Case, dtype: np.dtype) -> Iterator[Timer]:
    script = Path(__file__).with_name("torch_baseline.py")
    sizes = map(str, (case.tokens, case.heads, case.kv_heads, case.head_dim))
    command, pipe = [python, "-I", str(script), *sizes, dtype.name], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0) as child:

        def once() -> float:
            assert child.stdin and child.stdout and child.stderr
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(b"\n")
            if line := child.stdout.readline():
                return float(line)
            reason = child.stderr.read().decode().strip().rpartition("\n")[2]
            raise ValueError(f"--torch-python {python} could not run PyTorch: {reason}")

        yield once
