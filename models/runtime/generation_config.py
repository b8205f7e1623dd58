"""What each field of transformers' `GenerationConfig` means here.

A field is honoured, is harmless, or is refused at the values that would change the tokens.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from anchor_jax.models.hub import Source
from anchor_jax.models.labels import Labels
from anchor_jax.models.labels import read as read_labels
from anchor_jax.models.weights import tuned

# With transformers' defaults.
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 50, "repetition_penalty": 1.0}
_HONOURED = (*_SAMPLING, "do_sample", "stop_strings", "eos_token_id")
_HARMLESS = (
    # The caller gives the length, and the whole prompt.
    *("max_length", "max_new_tokens", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    # Only a beam search reads these, and that is refused.
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"),
    # The same tokens, by another route.
    *("use_cache", "cache_config", "max_cache_len", "prefill_chunk_size", "renormalize_logits"),
    *("compile_config", "disable_compile", "continuous_batching_config"),
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    # Logits that are not finite are an error here.
    "remove_invalid_values",
    # What is returned beside the tokens, and where the file came from.
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "transformers_version", "_from_model_config"),
)
# Each with the values that change nothing, beside None.
_REFUSED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "guidance_scale": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "constraints": (),
    "force_words_ids": (),
    "min_length": (0, 1),  # It counts the prompt.
    "min_new_tokens": (0,),
    "max_time": (),
    "exponential_decay_length_penalty": (),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "forced_bos_token_id": (),
    "force_bos_token_to_be_generated": (False,),
    "forced_eos_token_id": (),
    "bad_words_ids": ([],),
    "sequence_bias": ([], {}),
    "suppress_tokens": ([],),
    "begin_suppress_tokens": ([],),
    "token_healing": (False,),
    "watermarking_config": (),
    "is_assistant": (False,),
    "assistant_ensemble_weight": (),
    "cache_implementation": (  # All but "quantized".
        *("dynamic", "static", "sliding_window", "hybrid", "hybrid_chunked", "paged"),
        *("offloaded", "offloaded_static", "offloaded_hybrid", "offloaded_hybrid_chunked"),
    ),
}
# Greedy decoding never reads these.
_REFUSED_IN_SAMPLING: dict[str, tuple[object, ...]] = {
    "min_p": (0,),
    "top_h": (0,),
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
}
FIELDS = frozenset((*_HONOURED, *_HARMLESS, *_REFUSED, *_REFUSED_IN_SAMPLING))


@dataclasses.dataclass(frozen=True)
class Kept:
    """A checkpoint's fields and labels, on its model. The fields never cost a compile."""

    fields: dict[str, Any] | None = dataclasses.field(default=None, compare=False)
    # Compared, or a `jit` that returns a model could give it the labels of another.
    labels: Labels | None = None

    @classmethod
    def of(cls, source: Source) -> "Kept":
        return cls(read(source), read_labels(source, tuned.may_have_labels(source)))


def read(source: Source) -> dict[str, Any]:
    """The fields that a checkpoint sets: in `generation_config.json`, or else in `config.json`."""
    if source.find("generation_config.json"):
        return fields_of(source.json("generation_config.json"))
    config = source.json("config.json")
    return fields_of(config.get("text_config") or {}) | fields_of(config)


def fields_of[T](entries: Mapping[str, T]) -> dict[str, T]:
    """Those that are set. transformers reads no other entry."""
    return {name: x for name, x in entries.items() if name in FIELDS and x is not None}


def check_supported(fields: Mapping[str, object], origin: str) -> None:
    refused = _REFUSED | (_REFUSED_IN_SAMPLING if fields.get("do_sample") else {})
    for name, neutral in refused.items():
        if fields.get(name) not in (None, *neutral):
            cure = f"{neutral[0]!r} would work" if neutral else "leave it out"
            raise ValueError(
                f"{origin} sets {name} to {fields[name]!r}, which is not supported; {cure}"
            )


def sampling_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """As keywords of `generate`."""
    settings = _SAMPLING | {name: fields[name] for name in _SAMPLING if name in fields}
    if not fields.get("do_sample"):
        settings |= {"temperature": 0.0, "top_p": 1.0, "top_k": 0}
    return settings
