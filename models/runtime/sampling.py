"""How the next token is chosen."""

import math
import numbers
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from anchor_jax.models.hub import Source
from anchor_jax.models.runtime import generation_config
from anchor_jax.models.runtime.answer import checked_stops


class Sampling(NamedTuple):
    """All traced, so that a new setting costs no compile."""

    key: jax.Array
    temperature: Any
    top_p: Any
    top_k: Any = 0  # 0 is all.
    repetition_penalty: Any = 1.0

    @classmethod
    def checked(
        cls,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        repetition_penalty: float = 1.0,
        seed: int = 0,
    ) -> "Sampling":
        if not 0 <= seed < 2**32:
            raise ValueError(f"seed must be from 0 to 2**32 - 1, got {seed}")
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, got {temperature}")
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        if not (top_k is None or (isinstance(top_k, numbers.Integral) and top_k >= 0)):
            raise ValueError(f"top_k must be a whole number, with 0 or None for all, got {top_k!r}")
        if not 1e-6 <= repetition_penalty <= 1e6:
            raise ValueError(
                f"repetition_penalty must be from 1e-6 to 1e6, got {repetition_penalty}"
            )
        floats = np.array(
            [min(temperature, 1e30), max(top_p, 1e-30), repetition_penalty], np.float32
        )
        count = np.int32(min(top_k or 0, 2**30))
        return cls(jax.random.key(seed), floats[0], floats[1], count, floats[2])


def checkpoint_sampling(
    name_or_folder: str | os.PathLike[str], *, revision: str | None = None
) -> dict[str, Any]:
    """A checkpoint's settings of generation, as transformers reads them, but for the length.

        generate(model, [prompt], tokenizer=tokenizer, **checkpoint_sampling(name))

    They are in `generation_config.json`, or in `config.json` if there is no such file. A setting
    that would change the tokens and cannot be honoured is refused.
    """
    source = Source.of(name_or_folder, revision)
    fields, origin = generation_config.read(source), f"the generation config of {source.name!r}"
    generation_config.check_supported(fields, origin)
    settings = generation_config.sampling_of(fields)
    try:
        Sampling.checked(**settings)
        if stops := checked_stops(fields.get("stop_strings", ())):
            settings["stop_strings"] = stops
    except (TypeError, ValueError) as error:
        raise ValueError(f"{origin} has {fields}: {error}") from error
    return settings


@jax.jit
def sample(
    logits: jax.Array, sampling: Sampling, step: int, seen: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """A token for each row of logits, or -1 where they are not finite; and its log-probability.

    That is the model's own, before any setting. `seen`, bool [B, vocab], is what gets the penalty.
    """
    key, temperature, top_p, top_k, penalty = sampling
    scores = logits
    if seen is not None:
        scores = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)

    def likeliest(scaled: jax.Array) -> jax.Array:
        ranked = -jnp.sort(-scaled)
        least = ranked[:, (jnp.minimum(top_k, ranked.shape[1]) - 1) % ranked.shape[1], None]
        shares = jax.nn.softmax(jnp.where(ranked >= least, ranked, -jnp.inf))
        is_in = (ranked >= least) & ((jnp.cumsum(shares, -1) - shares < top_p) | (top_p == 1))
        least = jnp.where(is_in, ranked, jnp.inf).min(-1, keepdims=True)
        return jnp.where(scaled >= least, scaled, -jnp.inf)

    def draw() -> jax.Array:
        scaled = (scores - scores.max(-1, keepdims=True)) / temperature
        scaled = lax.cond((top_p < 1) | (top_k > 0), likeliest, lambda x: x, scaled)
        return jax.random.categorical(jax.random.fold_in(key, step), scaled)

    # XLA would divide by a subnormal temperature as by zero.
    chosen = lax.cond(temperature >= np.finfo(np.float32).tiny, draw, lambda: scores.argmax(-1))
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), chosen[:, None], 1)[:, 0]
    return jnp.where(jnp.isfinite(logits).all(-1), chosen, -1).astype(jnp.int32), logprobs
