"""Whether training with lookahead reads the future: python -m studies.leak [THETA]

The tokens are independent and uniform, so no causal model's loss can fall below their entropy.
An infinite theta, which drops nothing, is the control.
"""

import json
import math
import sys

import jax
import numpy as np
import optax
from flax import nnx

from anchor_jax.evaluation.fidelity import whole_prefill
from anchor_jax.models import Llama, LlamaConfig
from anchor_jax.selection.config import AnchorConfig
from anchor_jax.system import progress

_VOCABULARY = 8
_TOKENS = 768
_BATCH = 2
_FIRST = 384  # The first row that has candidates.


def run(steps: int, theta: float) -> dict[str, float]:
    shape = LlamaConfig(
        vocab_size=_VOCABULARY,
        num_hidden_layers=2,
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=2,
    )
    model = Llama(
        shape, attention=AnchorConfig(theta=theta, step=1), dtype="float32", rngs=nnx.Rngs(0)
    )
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
    state = optimizer.init(jax.tree.leaves(model))
    random = np.random.default_rng(0)

    def draw() -> np.ndarray:
        return random.integers(_VOCABULARY, size=(_BATCH, _TOKENS + 1), dtype=np.int32)

    @jax.jit
    def loss(model: Llama, tokens: jax.Array) -> jax.Array:
        logits = model(tokens[:, :-1], lookahead=True)[:, _FIRST:]
        targets = tokens[:, _FIRST + 1 :]
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    @jax.jit
    def step(
        model: Llama, state: optax.OptState, tokens: jax.Array
    ) -> tuple[Llama, optax.OptState]:
        weights, tree = jax.tree.flatten(model)
        updates, state = optimizer.update(jax.tree.leaves(jax.grad(loss)(model, tokens)), state)
        return jax.tree.unflatten(tree, optax.apply_updates(weights, updates)), state

    for _ in progress.bar(range(steps), "Training"):
        model, state = jax.block_until_ready(step(model, state, draw()))
    excess = np.array([loss(model, draw()) for _ in range(1000)], float) - math.log(_VOCABULARY)
    return {
        "steps": steps,
        "density": float(whole_prefill(model, draw()[0, :-1])[1].mean()),
        "loss_over_entropy": excess.mean(),
        "standard_error": excess.std() / math.sqrt(len(excess)),
    }


if __name__ == "__main__":
    print(json.dumps(run(12000, float(sys.argv[1]) if sys.argv[1:] else 5.0)))
