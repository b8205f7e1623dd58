"""Reads users' text files, and writes files that an interruption cannot leave half done."""

import codecs
import collections
import contextlib
import hashlib
import io
import itertools
import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from anchor_jax.system import cluster, staging

MOST_BYTES = 512 << 20  # Of a file.
MOST_LINE = 8_000_000  # Characters.
MOST_DEPTH = 100  # Of JSON.
_PIECE = 1 << 16  # Bytes that are read at a time.


def read_bytes(path: str | Path) -> bytes:
    """`-` is standard input."""
    return b"".join(_byte_pieces(path))


def read_text(path: str | Path) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a BOM, with any line ending."""
    return "".join(_text_pieces(path))


def read_records(path: str | Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSON Lines file, after its place: `file, line 3`."""
    for place, line in record_lines(path):
        yield place, parse_record(line, place)


def record_lines(path: str | Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, stripped, after its place. The file is never held whole."""
    number = 0
    unfinished = ""
    for piece in itertools.chain(_text_pieces(path), ["\n"]):
        *lines, unfinished = (unfinished + piece).split("\n")
        for line in lines:
            number += 1
            if line := _checked_line(line, f"{path}, line {number}"):
                yield f"{path}, line {number}", line
        if len(unfinished) > MOST_LINE:  # Refuses it before the rest is read.
            _checked_line(unfinished, f"{path}, line {number + 1}")


def parse_record(line: str, place: str) -> dict[str, Any]:
    """One line's object. A key that comes twice is refused, since either might be meant."""
    try:
        record = json.loads(line, object_pairs_hook=_with_unique_keys)
    except RecursionError:
        raise _too_deep(place) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{place} is not valid JSON: {_cause_of(error)}") from error
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
    if not isinstance(record, dict):
        raise ValueError(f"{place} must be a JSON object, got {type(record).__name__}")
    _check_depth(record, place)
    return record


def string_field(place: str, record: Mapping[str, object], name: str) -> str:
    value = record.get(name)
    if not isinstance(value, str):
        found = json.dumps(value)[:40] if name in record else f"only {sorted(record)!s:.200}"
        raise ValueError(f"{place} needs a string {name!r}; it has {found}")
    return value


def parse_json(data: str | bytes, place: object) -> Any:
    try:
        content = json.loads(data)
    except RecursionError:
        raise _too_deep(place) from None
    except ValueError as error:
        raise ValueError(f"{place} is not valid JSON: {error}") from error
    _check_depth(content, place)
    return content


def write_atomically(path: Path, data: bytes) -> None:
    with staging.replacing(path) as staged:
        staged.write_bytes(data)


def write_json(path: Path, content: object) -> None:
    write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())


def _byte_pieces(path: str | Path) -> Iterator[bytes]:
    too_large = ValueError(f"{path} is over {MOST_BYTES >> 20} MiB, the limit for a file; split it")
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        if path != "-" and os.fstat(file.fileno()).st_size > MOST_BYTES:
            raise too_large
        size = 0  # A pipe tells its size only by ending.
        while piece := file.read(_PIECE):
            size += len(piece)
            if size > MOST_BYTES:
                raise too_large
            yield piece


def _text_pieces(path: str | Path) -> Iterator[str]:
    """The text in pieces, with a line feed for every line ending."""
    pieces = _byte_pieces(str(path))
    first = next(pieces, b"")
    characters = codecs.getincrementaldecoder(json.detect_encoding(first))()
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)

    digest = hashlib.sha256()
    line = 1
    is_blank = True
    for piece in itertools.chain([first], pieces, [b""]):
        try:
            text = decoder.decode(piece, final=not piece)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise ValueError(f"{path}, line {line} is not UTF-8 text; save it as UTF-8") from error
        if first.startswith(b"%PDF-") or "\0" in text:
            raise ValueError(
                f"{path} is not a text file in UTF-8; extract its text, and save it so"
            )
        digest.update(piece)
        line += text.count("\n")
        is_blank = is_blank and not text.strip()
        yield text
    cluster.check_same(digest.digest(), path)
    if is_blank:
        raise ValueError(f"{path} is empty")


def _checked_line(line: str, place: str) -> str:
    stripped = line.removeprefix("\ufeff").strip()  # Files that were joined keep their BOMs.
    if stripped.startswith("["):
        raise ValueError(
            f"{place} starts a JSON array, but each line must be a JSON object; "
            "jq -c '.[]' converts such a file"
        )
    if len(line) > MOST_LINE:
        raise ValueError(f"{place} is over {MOST_LINE:,} characters, the limit for a line")
    return stripped


def _cause_of(error: json.JSONDecodeError) -> str:
    """Its own message would call every line of a file line 1."""
    if error.pos >= len(error.doc):
        return "it ends too soon, and each record must be whole on one line"
    around = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    return f"{error.msg.removesuffix(' at')} at column {error.colno}, in {around!r}"


def _with_unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.80} comes more than once in an object; keep one")
    return entries


def _check_depth(content: object, place: object) -> None:
    level = [content] if isinstance(content, dict | list) else []  # The containers of one depth.
    for _ in range(MOST_DEPTH):
        members = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for x in itertools.chain.from_iterable(members) if isinstance(x, dict | list)]
        if not level:
            return
    raise _too_deep(place)


def _too_deep(place: object) -> ValueError:
    return ValueError(f"{place} is nested over {MOST_DEPTH} deep, the limit for JSON")
