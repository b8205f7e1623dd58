"""A chat's messages, in every form that transformers' templates take."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

type Message = dict[str, Any]
type Messages = Iterable[object]  # Of mappings, dataclasses or pydantic models.


def plain(value: object) -> Any:
    """A copy in dicts, lists and tuples, so that every string in it can be reached."""
    if isinstance(value, Mapping):
        return {name: plain(x) for name, x in value.items()}
    if isinstance(value, list):
        return [plain(x) for x in value]
    if isinstance(value, tuple):
        return tuple(plain(x) for x in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {x.name: plain(getattr(value, x.name)) for x in dataclasses.fields(value)}
    if callable(model_dump := getattr(value, "model_dump", None)):
        return plain(model_dump())
    return value


def checked(messages: Messages) -> list[Message]:
    """Plain copies. Each has a role, and which other fields it needs is the template's affair."""
    if isinstance(messages, str | Mapping):
        raise TypeError(f"messages must be a list of dicts, got a {type(messages).__name__}")
    copies = [plain(x) for x in messages]
    for number, message in enumerate(copies):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise TypeError(
                f"messages[{number}] must be a dict with a string 'role', such as "
                f"{{'role': 'user', 'content': 'Hello'}}, got {message!r:.80}"
            )
    return copies


def text_of(message: Message) -> str:
    """Its content, or the text among its parts."""
    return "".join(filter(None, map(_text_in, _parts_of(message))))


def is_only_text(message: Message) -> bool:
    return not message.get("tool_calls") and None not in map(_text_in, _parts_of(message))


def _parts_of(message: Message) -> list[object]:
    content = message.get("content")
    if content is None:
        return []
    return list(content) if isinstance(content, list | tuple) else [content]


def _text_in(part: object) -> str | None:
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else None
