"""How the next token is chosen."""

import math
import numbers
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from anchor_jax.models.hub import Source
from anchor_jax.models.runtime import generation_config
from anchor_jax.models.runtime.answer import checked_stops


class Sampling(NamedTuple):
    """All traced, so that a new setting costs no compile."""

    seed: np.uint32 | np.ndarray  # Of the whole batch; or uint32 [B], of each sequence.
    temperature: np.float32
    top_p: np.float32
    top_k: np.int32  # 0 is all.
    repetition_penalty: np.float32

    @classmethod
    def checked(
        cls,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        repetition_penalty: float = 1.0,
        seed: int = 0,
    ) -> "Sampling":
        check_seed(seed)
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
        return cls(
            seed=np.uint32(seed),
            temperature=np.float32(min(temperature, 1e30)),
            top_p=np.float32(max(top_p, 1e-30)),
            top_k=np.int32(min(top_k or 0, 2**30)),
            repetition_penalty=np.float32(repetition_penalty),
        )


class Chosen(NamedTuple):
    tokens: jax.Array  # int32 [B]: -1 where the logits are not finite.
    logprobs: jax.Array  # float32 [B]: the model's own among the allowed, before any setting.


def check_seed(seed: int) -> None:
    if not np.issubdtype(np.asarray(seed).dtype, np.integer) or not 0 <= seed < 2**32:
        raise ValueError(f"seed must be from 0 to 2**32 - 1, and whole, got {seed}")


def checkpoint_sampling(
    name_or_folder: str | os.PathLike[str], *, revision: str | None = None
) -> dict[str, Any]:
    """A checkpoint's settings of generation, as transformers reads them, but for the length.

        generate(model, [prompt], tokenizer=tokenizer, **checkpoint_sampling(name))

    They are in `generation_config.json`, or in `config.json` if there is no such file. A setting
    that would change the tokens and cannot be honoured is refused.

    Args:
        name_or_folder, revision: As in `Llama.from_pretrained`.

    Returns:
        Keywords for `generate`, `stream` or `Conversation.ask`.
    """
    source = Source.of(name_or_folder, revision)
    fields = generation_config.read(source)
    origin = f"the generation config of {source.name!r}"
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
    logits: jax.Array,  # float32 [B, V]
    sampling: Sampling,
    step: int,  # How many tokens were chosen before. Each step draws anew.
    seen: jax.Array | None = None,  # bool [B, V]: the tokens that get the repetition penalty.
    allowed: jax.Array | None = None,  # bool [B, V]: the only ones that may be chosen.
) -> Chosen:
    """A token for each sequence."""
    is_finite = jnp.isfinite(logits).all(-1)
    if allowed is not None:
        logits = jnp.where(allowed, logits, -jnp.inf)
    scores = logits
    if seen is not None:
        penalty = sampling.repetition_penalty
        scores = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)

    # XLA would divide by a subnormal temperature as by zero.
    is_random = sampling.temperature >= np.finfo(np.float32).tiny
    tokens = lax.cond(is_random, lambda: _drawn(scores, sampling, step), lambda: scores.argmax(-1))

    logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], 1)[:, 0]
    return Chosen(jnp.where(is_finite, tokens, -1).astype(jnp.int32), logprobs)


def _drawn(scores: jax.Array, sampling: Sampling, step: int) -> jax.Array:
    """Tokens [B], from scores [B, V]."""
    scaled = (scores - scores.max(-1, keepdims=True)) / sampling.temperature
    has_cut = (sampling.top_p < 1) | (sampling.top_k > 0)
    scaled = lax.cond(has_cut, lambda: _likeliest(scaled, sampling), lambda: scaled)

    def draw(seed: ArrayLike, scaled: jax.Array) -> jax.Array:
        return jax.random.categorical(jax.random.fold_in(jax.random.key(seed), step), scaled)

    return (jax.vmap(draw) if sampling.seed.ndim else draw)(sampling.seed, scaled)


def _likeliest(scaled: jax.Array, sampling: Sampling) -> jax.Array:
    """Scores [B, V], with minus infinity for the tokens that `top_k` and then `top_p` cut off."""
    vocab_size = scaled.shape[1]
    ranked = -jnp.sort(-scaled)  # Axis 1 is now the rank, the likeliest first.
    last_rank = (jnp.minimum(sampling.top_k, vocab_size) - 1) % vocab_size  # A top_k of 0 wraps.
    is_in_top_k = ranked >= ranked[:, last_rank, None]

    probabilities = jax.nn.softmax(jnp.where(is_in_top_k, ranked, -jnp.inf))
    likelier = jnp.cumsum(probabilities, -1) - probabilities  # The sum over the ranks before.
    is_in_top_p = (likelier < sampling.top_p) | (sampling.top_p == 1)

    least = jnp.where(is_in_top_k & is_in_top_p, ranked, jnp.inf).min(-1, keepdims=True)  # [B, 1]
    return jnp.where(scaled >= least, scaled, -jnp.inf)
