"""Questions with known answers, and how an answer is scored."""

import collections
import dataclasses
import math
import re
import string
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TypedDict

from anchor_jax.models import Tokenizer
from anchor_jax.models import tokenizer as tokenizing
from anchor_jax.system import files, progress

# The share of the answers found, as in RULER; whether any is, as in its QA tasks; and the best F1
# over words, as in LongBench's QA tasks.
METRICS = ("all", "any", "f1")
_Z = 1.96  # For 95% intervals.
_F1_TASKS = ("narrativeqa", "qasper", "multifieldqa", "hotpotqa", "2wikimqa", "musique", "triviaqa")
# The ranges of characters that LongBench takes for punctuation in Chinese, beside ASCII's.
_CHINESE_MARKS = (
    r"\u2013\u2014\u2018\u2019\u201b-\u201f\u2026\u2027\u3001-\u3003\u300b-\u3011\u3014-\u301f\u3030"
    r"\u303e\u303f\ufe4f\uff01-\uff0d\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff64"
)


class Summary(TypedDict):
    score: float
    interval: list[float]  # Its two ends.


@dataclasses.dataclass(frozen=True)
class Case:
    prompt: list[int]
    answers: list[str]
    max_new_tokens: int
    metric: str = "all"
    depth: float | None = None  # Of the needle, from 0 to 1.
    is_chinese: bool | None = None  # None goes by the answers.
    first_line_only: bool = False

    def score(self, text: str) -> float:
        text = text.lstrip("\n").partition("\n")[0] if self.first_line_only else text
        got, *wanted = (
            " ".join(unicodedata.normalize("NFC", x).lower().split()) for x in (text, *self.answers)
        )
        if self.metric == "f1":
            has_hanzi = bool(re.search(r"[\u3400-\u9fff]", "".join(wanted)))
            is_chinese = has_hanzi if self.is_chinese is None else self.is_chinese
            words = _chinese_words if is_chinese else _words
            return max(_f1(words(got), words(answer)) for answer in wanted)
        found = [answer in got for answer in wanted]
        return float(any(found)) if self.metric == "any" else sum(found) / len(found)


def read(
    path: str,
    tokenizer: Tokenizer,
    context: int,
    max_new: int,
    raw: bool,
    trusted: bool = False,
    variables: Mapping[str, object] | None = None,
) -> list[Case]:
    """RULER's records (`input`, `outputs`), or LongBench's (`context`, `input`, `answers`)."""
    cases = []
    unlike = set()  # LongBench's tasks that have another metric than F1.
    for place, record in files.read_records(path):
        if "outputs" not in record and "answers" not in record:
            raise ValueError(
                f"{place} needs 'input' and 'outputs', or 'context', 'input' and 'answers'; "
                f"it has {sorted(record)}"
            )
        field = "outputs" if "outputs" in record else "answers"
        answers = _answers(place, field, record[field])
        text = files.string_field(place, record, "input")
        if field == "answers" or "context" in record:
            text = f"{files.string_field(place, record, 'context')}\n\n{text}"
        if not text.strip():
            raise ValueError(f"{place} has an empty prompt")
        lead = (
            files.string_field(place, record, "answer_prefix")
            if record.get("answer_prefix")
            else ""
        )
        try:
            tokenizing.check_fits(tokenizer, text + lead, context)
            if trusted:
                prompt = tokenizer.encode(text + lead, trusted=True)
            else:
                prompt = tokenizing.encode_prompt(tokenizer, text, raw, variables or {}, lead)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error
        if len(prompt) + max_new > context:
            raise ValueError(
                f"{place} has {len(prompt):,} tokens, which with {max_new} new ones are more than "
                f"the model's context of {context:,}"
            )
        task = str(record.get("dataset", ""))
        language = record.get("language")
        if field == "answers" and task and not task.startswith(_F1_TASKS):
            unlike.add(task)
        is_chinese = None if language is None else language == "zh"
        metric = "all" if field == "outputs" else "f1"
        first_line_only = task.startswith("triviaqa")
        cases.append(Case(prompt, answers, max_new, metric, None, is_chinese, first_line_only))
    if unlike:
        progress.note(
            f"LongBench does not score {sorted(unlike)} by F1; anchor-jax lm-eval has its metrics."
        )
    return cases


def summary(scores: Sequence[float]) -> Summary:
    """The mean and Wilson's interval, which errs on the wide side if cases get partial scores."""
    count = len(scores)
    mean = math.fsum(scores) / count
    spread = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4)
    low, high = ((count * mean + _Z**2 / 2 + x) / (count + _Z**2) for x in (-spread, spread))
    return {"score": mean, "interval": [max(low, 0.0), min(high, 1.0)]}


def _answers(place: str, field: str, given: object) -> list[str]:
    answers = given if isinstance(given, list) else [given]
    if not answers or not all(type(x) in (str, int, float) and str(x).strip() for x in answers):
        raise ValueError(f"{place}: {field!r} must list one or more strings, got {given!r:.80}")
    return [str(x).strip() for x in answers]


def _words(text: str) -> collections.Counter[str]:
    plain = text.translate(str.maketrans("", "", string.punctuation))
    return collections.Counter(re.sub(r"\b(?:an?|the)\b", " ", plain).split())


def _chinese_words(text: str) -> collections.Counter[str]:
    try:
        import jieba
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "LongBench's F1 splits Chinese with jieba: pip install jieba"
        ) from error
    jieba.setLogLevel("WARNING")
    unwanted = re.compile(rf"[\s{re.escape(string.punctuation)}{_CHINESE_MARKS}]")
    return collections.Counter(filter(None, (unwanted.sub("", x) for x in jieba.cut(text))))


def _f1(got: collections.Counter[str], want: collections.Counter[str]) -> float:
    return 2 * (got & want).total() / max(got.total() + want.total(), 1)
