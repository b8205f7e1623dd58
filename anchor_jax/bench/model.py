"""The benchmark of a whole jit-compiled prefill."""

import contextlib
import dataclasses

import numpy as np

from anchor_jax.bench import measure
from anchor_jax.bench.measure import Program
from anchor_jax.bench.rows import Row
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
) -> Row:
    """One row of results. With a `density`, the model's theta or budget is set to reach it."""
    setting = model.attention
    assert setting is not None
    warn_if_longer(setting, len(tokens))
    config = config_of(setting)
    limit = None  # The model's own.

    def density_of(config: AnchorConfig) -> float:
        return float(whole_prefill(model, tokens, np.float32(limit_of(config)))[1].mean())

    if density is not None:
        with progress.stage(f"Finding the setting for density {density}"):
            config = measure.setting_for(density, config, density_of)
            limit = np.float32(limit_of(config))

    with contextlib.ExitStack() as stack:
        with progress.stage("Compiling"):
            sparse = Program(whole_prefill, model, tokens, limit)
            baseline = "cudnn" if dense.has_cudnn(model.dtype, model.config.head_dim) else "dense"
            baselines: dict[str, measure.Timer] = {
                baseline: Program(whole_prefill, model.with_attention(None), tokens)
            }
        if torch_python is not None:
            their_dtype = _faster_dtype(torch_python, name, len(tokens))
            job = ("prefill", name, len(tokens), their_dtype)
            baselines["transformers"] = stack.enter_context(measure.torch_timer(torch_python, *job))
        seconds = measure.medians({"sparse": sparse, **baselines}, repeats)

    densities, logits = sparse.result()[1:3]
    if not np.isfinite(np.asarray(logits)).all():
        raise FloatingPointError("the prefill's logits are not finite, so it gets no figure")
    sparse_seconds = seconds.pop("sparse")
    row: Row = {
        "tokens": len(tokens),
        "heads": model.config.num_attention_heads,
        "kv_heads": model.config.num_key_value_heads,
        "head_dim": model.config.head_dim,
        "bits": model.bits,
        "product_dtype": model.product_dtype.name,
        "config": dataclasses.asdict(config),
        "density": float(densities.mean()),
        **measure.speedups(sparse_seconds, seconds),
    }
    if torch_python is not None:
        row["transformers_dtype"] = their_dtype
        row["speedup_over_transformers"] = seconds["transformers"] / sparse_seconds
    return row | sparse.memory()


def _faster_dtype(torch_python: str, name: str, tokens: int) -> str:
    """For transformers, by the time of one layer at the whole length."""

    def seconds(dtype: str) -> float:
        with measure.torch_timer(torch_python, "prefill", name, tokens, dtype, 1) as timer:
            return measure.medians({dtype: timer}, repeats=1)[dtype]

    with progress.stage("Finding transformers' faster dtype"):
        return min(("float32", "bfloat16"), key=seconds)
