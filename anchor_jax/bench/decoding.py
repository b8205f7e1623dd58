"""The time for one generated token, after a synthetic cache."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.bench import measure
from anchor_jax.bench.rows import Row
from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.models import Llama
from anchor_jax.models.decoder import long_rope
from anchor_jax.models.decoder.experts import Experts
from anchor_jax.models.runtime import cache as caches
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.decoding import decode_step
from anchor_jax.models.runtime.sampling import Sampling
from anchor_jax.system import progress

CONTEXTS = (1024, 8192)
_STEPS = 8
_MOST_BYTES = 1 << 30  # Of the array that measures the bandwidth. No cache holds as much.


def run(model: Llama, name: str, context: int, repeats: int, torch_python: str | None) -> Row:
    """One row of results. The last of the timed tokens makes the context that long."""
    prompts.check_fits(model.config, context)
    if context <= _STEPS:
        raise ValueError(f"--decode times {_STEPS} tokens, so --tokens must be more, got {context}")
    dense = model.with_attention(None)
    before = context - _STEPS  # The keys that the cache starts with.
    shape = caches.shape_for(model.config, 1, context)  # The layers come first.
    # All layers alike: a long cache has 2**32 entries, and drawing them takes as much room again.
    drawn = (jax.random.normal(jax.random.key(seed), shape[1:], model.dtype) for seed in range(2))
    keys, values = (jnp.broadcast_to(layer, shape) for layer in drawn)
    greedy = Sampling.checked()
    seen = np.zeros((1, model.config.vocab_size), bool)  # [B, V]
    switch = model.config.rope.switch

    def ours() -> float:
        nonlocal keys, values  # A step consumes them, so the next run takes those that it leaves.
        cache = KVCache(
            keys,
            values,
            jnp.array([before], jnp.int32),
            None if switch is None else long_rope.empty(1, switch),
        )
        token = np.zeros(1, np.int32)
        clock = progress.Stopwatch()
        for step in range(_STEPS):
            latest, cache = decode_step(
                dense, token, np.ones(1, np.int32), cache, greedy, step, seen
            )
            token, _ = jax.device_get(latest)  # As `stream` does.
            if token[0] < 0:
                raise FloatingPointError("decoding's logits are not finite, so it gets no figure")
        keys, values = cache.keys, cache.values
        return clock.seconds

    with progress.stage("Compiling"):
        ours()
    with contextlib.ExitStack() as stack:
        timers: dict[str, measure.Timer] = {"ours": ours}
        if torch_python is not None:
            job = ("decoding", name, before, _STEPS, model.dtype.name)
            timers["transformers"] = stack.enter_context(measure.torch_timer(torch_python, *job))
        seconds = {name: x / _STEPS for name, x in measure.medians(timers, repeats).items()}
    read_bytes = bytes_to_read(model, context)
    speed = measure.bandwidth(min(read_bytes, _MOST_BYTES), repeats)
    return {
        "tokens": context,
        "inputs": "synthetic cache",
        "seconds": seconds.pop("ours"),
        "baseline_seconds": seconds,
        "read_bytes": read_bytes,
        "bytes_per_second": speed,
        "read_seconds": read_bytes / speed,
    }


def bytes_to_read(model: Llama, context: int) -> int:
    """The least that a token needs: the weights that it uses, and what it sees of the cache."""

    def size(tree: object) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    config = model.config
    mlp = model.layers.mlp
    weights = size(model) - (0 if model.lm_head is None else size(model.embed_tokens))
    if isinstance(mlp, Experts):
        an_expert = size((mlp.gate_proj, mlp.up_proj, mlp.down_proj)) // mlp.count
        weights -= an_expert * (mlp.count - mlp.chosen)
    keys = sum(min(context, layer.sliding_window or context) for layer in config.layers)
    a_key = config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    return weights + 2 * keys * a_key
