"""Divides the records into jobs, so that a document is prefilled once, and runs those."""

import bisect
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anchor_jax.answering import output
from anchor_jax.answering.records import NO_DOCUMENT, Prompter, Records
from anchor_jax.models import Llama, labels, tokenizer
from anchor_jax.models.conversation import request_for
from anchor_jax.models.hub import Source
from anchor_jax.models.runtime.batching import completions
from anchor_jax.models.runtime.prefix import common_start, group_of
from anchor_jax.models.runtime.request import Settings
from anchor_jax.system import progress

# A job's prompts are in memory together, and are batched among themselves.
_MOST_PROMPTS = 1024
_MOST_TOKENS = 1 << 20
NOT_FINITE = "not_finite"  # The reason of a record whose logits were not.
_CHECKPOINT_FILES = (
    *("config.json", "generation_config.json", "*.safetensors"),
    *(labels.FILE, *tokenizer.FILES),
)


type _Answers = dict[int, dict[str, object]]  # One batch's, by their records' numbers.


class Job(NamedTuple):
    """The records of one call of `completions`."""

    numbers: list[int]
    has_document: bool  # Which they share, and which is prefilled first.


class Outcome(NamedTuple):
    resumed_from: int  # How many records had their answers before.
    not_finite: list[int]  # The numbers of those that got no text, in this run or an earlier one.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """Answers `records` into `out`, or as many of them as an earlier run has left.

    Attributes:
        field: The one that each record gains.
        about_model: All that tells what `load` gives from another model, by name.
        load: Is called only if there is something to answer.
        sampling: The keywords of `Conversation.ask`, with `seed`.
        varies_seed: Adds a record's number to the seed.
    """

    records: Records
    prompter: Prompter
    out: Path
    field: str
    about_model: Mapping[str, object]
    load: Callable[[], Llama]
    sampling: Settings
    varies_seed: bool
    chunk_size: int | None

    def finish(self) -> Outcome:
        with output.claimed(self.out, self._header(), self.records, self.field) as answers:
            before = answers.answered
            if before < len(self.records):
                self._answer_the_rest(answers)
            reasons = (answer["reason"] for answer in answers.answers())
            return Outcome(before, [n for n, reason in enumerate(reasons) if reason == NOT_FINITE])

    def _header(self) -> output.Header:
        transcript = self.prompter.transcript()
        run = {
            "records": f"{len(self.records):,} ({self.records.digest.hexdigest()[:16]})",
            **self.about_model,
            "raw": not transcript.is_chat,
            "template_variables": self.prompter.variables,
            **self.sampling,
            "vary_seed": self.varies_seed,
            "chunk_size": self.chunk_size,
            "out_field": self.field,
        }
        return output.Header(transcript.day, run)

    def _answer_the_rest(self, answers: output.Output) -> None:
        done = answers.answered
        model = self.load()
        meter = progress.Meter("Answering")
        meter(done, len(self.records))
        try:
            # The jobs follow from the file alone, so a resumed run has the same batches.
            for job in jobs(self.records, exact_length(model)):
                for batch in self._batches_left(model, job, answers):
                    answers.add(batch)
                    done += len(batch)
                    meter(done, len(self.records))
        finally:
            meter.close()

    def _batches_left(self, model: Llama, job: Job, answers: output.Output) -> Iterator[_Answers]:
        """One record's overflow stops its whole batch, so then the rest is halved to find it."""
        left = [number for number in job.numbers if not answers.has(number)]
        if not left:
            return
        try:
            yield from self._batches(model, job._replace(numbers=left))
            return
        except FloatingPointError:
            pass  # The halves run outside this block, whose traceback holds the batch's cache.
        if len(left) == 1:
            yield {left[0]: self._answer(left[0], None, NOT_FINITE, new_tokens=0)}
            return
        middle = len(left) // 2
        for half in (left[:middle], left[middle:]):
            yield from self._batches_left(model, job._replace(numbers=half), answers)

    def _batches(self, model: Llama, job: Job) -> Iterator[_Answers]:
        first = self.records.question(job.numbers[0])
        transcript = self.prompter.transcript(first.document)
        request = request_for(model, transcript, transcript.question(first.text), **self.sampling)
        start = transcript.settled() if job.has_document else []
        questions = map(self.records.question, job.numbers)
        prompts = _Prompts(start, map(self.prompter.prompt, questions))
        seeds = [(self.sampling["seed"] + x * self.varies_seed) % 2**32 for x in job.numbers]

        for batch in completions(
            model,
            prompts,
            request,
            seeds=seeds,
            start=start,
            chunk_size=self.chunk_size,
            progress=progress.Meter("Prefilling"),
        ):
            # A completion's index is into the job, and a record's number into the file.
            by_number = {job.numbers[completion.index]: completion for completion in batch}
            yield {
                number: self._answer(number, done.text, done.reason, len(done.tokens))
                for number, done in by_number.items()
            }

    def _answer(
        self, number: int, text: str | None, reason: str, new_tokens: int
    ) -> dict[str, object]:
        return {
            "text": text,
            "reason": reason,
            "prompt_tokens": self.records.lengths[number],
            "new_tokens": new_tokens,
        }


