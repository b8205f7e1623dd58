"""The file of answers, and the journal from which it is written.

Answers come in any order, and each batch of them is first appended to the journal:

    {"format": "anchor-jax journal", "version": 1, "day": "2025-01-31", "run": {...}}
    7 {"text": "Paris.", ...}      A record's number from 0, and its answer.
    2 {"text": "Yes.", ...}
                                   An empty line ends a batch. Until then, none of it counts.

The output then grows by the records whose turn has come. So wherever a run is killed, the output
is a start of what the records and the journal spell, and the next run need only append the rest.
"""

import array
import contextlib
import datetime
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import filelock

from anchor_jax.answering.records import Records

_FORMAT = "anchor-jax journal"
_VERSION = 1
_OPENING = json.dumps({"format": _FORMAT}).removesuffix("}").encode()  # Of every version.
_ENTRY = re.compile(rb"(\d{1,10}) (\{.*\})\n")
_END_OF_BATCH = b"\n"
_UNANSWERED = 0  # In place of an answer's offset in the journal.
# JSON lets these stand bare, but a terminal obeys some, and some readers end a line at others.
_UNSAFE = re.compile(r"[\x7f-\x9f\u2028\u2029]")


class Header(NamedTuple):
    """The journal's first line."""

    day: datetime.date  # That which the prompts have, if the chat template prints the date.
    run: Mapping[str, object]  # All that the answers depend on, by name.

    def spelt(self) -> bytes:
        about = {"format": _FORMAT, "version": _VERSION, "day": str(self.day), "run": self.run}
        return f"{json.dumps(about)}\n".encode()


def journal_of(out: Path) -> Path:
    return Path(f"{os.path.realpath(out)}.journal")


def earlier_header(out: Path) -> Header | None:
    """That of the run which has answers in `out`, if any has. Raises if it holds anything else."""
    journal = journal_of(out)
    if out.exists() and not out.is_file():
        raise ValueError(f"--out must be a regular file, for a run to resume from; {out} is not")
    if not journal.parent.is_dir():
        raise ValueError(f"--out must be in a folder that exists, got {out}")
    header = _read_header(journal)
    if not out.exists():  # To delete the output is to start again.
        return None
    if not out.stat().st_size:
        return header if header and _has_a_batch(journal) else None
    if header is None:
        raise ValueError(
            f"{out} is not empty, and no {journal.name} says that it holds this run's answers; "
            "delete it, or choose another --out"
        )
    return header


