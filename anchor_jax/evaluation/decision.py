"""Whether a setting is worth using: its speed, and its KL beside losses that people accept."""

import functools
from collections.abc import Mapping
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.evaluation import fidelity
from anchor_jax.evaluation.retrieval import Retrieval
from anchor_jax.evaluation.store import Store
from anchor_jax.models import Llama, parallel
from anchor_jax.models.runtime.llama import weights_of, with_weights
from anchor_jax.models.weights import checkpoint
from anchor_jax.models.weights.quantized import Quantized
from anchor_jax.system import progress

_HALF = "16-bit floats"
_BYTES = "8-bit weights"
_WORTHWHILE = 1.1  # A smaller speedup is within the noise of one timing.


class Decision(TypedDict):
    tokens: int
    seconds: dict[str, float]  # Of a "sparse" prefill and a "dense" one.
    speedup: float
    kl: float
    yardsticks: dict[str, float]  # The KL of other savings, under dense attention.
    use: str
    reason: str


def decide(
    model: Llama,
    tokens: np.ndarray,
    answered: Mapping[str, Retrieval],
    max_kl: float | None,
    store: Store,
) -> Decision:
    """For the model's own setting. A task fails if its dense score is above the sparse interval."""
    sparse = fidelity.timed_prefill(model, tokens, "sparse")
    dense = fidelity.timed_prefill(model.with_attention(None), tokens, "dense")
    kl = fidelity.compare(model, tokens, sparse.hidden, dense.hidden)["kl"]

    @functools.cache
    def unrounded() -> jax.Array:
        if model.product_dtype == model.dtype:
            return dense.hidden
        with progress.stage(f"Prefilling {len(tokens):,} tokens, dense, with float32 products"):
            exact = with_weights(model.with_attention(None), {})
            return fidelity.whole_prefill(exact, tokens)[0].block_until_ready()

    def cost_of(name: str) -> np.ndarray:
        reference = unrounded()
        with progress.stage(f"Prefilling {len(tokens):,} tokens, dense, to see what {name} cost"):
            other = model.with_attention(None)
            other.implementation = None  # A named one may not take the other dtype.
            other = with_weights(other, _converted(model, name))
            hidden = fidelity.whole_prefill(other, tokens)[0].astype(model.dtype)
            return np.array(fidelity.compare(model, tokens, hidden, reference)["kl"])

    # A 16-bit model is held against float32 only if it must be, since that doubles its weights.
    names = [_HALF] * (model.dtype == jnp.float32 or model.bits is not None)
    names += [_BYTES] * (model.bits is None and _can_quantize(model))
    yardsticks = {}
    for name in names:
        try:
            cost = store.array((name, tokens.tolist()), functools.partial(cost_of, name))
            yardsticks[name] = float(cost)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            progress.note(f"There is no room for a copy of the model with {name}.")
    speedup = dense.seconds / sparse.seconds
    failed = [
        name for name, x in answered.items() if x["sparse"]["interval"][1] < x["dense"]["score"]
    ]
    use, reason = recommend(speedup, kl, max_kl, yardsticks, failed)
    return {
        "tokens": len(tokens),
        "seconds": {"sparse": sparse.seconds, "dense": dense.seconds},
        "speedup": speedup,
        "kl": kl,
        "yardsticks": yardsticks,
        "use": use,
        "reason": reason,
    }


def recommend(
    speedup: float, kl: float, max_kl: float | None, yardsticks: dict[str, float], failed: list[str]
) -> tuple[str, str]:
    """Which to use, and why. Without `max_kl`, the largest yardstick is the limit."""
    if speedup < _WORTHWHILE:
        return (
            "dense",
            f"sparse is {speedup:.2f}x as fast at this length, which is not worth a loss",
        )
    if failed:
        return "dense", f"sparse answers clearly fewer cases of {', '.join(failed)}"
    gain = f"sparse is {speedup:.2f}x as fast"
    if max_kl is not None:
        return "sparse", f"{gain}, within your KL of {max_kl:g}"
    if not yardsticks:
        return "dense", f"{gain}, but its loss has no yardstick; name your own with --max-kl"
    name = max(yardsticks, key=lambda x: yardsticks[x])
    if kl <= yardsticks[name]:
        return "sparse", f"{gain}, and loses less than {name} would"
    return "dense", (
        f"{gain}, but loses more than {name} would; "
        f"try anchor-jax calibrate --max-kl {yardsticks[name]:.2g}"
    )


def _can_quantize(model: Llama) -> bool:
    try:
        checkpoint.check_mesh(model.config, model.mesh, 8)
    except ValueError:
        return False
    return jax.process_count() == 1


def _converted(model: Llama, name: str) -> checkpoint.Weights:
    weights = weights_of(model)
    if name == _HALF:
        other = jnp.bfloat16 if model.dtype == jnp.float32 else jnp.float32
        plain = (x for x in weights if "lora" not in x and not isinstance(weights[x], Quantized))
        return {x: weights[x].astype(other) for x in plain}

    def by_layer(stack: jax.Array) -> Quantized:
        layers = (Quantized.of(stack[i], 8) for i in range(len(stack)))
        return jax.tree.map(lambda *x: np.stack(x), *layers)

    matrices = (x for x, tensor in model.config.weights.items() if tensor.is_projection)

    def placed(name: str) -> Quantized:
        sharding = parallel.sharding(model.mesh, checkpoint.spec_of(model.config, name, model.mesh))
        return jax.tree.map(lambda x: checkpoint.place(x, sharding), by_layer(weights[name]))

    return {x: placed(x) for x in matrices}
