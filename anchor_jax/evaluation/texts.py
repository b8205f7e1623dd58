"""The texts that the commands run on."""

import dataclasses
import pydoc_data.topics

import numpy as np

from anchor_jax.models import Tokenizer
from anchor_jax.models import tokenizer as tokenizing
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.runtime import prompts
from anchor_jax.system import files, progress

DEFAULT_TOKENS = 8192


@dataclasses.dataclass(frozen=True)
class Text:
    content: str
    path: str | None  # None for Python's language reference.


def read(path: str | None) -> Text:
    if path is None:
        return Text("\n".join(pydoc_data.topics.topics.values()), None)
    return Text(files.read_text(path), path)


def first_tokens(
    text: Text, tokenizer: Tokenizer, config: LlamaConfig, count: int | None
) -> np.ndarray:
    """By default all of a user's text. The built-in one repeats to reach any count."""
    prompts.check_fits(config, count or 1)
    tokens = tokenizing.first_tokens(
        tokenizer, text.content, count or config.max_position_embeddings + 1
    )
    if text.path is None:
        count = count or min(DEFAULT_TOKENS, config.max_position_embeddings)
        if count > len(tokens):
            progress.note(f"The built-in text has {len(tokens):,} tokens, so it repeats.")
            tokens += tokenizer.encode(text.content, special_tokens=False) * (
                count // len(tokens) + 1
            )
    elif count is not None and count > len(tokens):
        progress.note(f"{text.path} has only {len(tokens):,} tokens; using them all.")
    elif count is None and len(tokens) > config.max_position_embeddings:
        raise ValueError(
            f"{text.path} has more tokens than the model's context of "
            f"{config.max_position_embeddings:,}; pass --tokens to use its start"
        )
    return prompts.aligned(config, [tokens[:count]], None)[0][0]


def two_parts(
    text: Text, tokenizer: Tokenizer, config: LlamaConfig, count: int | None
) -> tuple[np.ndarray, np.ndarray, str]:
    """A text's first tokens, as many others, and where those are from."""
    prompts.check_fits(config, count or 1)
    most = 2 * (count or DEFAULT_TOKENS)
    whole = tokenizing.first_tokens(tokenizer, text.content, most, special_tokens=False)
    usual = min(DEFAULT_TOKENS, config.max_position_embeddings, len(whole))
    first = first_tokens(text, tokenizer, config, count or usual)
    others, source = whole[len(first) :], "the next tokens"
    if len(others) < len(first):
        if text.path is None:
            raise ValueError(
                f"the built-in text has {len(whole):,} tokens, too few to hold {len(first):,} out; "
                "give a longer one with --file"
            )
        builtin = tokenizer.encode(read(None).content, special_tokens=False)
        others, source = builtin[-len(first) :], "Python's language reference"
    # Models lean on the token that the tokenizer puts first.
    marked, plain = (tokenizer.encode("a", special_tokens=x) for x in (True, False))
    others = [*marked[: marked.index(plain[0])], *others][: len(first)]
    return first, prompts.aligned(config, [others], None)[0][0], source