@contextlib.contextmanager
def claimed(out: Path, header: Header, records: Records, field: str) -> Iterator["Output"]:
    """Holds an output that is new, empty or this same run's. Any other is left untouched."""
    earlier_header(out)  # Refuses before a journal is created.
    try:
        lock = filelock.FileLock(f"{journal_of(out)}.lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise ValueError(f"another process is answering into {out}") from error

    with lock:  # A kill releases it too.
        if (earlier := earlier_header(out)) is not None:
            _check_same(out, earlier, header)
        else:
            # The journal is as private as the output.
            mode = out.stat().st_mode & 0o777 if out.exists() else 0o666
            os.close(os.open(journal_of(out), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode))
            _append(journal_of(out), 0, [header.spelt()])
            _append(out, 0, [])
        yield Output(out, records, field)


class Output:
    """Takes answers in any order, and writes the records in theirs, each with its answer."""

    def __init__(self, out: Path, records: Records, field: str) -> None:
        self._out = out
        self._journal = journal_of(out)
        self._records = records
        self._field = _spelt(field)
        self._offsets = array.array("Q", [_UNANSWERED]) * len(records)
        self._written = 0  # Records that the output holds whole.
        self._out_bytes = out.stat().st_size
        with self._journal.open("rb") as journal:
            self._journal_bytes = len(journal.readline())  # Up to the end of its last whole batch.

        # Nothing is changed until both files have been found sound.
        self._read_batches()
        half_written = self._check_output()
        if self._journal_bytes < self._journal.stat().st_size:
            os.truncate(self._journal, self._journal_bytes)
        self._write_ready(skip=half_written)

    @property
    def answered(self) -> int:
        return len(self._offsets) - self._offsets.count(_UNANSWERED)

    def has(self, number: int) -> bool:
        return self._offsets[number] != _UNANSWERED

    def answers(self) -> Iterator[dict[str, object]]:
        """In the records' order, as far as they go."""
        return (json.loads(answer) for _, answer in self._ready_answers(0))

    def add(self, answers: Mapping[int, Mapping[str, object]]) -> None:
        """One batch's, by their records' numbers. They are on disk when this returns."""
        entries = [b"%d %s\n" % (number, _spelt(answer)) for number, answer in answers.items()]
        _append(self._journal, self._journal_bytes, [*entries, _END_OF_BATCH])
        self._read_batches()
        self._write_ready()

    def _read_batches(self) -> None:
        """Takes in the journal's whole batches, after those that it knows."""
        batch: dict[int, int] = {}  # By a record's number, its entry's offset.
        with self._journal.open("rb") as journal:
            offset = journal.seek(self._journal_bytes)
            for line in journal:
                entry = _ENTRY.fullmatch(line)
                if entry and int(entry[1]) < len(self._records):
                    batch[int(entry[1])] = offset
                elif line == _END_OF_BATCH:
                    for number, start in batch.items():
                        self._offsets[number] = start
                    batch.clear()
                    self._journal_bytes = offset + len(line)
                elif line.endswith(b"\n"):  # A kill leaves only a line with no end.
                    raise ValueError(
                        f"{self._journal} is damaged at byte {offset:,}; "
                        f"delete {self._out} to start again"
                    )
                offset += len(line)

    def _check_output(self) -> int:
        """Counts the records that the output holds. Returns the bytes that it has of the next."""
        with self._out.open("rb") as file:
            for line in self._ready_lines():
                held = file.read(len(line))
                if held != line:
                    break
                self._written += 1
            else:  # Nothing may follow.
                line = b""
                held = file.read(1)
        if not line.startswith(held):
            raise ValueError(
                f"{self._out}, line {self._written + 1} is not what this run wrote there; "
                "delete the file to start again, or choose another --out"
            )
        return len(held)

    def _write_ready(self, skip: int = 0) -> None:
        """Appends the records whose turn has come, less the first one's first `skip` bytes."""

        def pieces(skip: int) -> Iterator[bytes]:
            for line in self._ready_lines():
                yield line[skip:]
                skip = 0
                self._written += 1

        if self._written < len(self._records) and self.has(self._written):
            self._out_bytes = _append(self._out, self._out_bytes, pieces(skip))

    def _ready_lines(self) -> Iterator[bytes]:
        """The output's next lines, up to the first record that has no answer."""
        for number, answer in self._ready_answers(self._written):
            # Spliced as text, so that every other field stays exactly as it was spelt.
            fields = self._records.line(number).removesuffix(b"}")
            yield b"%s, %s: %s}\n" % (fields, self._field, answer)

    def _ready_answers(self, first: int) -> Iterator[tuple[int, bytes]]:
        """Each record's number and its answer's JSON, from `first` up to one that has none."""
        with self._journal.open("rb") as journal:
            for number in itertools.takewhile(self.has, range(first, len(self._records))):
                journal.seek(self._offsets[number])
                _, answer = journal.readline().rstrip().split(b" ", 1)
                yield number, answer


def _has_a_batch(journal: Path) -> bool:
    with journal.open("rb") as file:
        return _END_OF_BATCH in file


def _read_header(journal: Path) -> Header | None:
    """None if there is no journal, or if a run was killed before it had written this much."""
    if not journal.exists():
        return None
    not_ours = ValueError(f"{journal} is not a run's journal; move it, or choose another --out")
    if not journal.is_file():
        raise not_ours
    with journal.open("rb") as file:
        if not _OPENING.startswith(file.read(len(_OPENING))):
            raise not_ours
        file.seek(0)
        line = file.readline()
    if not line.endswith(b"\n"):
        return None
    try:
        about = json.loads(line)
        if about["version"] == _VERSION:
            return Header(datetime.date.fromisoformat(about["day"]), dict(about["run"]))
    except (ValueError, KeyError, TypeError) as error:
        raise not_ours from error
    raise ValueError(
        f"{journal} has format version {about['version']!r}, and this anchor-jax reads {_VERSION}; "
        "upgrade it, or choose another --out"
    )


def _check_same(out: Path, earlier: Header, header: Header) -> None:
    theirs = {"day": str(earlier.day), **earlier.run}
    ours = {"day": str(header.day), **header.run}
    differences = [
        f"{name} {theirs.get(name)!s:.80}, not {ours.get(name)!s:.80}"
        for name in ours | theirs
        if json.dumps(theirs.get(name)) != json.dumps(ours.get(name))
    ]
    if differences:
        raise ValueError(
            f"{out} holds the answers of another run, which has {'; '.join(differences)}. "
            "Repeat its command to resume it, or choose another --out"
        )


def _append(path: Path, size: int, pieces: Iterable[bytes]) -> int:
    """To a file that must have `size` bytes. Returns how many it has then."""
    try:
        with path.open("ab") as file:
            if file.tell() != size:
                raise ValueError(f"another program has changed or deleted {path} during this run")
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
            return file.tell()
    except OSError as error:
        raise OSError(
            f"{path} could not be written: {error.strerror}. "
            "Once it can be, the same command goes on"
        ) from error


def _spelt(value: object) -> bytes:
    """As JSON that people can read, in any script."""
    text = json.dumps(value, ensure_ascii=False)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode()
