"""Keeps text as text on a terminal."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """With control characters spelt out as JSON would, but for tabs and line ends."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


class _Plain:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        return self._stream.write(plain(text).encode(encoding, "backslashreplace").decode(encoding))

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


@contextlib.contextmanager
def plain_output() -> Iterator[None]:
    """Standard output spells out control characters, and those that its encoding lacks."""
    with contextlib.redirect_stdout(_Plain(sys.stdout)):  # type: ignore[type-var]
        yield
