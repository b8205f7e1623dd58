"""Where a generation for the harness ends, and its text, by the rules of `HFLM`."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence

from lm_eval.api.instance import Instance
from lm_eval.models.utils import postprocess_generated_text

from anchor_jax.evaluation.harness_loading import LibraryTokenizer

# A stop is looked for in as many of the latest tokens as spell it, and this many more.
_LOOKBACK = 2


@dataclasses.dataclass(frozen=True)
class Ending:
    """Unlike `generate`'s stops, these see special tokens, and a stop token is in the text."""

    tokenizer: LibraryTokenizer
    stop_tokens: Sequence[int]
    stop_strings: list[str]
    think_end_token: str | int | None

    def text(self, generated: Iterable[int]) -> str:
        """Takes tokens up to the first stop, and returns their text after any thinking."""
        tokens = self._until_stop(generated)
        if not isinstance(self.think_end_token, int):
            text = self.tokenizer.decode(tokens, skip_special_tokens=True)
            return postprocess_generated_text(text, self.stop_strings, self.think_end_token)
        ends = [at + 1 for at, token in enumerate(tokens) if token == self.think_end_token]
        text = self.tokenizer.decode(tokens[max(ends, default=0) :], skip_special_tokens=True)
        return postprocess_generated_text(text.lstrip(), self.stop_strings, None)

    def _until_stop(self, generated: Iterable[int]) -> list[int]:
        windows = {
            stop: len(self.tokenizer.encode(stop, add_special_tokens=False)) + _LOOKBACK
            for stop in self.stop_strings
        }
        tokens: list[int] = []
        for token in generated:
            tokens.append(token)
            if token in self.stop_tokens or any(
                stop in self.tokenizer.decode(tokens[-window:]) for stop, window in windows.items()
            ):
                break
        return tokens


def seeds(requests: Sequence[Instance], seed: int) -> list[int]:
    """One for each request, from its own arguments, so that no other request moves its draws.

    The harness lists a request once for each of its `repeats`, and those must differ.
    """
    found: list[int] = []
    repeats: dict[int, int] = {}
    for request in requests:
        repeat = repeats[id(request)] = repeats.get(id(request), -1) + 1
        spelt = json.dumps([seed, repeat, request.args], sort_keys=True)
        found.append(int.from_bytes(hashlib.sha256(spelt.encode()).digest()[:4]))
    return found


def max_new_tokens(fields: Mapping[str, int], max_gen_toks: int, prompt_length: int) -> int:
    """`fields` has the checkpoint's `max_new_tokens` and the task's `max_length`, if any."""
    if "max_new_tokens" in fields:
        return fields["max_new_tokens"]
    if "max_length" not in fields:
        return max_gen_toks
    if fields["max_length"] <= prompt_length:
        raise ValueError(
            f"the task's max_length of {fields['max_length']:,} counts the prompt, which has "
            f"{prompt_length:,} tokens; give max_gen_toks"
        )
    return fields["max_length"] - prompt_length
