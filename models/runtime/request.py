"""What a caller asks of generation, once it is checked."""

import dataclasses
from collections.abc import Iterable
from typing import TypedDict

import numpy as np

from anchor_jax.models.labels import FILE, Labels
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.answer import checked_stops
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.sampling import Sampling
from anchor_jax.models.tokenizer import Tokenizer, special_ids


class Settings(TypedDict, total=False):
    """The keywords of sampling and of stopping. `stream` says what they mean."""

    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int | None
    repetition_penalty: float
    stop_tokens: Iterable[int] | None
    stop_strings: str | Iterable[str]
    labels: bool
    seed: int


@dataclasses.dataclass(frozen=True)
class Request:
    """How to choose the new tokens, and when to stop."""

    max_new_tokens: int
    sampling: Sampling
    stop_tokens: list[int]
    stop_strings: list[str]
    tokenizer: Tokenizer | None
    labels: Labels | None  # If any, each answer is one of them.
    joins: bool = False  # The new text goes on from the prompt's, and so keeps its first space.

    @classmethod
    def checked(
        cls,
        model: Llama,
        tokenizer: Tokenizer | None,
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        repetition_penalty: float = 1.0,
        stop_tokens: Iterable[int] | None = None,
        stop_strings: str | Iterable[str] = (),
        labels: bool = True,
        seed: int = 0,
        **unknown: object,
    ) -> "Request":
        """From a caller's `Settings`."""
        if unknown:
            raise TypeError(f"{min(unknown)} is not a setting of sampling or of stopping")
        prompts.check_count("max_new_tokens", max_new_tokens)
        sampling = Sampling.checked(temperature, top_p, top_k, repetition_penalty, seed)

        stop_tokens = list(model.config.stop_tokens if stop_tokens is None else stop_tokens)
        if not all(isinstance(stop, int | np.integer) for stop in stop_tokens):
            raise TypeError(f"stop_tokens must be token ids, got {stop_tokens!r}; see stop_strings")
        stop_strings = checked_stops(stop_strings)
        if stop_strings and tokenizer is None:
            raise ValueError("stop_strings are found in the text, so give tokenizer= too")
        if tokenizer is not None:
            stop_tokens += special_ids(tokenizer, stop_strings)  # They are never in the text.
        held_to = _checked_labels(model, labels, max_new_tokens)
        return cls(max_new_tokens, sampling, stop_tokens, stop_strings, tokenizer, held_to)

    def with_seeds(self, seeds: Iterable[int]) -> "Request":
        """Each sequence of a batch then draws what it would draw alone with its own seed."""
        seeds = np.array(list(seeds), np.uint32)
        seed = seeds[0] if len(seeds) == 1 else seeds  # A lone prompt keeps its usual compile.
        return dataclasses.replace(self, sampling=self.sampling._replace(seed=seed))


def _checked_labels(model: Llama, is_wanted: bool, max_new_tokens: int) -> Labels | None:
    if not isinstance(is_wanted, bool):
        raise TypeError(f"labels must be True or False, got {is_wanted!r:.80}")
    labels = model._generation.labels
    if labels is None or not is_wanted:
        return None
    if (last := max(map(max, labels.choices))) >= model.config.vocab_size:
        raise ValueError(f"{FILE} has the token {last}, which is not in the model's vocabulary")
    if max_new_tokens < labels.most_tokens:  # The start of one label may be another.
        raise ValueError(
            f"max_new_tokens is {max_new_tokens}, and the model answers with labels of up to "
            f"{labels.most_tokens} tokens; allow that many, or give labels=False (--no-labels)"
        )
    return labels
