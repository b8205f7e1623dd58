"""The time for one generated token, after a synthetic cache."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.bench import measure
from anchor_jax.core.cache import KVCache
from anchor_jax.models import Llama
from anchor_jax.models.decoder import long_rope
from anchor_jax.models.runtime import cache as caches
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.generation import decode_step
from anchor_jax.models.runtime.sampling import Sampling
from anchor_jax.system import progress

CONTEXTS = (1024, 8192)
_STEPS = 8


def run(
    model: Llama, name: str, context: int, repeats: int, torch_python: str | None
) -> dict[str, Any]:
    """One row of results. The last of the timed tokens makes the context that long."""
    prompts.check_fits(model.config, context)
    if context <= _STEPS:
        raise ValueError(f"--decode times {_STEPS} tokens, so --tokens must be more, got {context}")
    dense, before = model.with_attention(None), context - _STEPS
    shape = caches.shape_for(model.config, 1, context)
    stores = [jax.random.normal(jax.random.key(seed), shape, model.dtype) for seed in range(2)]
    greedy, seen = Sampling.checked(), np.zeros((1, model.config.vocab_size), bool)
    switch = model.config.rope.switch

    def ours() -> float:
        cache = KVCache(
            stores[0],
            stores[1],
            jnp.array([before], jnp.int32),
            switch and long_rope.empty(1, switch),
        )
        token, clock = np.zeros(1, np.int32), progress.Stopwatch()
        for step in range(_STEPS):
            latest, cache = decode_step(
                dense, token, np.ones(1, np.int32), cache, greedy, step, seen
            )
            token = np.asarray(latest[0])  # As `stream` does.
        stores[:] = cache.keys, cache.values
        return clock.seconds

    with contextlib.ExitStack() as stack:
        timers: dict[str, measure.Timer] = {"ours": ours}
        if torch_python is not None:
            job = ("decoding", name, before, _STEPS, model.dtype.name)
            timers["transformers"] = stack.enter_context(measure.torch_timer(torch_python, *job))
        seconds = {name: x / _STEPS for name, x in measure.medians(timers, repeats).items()}
    row = {"tokens": context, "inputs": "synthetic cache", "seconds": seconds.pop("ours")}
    return row | {"baseline_seconds": seconds}