def exact_length(model: Llama) -> int:
    """A prompt of up to so many tokens drops no key, however its prefill is cut."""
    return model.config.max_position_embeddings if model.attention is None else group_of(model)


def jobs(records: Records, exact_length: int) -> Iterator[Job]:
    """Every record once. The jobs go by their first records, so the output grows as they end.

    A document's records are one job, wherever they are. The others are batched as they come, and
    so is a document's only record if that cannot change its answer.
    """
    documents = np.asarray(records.documents)  # [records]
    by_document = np.argsort(documents, kind="stable").astype(np.uint32)  # Records' numbers.

    def sharers(number: int) -> np.ndarray:
        """The records with this one's document, in their order."""
        low = bisect.bisect_left(by_document, documents[number], key=documents.__getitem__)
        high = bisect.bisect_right(by_document, documents[number], key=documents.__getitem__)
        return by_document[low:high]

    def stands_alone(number: int) -> bool:
        if documents[number] == NO_DOCUMENT:
            return True
        return len(sharers(number)) == 1 and records.lengths[number] <= exact_length

    batched_until = 0  # The records before this one that stand alone are in a job.
    for number in range(len(records)):
        if not stands_alone(number):
            if sharers(number)[0] == number:
                yield Job(sharers(number).tolist(), has_document=True)
        elif number >= batched_until:
            numbers = _fitting(records, filter(stands_alone, range(number, len(records))))
            batched_until = numbers[-1] + 1
            yield Job(numbers, has_document=False)


def checkpoint_of(source: Source) -> str:
    """Tells it from any other, without loading it: a commit on the hub, or a folder's hash."""
    if source.folder is None:
        return f"{source.name}@{source.require('config.json').parent.name}"
    digest = hashlib.sha256()
    with progress.stage("Hashing the checkpoint"):
        for path in sorted(x for name in _CHECKPOINT_FILES for x in source.folder.glob(name)):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"files ({digest.hexdigest()[:16]})"


def _fitting(records: Records, numbers: Iterable[int]) -> list[int]:
    """The first of them that fill a job."""
    taken = []
    tokens = 0
    for number in numbers:
        taken.append(number)
        tokens += records.lengths[number]
        if len(taken) == _MOST_PROMPTS or tokens >= _MOST_TOKENS:
            break
    return taken


class _Prompts(Sequence[list[int]]):
    """Holds their start once. A document's tokens would else be in memory for each question."""

    def __init__(self, start: list[int], prompts: Iterable[list[int]]) -> None:
        self._start = start
        self._parts: list[tuple[int, np.ndarray]] = []  # How much of the start, and what follows.
        for prompt in prompts:
            shared = common_start(start, prompt)
            self._parts.append((shared, np.array(prompt[shared:], np.int32)))

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: int) -> list[int]:  # type: ignore[override]  # No slices.
        shared, rest = self._parts[index]
        return self._start[:shared] + rest.tolist()
