"""The benchmark of a whole jit-compiled prefill."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from anchor_jax.bench import measure
from anchor_jax.bench.measure import Program
from anchor_jax.evaluation.fidelity import whole_prefill
from anchor_jax.models import Llama
from anchor_jax.models.calibration import config_of, warn_if_longer
from anchor_jax.op import dense
from anchor_jax.selection.config import AnchorConfig, limit_of
from anchor_jax.system import progress


def run(
    model: Llama,
    name: str,
    tokens: np.ndarray,
    density: float | None,
    repeats: int,
    torch_python: str | None,
) -> dict[str, Any]:
    """One row of results. With a `density`, the model's theta or budget is set to reach it."""
    setting = model.attention
    assert setting is not None
    warn_if_longer(setting, len(tokens))
    config, limit = config_of(setting), None

    def density_of(config: AnchorConfig) -> float:
        return float(whole_prefill(model, tokens, np.float32(limit_of(config)))[1].mean())

    if density is not None:
        with progress.stage(f"Finding the setting for density {density}"):
            config = measure.setting_for(density, config, density_of)
            limit = np.float32(limit_of(config))
    shape = model.config
    with contextlib.ExitStack() as stack:
        with progress.stage("Compiling"):
            sparse = Program(whole_prefill, model, tokens, limit)
            ours = "cudnn" if dense.has_cudnn(model.dtype, shape.head_dim) else "dense"
            baselines: dict[str, measure.Timer] = {
                ours: Program(whole_prefill, model.with_attention(None), tokens)
            }
        if torch_python is not None:
            theirs = _faster_dtype(torch_python, name, len(tokens))
            job = ("prefill", name, len(tokens), theirs)
            baselines["transformers"] = stack.enter_context(measure.torch_timer(torch_python, *job))
        seconds = measure.medians({"sparse": sparse, **baselines}, repeats)
    densities, logits = sparse.result()[1:3]
    if not np.isfinite(logits).all():
        raise FloatingPointError("the prefill's logits are not finite, so it gets no figure")
    density, mine = float(densities.mean()), seconds.pop("sparse")
    beside: dict[str, Any] = {}
    if torch_python is not None:
        beside["transformers_dtype"] = theirs
        beside["speedup_over_transformers"] = seconds["transformers"] / mine
    return {
        "tokens": len(tokens),
        "heads": shape.num_attention_heads,
        "kv_heads": shape.num_key_value_heads,
        "head_dim": shape.head_dim,
        "bits": model.bits,
        "product_dtype": model.product_dtype.name,
        "config": dataclasses.asdict(config),
        "density": density,
        **measure.speedups(mine, seconds),
        **beside,
        **sparse.memory(),
    }


def _faster_dtype(torch_python: str, name: str, tokens: int) -> str:
    """For transformers, by the time of one layer at the whole length."""

    def seconds(dtype: str) -> float:
        with measure.torch_timer(torch_python, "prefill", name, tokens, dtype, 1) as timer:
            return measure.medians({dtype: timer}, repeats=1)[dtype]

    with progress.stage("Finding transformers' faster dtype"):
        return min(("float32", "bfloat16"), key=seconds)
