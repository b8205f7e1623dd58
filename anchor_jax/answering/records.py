"""A JSON Lines file of prompts, or of questions about documents: checked, and kept on disk."""

import array
import contextlib
import dataclasses
import datetime
import difflib
import functools
import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, NamedTuple

from anchor_jax.models import LlamaConfig, Tokenizer
from anchor_jax.models.runtime import prompts
from anchor_jax.models.transcript import Transcript
from anchor_jax.system import files, progress

NO_DOCUMENT = 0  # In place of a document's hash.
_FIELDS = ("prompt", "document", "question")
_MOST_NAMED = 12  # Of the other fields, in a note.


class Question(NamedTuple):
    """What a record asks. A record's `prompt` is a question with no document."""

    text: str
    document: str | None


@dataclasses.dataclass(frozen=True)
class Prompter:
    """Makes the tokens that a conversation's first question has. It needs no weights."""

    tokenizer: Tokenizer
    config: LlamaConfig
    raw: bool | None
    variables: Mapping[str, object]
    day: datetime.date | None  # For a template that prints the date. None is as in a conversation.

    def pinned(self) -> "Prompter":
        """With its day fixed, so that midnight changes no prompt. Raises if it can make none."""
        return dataclasses.replace(self, day=self.transcript().day)

    def transcript(self, document: str | None = None) -> Transcript:
        transcript = Transcript(
            self.tokenizer,
            self.config.max_position_embeddings,
            document=document,
            raw=self.raw,
            variables=self.variables,
        )
        transcript.day = self.day or transcript.day
        return transcript

    def prompt(self, question: Question) -> list[int]:
        transcript = self.transcript(question.document)
        return transcript.prompt(transcript.question(question.text))


class Records:
    """A file's records, by their number from 0. Memory holds 16 bytes of each.

    Their lines are copied to a temporary file. So the input may be a pipe, may have any encoding,
    and may change while it is being answered.

    Attributes:
        lengths: The tokens in each record's prompt.
        documents: A hash of each record's document, or `NO_DOCUMENT`.
        digest: Of the lines, whatever their encoding and their endings.
    """

    def __init__(self, copy: IO[bytes]) -> None:
        self.lengths = array.array("I")
        self.documents = array.array("Q")
        self.digest = hashlib.sha256()
        self._copy = copy
        self._starts = array.array("I")  # Of the lines in the copy. A file's limit bounds them.

    def __len__(self) -> int:
        return len(self._starts)

    def line(self, number: int) -> bytes:
        """The record as it was spelt, in UTF-8, from its `{` to its `}`."""
        self._copy.seek(self._starts[number])
        return self._copy.readline().removesuffix(b"\n")

    def question(self, number: int) -> Question:
        place = f"record {number + 1}"
        return _question_of(files.parse_record(self.line(number).decode(), place), place)

    def add(self, line: str, document: str | None, length: int) -> None:
        """All are added before any is read."""
        data = f"{line}\n".encode()
        self.lengths.append(length)
        self.documents.append(_hash_of(document))
        self.digest.update(data)
        self._starts.append(self._copy.tell())
        try:
            self._copy.write(data)
            self._copy.flush()
        except OSError as error:
            raise OSError(
                f"the records could not be copied to {tempfile.gettempdir()}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder"
            ) from error


@contextlib.contextmanager
def checked(path: str, prompter: Prompter, out_field: str) -> Iterator[Records]:
    """Reads all of `path`, and raises at the first record that could not be answered."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115 (closed below)
    try:
        records = Records(copy)
        with progress.stage(f"Checking {path}"):
            unread = _fill(records, path, prompter, out_field)
        if unread:
            progress.note(f"These fields are kept, and not shown to the model: {unread!s:.300}")
        yield records
    finally:
        with contextlib.suppress(OSError):  # A write that found the disk full would fail again.
            copy.close()


def _fill(records: Records, path: str, prompter: Prompter, out_field: str) -> list[str]:
    """Returns the names of the first few fields that are no part of a prompt."""
    unread: list[str] = []
    for place, line in files.record_lines(path):
        record = files.parse_record(line, place)
        question = _question_of(record, place)
        if out_field in record:
            raise ValueError(
                f"{place} has a field {out_field!r}, which is where its answer would go; "
                "give --out-field another name"
            )
        try:
            prompt = prompter.prompt(question)
            prompts.aligned(prompter.config, [prompt], None)  # The model must know each token.
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error
        records.add(line, question.document, len(prompt))
        unread += [name for name in record if name not in _FIELDS and name not in unread]
        del unread[_MOST_NAMED:]
    return unread


def _question_of(record: Mapping[str, object], place: str) -> Question:
    # A table that holds both kinds of record is exported with its spare cells null or empty.
    given = [name for name in _FIELDS if record.get(name) not in (None, "")]
    for name in record:
        if (meant := _meant_by(name)) is not None and meant not in given:
            raise ValueError(
                f"{place} has a field {name!r}, which is not read; "
                f"name it {meant!r}, or something less like that"
            )

    if "prompt" in given and len(given) > 1:
        raise ValueError(
            f"{place} has both 'prompt' and {given[1]!r}; "
            "keep a 'prompt', or a 'document' and a 'question', and rename the rest"
        )
    if given == ["prompt"] or (not given and "prompt" in record):
        return Question(_text_of(record, "prompt", place), None)
    if "document" in record and "question" in record:
        return Question(_text_of(record, "question", place), _text_of(record, "document", place))
    raise ValueError(
        f"{place} needs a 'prompt', or a 'document' and a 'question'; it has {list(record)!s:.200}"
    )


def _text_of(record: Mapping[str, object], name: str, place: str) -> str:
    text = files.string_field(place, record, name)
    if not text.strip():
        raise ValueError(f"{place}: the {name} is empty")
    return text


@functools.lru_cache(maxsize=256)
def _meant_by(name: str) -> str | None:
    """The field that `name` misspells, if any. Names like `prompt_id` misspell none."""
    word = name.strip().lower()
    if name in _FIELDS or not word.isalpha():
        return None
    as_long = [field for field in _FIELDS if abs(len(field) - len(word)) <= 1]
    return next(iter(difflib.get_close_matches(word, as_long, cutoff=0.8)), None)


def _hash_of(document: str | None) -> int:
    if document is None:
        return NO_DOCUMENT
    return int.from_bytes(hashlib.sha256(document.encode()).digest()[:8])
