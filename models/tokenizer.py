"""Text to tokens and back, such that a user's text can never become a control token.

transformers reads the tokenizer's files and renders its chat template. It is given them as a plain
`tokenizer.json`, since its classes for each family rebuild, and change, what that file says.
"""

import datetime
import functools
import inspect
import json
import logging
import os
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from anchor_jax.models import prompt_format
from anchor_jax.models.controls import Controls
from anchor_jax.models.hub import Source
from anchor_jax.models.messages import Messages, checked, plain
from anchor_jax.system import files

TEMPLATE = "chat_template.jinja"
FILES = (
    *("tokenizer.json", "tokenizer_config.json", TEMPLATE),
    *("special_tokens_map.json", "added_tokens.json"),
)
_RESERVED = ("messages", "conversation", "chat_template", "tokenize")
_DAY = "the day"  # A variable of ours, whose name no template can have.
_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")  # Group 2 is the format.

type Variables = Mapping[str, object]  # Of a chat template.


class Tokenizer:
    """A checkpoint's tokenizer and chat template. Make one with `from_pretrained`.

    tokenizer = Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt = tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
    """

    def __init__(self, definition: str, template: str | None, named: Mapping[str, str]) -> None:
        backend = tokenizers.Tokenizer.from_str(definition)
        self._adopt(_library()(tokenizer_object=backend, chat_template=template, **named))

    @classmethod
    def from_pretrained(
        cls, name_or_folder: str | os.PathLike[str], *, revision: str | None = None
    ) -> "Tokenizer":
        """Loads a checkpoint's tokenizer.

        Args:
            name_or_folder: A name on the Hugging Face hub, or a folder with a `tokenizer.json`.
            revision: A branch, tag or commit on the hub.
        """
        source = Source.of(name_or_folder, revision, "tokenizer")
        tokenizer = cls.__new__(cls)
        tokenizer._adopt(_loaded(source))
        if not tokenizer._library.chat_template and source.may_have(TEMPLATE):
            tokenizer._unreachable = source.name
        return tokenizer

    def _adopt(self, library: Any) -> None:
        self._library = library  # transformers' tokenizer.
        self._decoder = library.backend_tokenizer
        self._unreachable = ""  # The model's name, if an outage hides whether it has a template.
        self._decoder.no_truncation()
        self._decoder.no_padding()
        self._controls = Controls(
            self._decoder, library.all_special_tokens, str(library.chat_template)
        )
        self._special = self._controls.special
        section = library.init_kwargs.get(prompt_format.SECTION)
        self._format = prompt_format.PromptFormat.from_json(section)

    def encode(self, text: str, *, special_tokens: bool = True, trusted: bool = False) -> list[int]:
        """Plain text.

        Args:
            special_tokens: Adds those that the checkpoint puts around a sequence.
            trusted: The text has its own chat format, so its control tokens are read as such.
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, got {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"text is not valid Unicode at character {error.start}") from error
        if not trusted:
            return self._controls.encode(text, special_tokens)
        has_start = bool(self._library.bos_token) and text.startswith(self._library.bos_token)
        return self._decoder.encode(text, add_special_tokens=special_tokens and not has_start).ids

    def encode_chat(self, messages: Messages, /, **variables: object) -> list[int]:
        """Any messages that the template takes, up to where the assistant's answer starts.

        `variables` go to the template, such as `enable_thinking=False` or `tools=[...]`.
        """
        return encode_chat(self, messages, variables)

    def encode_prompt(
        self, text: str, *, raw: bool | None = None, **variables: object
    ) -> list[int]:
        """One message from the user; or plain text, if `raw` or if there is no chat template.

        By default, it is `raw` for a model that was tuned on plain text.
        """
        return encode_prompt(self, text, raw, variables)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text, less special tokens."""
        return self._decoder.decode([int(x) for x in tokens if int(x) not in self._special])

    def spell(self, token: int) -> str:
        """One token's text, even if it is special."""
        return self._decoder.decode([token], skip_special_tokens=False)

    def decode_stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text in pieces that add up to what `decode` gives, each as soon as it is certain."""
        pieces = Pieces(self)
        yield from filter(None, map(pieces.add, tokens))
        if last := pieces.rest():
            yield last


class Pieces:
    """Decodes a token at a time. A piece is decoded after the one before, which it may lean on.

    Some decoders drop the space that a text starts with. If it `goes_on` from other text, it stays.
    """

    def __init__(self, tokenizer: Tokenizer, goes_on: bool = False) -> None:
        self._tokenizer = tokenizer
        self._tokens = tokenizer.encode("a", special_tokens=False) if goes_on else []
        self._given = len(self._tokens)

    def add(self, token: int) -> str:
        spelling = self._tokenizer._decoder.id_to_token(int(token))
        if spelling is None or int(token) in self._tokenizer._special:
            return ""
        self._tokens.append(token)
        piece = self.rest()
        # A run of fallback bytes is decoded as one, and a later byte can spoil all of it.
        if not piece or piece.endswith("\ufffd") or re.fullmatch("<0x..>", spelling):
            return ""
        self._tokens = self._tokens[self._given :]
        self._given = len(self._tokens)
        return piece

    def rest(self) -> str:
        """What is held back."""
        decode = self._tokenizer.decode
        return decode(self._tokens)[len(decode(self._tokens[: self._given])) :]


def has_template(tokenizer: Tokenizer) -> bool:
    if tokenizer._unreachable:
        raise OSError(
            f"{tokenizer._unreachable}'s {TEMPLATE} is neither cached nor in reach, so its chat "
            "format is unknown. Connect to the hub once, or ask for raw text."
        )
    return bool(tokenizer._library.chat_template)


def is_chat(tokenizer: Tokenizer, raw: bool | None, variables: Variables) -> bool:
    """Whether prompts go through the chat template. With `raw=None`, as the model was tuned."""
    if not (tokenizer._format.raw if raw is None else raw) and has_template(tokenizer):
        return True
    if variables:
        raise ValueError(f"no chat template is used, so nothing reads {sorted(variables)}")
    return False


def encode_prompt(
    tokenizer: Tokenizer,
    text: str,
    raw: bool | None,
    variables: Variables,
    answer: str = "",
) -> list[int]:
    """With the start of the `answer`, which is tokenized as joined to it."""
    if is_chat(tokenizer, raw, variables):
        return encode_chat(tokenizer, [{"role": "user", "content": text}], variables, answer)
    return tokenizer.encode(text + answer)


def encode_chat(
    tokenizer: Tokenizer, messages: Messages, variables: Variables, answer: str = ""
) -> list[int]:
    controls = tokenizer._controls
    text = controls.rendered(
        functools.partial(render, tokenizer), checked(messages), _completed(tokenizer, variables)
    )
    return tokenizer.encode(text + controls.answer(answer), special_tokens=False)


def _completed(tokenizer: Tokenizer, variables: Variables) -> dict[str, object]:
    """As plain data, over those that the model was tuned with."""
    from transformers.utils import get_json_schema

    tuned = tokenizer._format
    completed = plain({_DAY: tuned.day, **tuned.variables, **variables})
    if completed.get("tools") is not None:
        completed["tools"] = [
            get_json_schema(x) if inspect.isroutine(x) else plain(x) for x in completed["tools"]
        ]
    return completed


def render(tokenizer: Tokenizer, messages: Messages, variables: Variables) -> str:
    """The template's text, in which nothing tells a message's control tokens from its own."""
    if not has_template(tokenizer):
        raise ValueError("this checkpoint has no chat template; use encode")
    if reserved := [name for name in variables if name in _RESERVED]:
        raise ValueError(f"{reserved[0]!r} cannot be a variable of the chat template")
    starts_answer = not variables.get("continue_final_message")
    options = {"add_generation_prompt": starts_answer, **variables, "tokenize": False}
    day = options.pop(_DAY, None)
    try:
        if isinstance(day, datetime.date):  # The library takes no function as a variable.
            template = tokenizer._library.get_chat_template(tools=options.get("tools"))
            options["chat_template"] = _DATE.sub(lambda x: json.dumps(day.strftime(x[2])), template)
        return tokenizer._library.apply_chat_template(list(messages), **options)
    except Exception as error:  # It comes with the checkpoint, and runs in Jinja's sandbox.
        raise ValueError(f"the checkpoint's chat template failed: {error}") from error


def on_day(day: datetime.date) -> dict[str, object]:
    """The variable that fixes the date for a template that prints it."""
    return {_DAY: day}


def first_tokens(tokenizer: Tokenizer, text: str, count: int, **options: bool) -> list[int]:
    """The first `count` of `encode(text)`. Only as much of the text is tokenized as it takes."""
    margin = 256  # A cut changes the tokens just before it.
    characters = 8 * count + 4096
    while True:
        tokens = tokenizer.encode(text[:characters], **options)
        if len(tokens) >= count + margin or characters >= len(text):
            return tokens[:count]
        characters *= 2


def check_fits(tokenizer: Tokenizer, text: str, context: int) -> None:
    """Refuses a text that is far too long, without tokenizing it all."""
    if len(text) > 16 * context and len(first_tokens(tokenizer, text, context + 1)) > context:
        raise ValueError(
            f"a text of {len(text):,} characters has more tokens than the model's context of "
            f"{context:,}; use less of it, or override max_position_embeddings"
        )


def end_of_turn(tokenizer: Tokenizer, messages: Messages, variables: Variables) -> int | None:
    """The special token that the template puts after an answer to them; or else any `eos_token`."""
    answer = "5820417396"  # Which no template has.
    chat = [*messages, {"role": "assistant", "content": answer}]
    closed = {"add_generation_prompt": False, "continue_final_message": False}
    text = render(tokenizer, chat, _completed(tokenizer, variables) | closed)
    after = text.rpartition(answer)[2] if answer in text else ""
    for token in tokenizer.encode(after, special_tokens=False, trusted=True):
        if token in tokenizer._special:
            return token
        if tokenizer.spell(token).strip():
            break
    return tokenizer._library.eos_token_id


def special_ids(tokenizer: Tokenizer, spellings: Iterable[str]) -> list[int]:
    return [x for x in map(tokenizer._decoder.token_to_id, spellings) if x in tokenizer._special]


def eos_ids(source: Source) -> list[int]:
    """The tokenizer's `eos_token`, if there is one. Most name its id, which spares loading them."""
    if source.find("tokenizer.json") is None:
        return []
    settings = source.json("tokenizer_config.json", required=False)
    if isinstance(listed := settings.get("added_tokens_decoder"), dict):
        for number, token in listed.items():
            if isinstance(token, dict) and token.get("content") == settings.get("eos_token", ()):
                return [int(number)]
    try:
        token = _loaded(source).eos_token_id
    except ValueError as error:  # The weights are of use without it.
        warnings.warn(
            f"generation will not stop at the tokenizer's eos_token: {error}", stacklevel=1
        )
        return []
    return [] if token is None else [token]


def _loaded(source: Source) -> Any:
    definition = source.require(FILES[0])
    with tempfile.TemporaryDirectory() as folder:
        for name in FILES:
            if (path := source.find(name)) and (name != TEMPLATE or path.stat().st_size):
                is_checked = name.endswith(".json") and path != definition
                text = json.dumps(source.json(name)) if is_checked else files.read_text(path)
                Path(folder, name).write_text(text, "utf-8")
        try:
            return _library().from_pretrained(folder)
        except Exception as error:  # The libraries raise nothing narrower.
            raise ValueError(f"{definition} is not a valid tokenizer: {error}") from error


@functools.cache
def _library() -> Any:
    """Imported on first use, and without its advice that PyTorch is missing."""
    logger = logging.getLogger("transformers")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        from transformers import PreTrainedTokenizerFast
    finally:
        logger.disabled = was_disabled
    return PreTrainedTokenizerFast
