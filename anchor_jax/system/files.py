"""Reads users' text files, and writes files that an interruption cannot leave half done."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anchor_jax.system import cluster, staging

MOST_BYTES, MOST_LINE, MOST_DEPTH = 512 << 20, 8_000_000, 100


def read_bytes(path: str | Path) -> bytes:
    """`-` is standard input."""
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        is_large = path != "-" and os.fstat(file.fileno()).st_size > MOST_BYTES
        data = bytearray()
        while not is_large and (piece := file.read(1 << 20)):
            data += piece
            is_large = len(data) > MOST_BYTES
    if is_large:
        raise ValueError(f"{path} is over {MOST_BYTES >> 20} MiB, the limit for a file; split it")
    return bytes(data)


def read_text(path: str | Path) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a BOM, with any line ending."""
    data = read_bytes(str(path))
    cluster.check_same(data, path)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line} is not UTF-8 text; save it as UTF-8") from error
    if text.startswith("%PDF-") or "\0" in text:
        raise ValueError(f"{path} is not a text file in UTF-8; extract its text, and save it so")
    if not text or text.isspace():
        raise ValueError(f"{path} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(data: str | bytes, place: object) -> Any:
    too_deep = ValueError(f"{place} is nested over {MOST_DEPTH} deep, the limit for JSON")
    try:
        content = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{place} is not valid JSON: {error}") from error
    level = [content]
    for _ in range(MOST_DEPTH):
        inner = (
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        )
        level = [y for x in inner for y in x if isinstance(y, dict | list)]
    if level:
        raise too_deep
    return content


def read_records(path: str | Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSON Lines file, after its place: `file, line 3`."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (line := line.removeprefix("\ufeff").strip()):
            continue
        place = f"{path}, line {number}"
        if line.startswith("["):
            raise ValueError(
                f"{place} starts a JSON array, but each line must be a JSON object; "
                "jq -c '.[]' converts such a file"
            )
        if len(line) > MOST_LINE:
            raise ValueError(f"{place} is over {MOST_LINE:,} characters, the limit for a line")
        if not isinstance(record := parse_json(line, place), dict):
            raise ValueError(f"{place} must be a JSON object, got {type(record).__name__}")
        yield place, record


def string_field(place: str, record: dict[str, Any], name: str) -> str:
    if not isinstance(record.get(name), str):
        found = json.dumps(record[name])[:40] if name in record else f"only {sorted(record)}"
        raise ValueError(f"{place} needs a string {name!r}; it has {found}")
    return record[name]


def write_atomically(path: Path, data: bytes) -> None:
    with staging.replacing(path) as staged:
        staged.write_bytes(data)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())
