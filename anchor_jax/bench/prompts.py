"""The time to answer many short prompts: as a list, one by one, and by transformers."""

import re
import statistics
from typing import NotRequired, TypedDict

import numpy as np

from anchor_jax.bench import measure
from anchor_jax.evaluation import texts
from anchor_jax.models import Llama, Tokenizer, generate
from anchor_jax.models.runtime.prompts import bucket
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.system import progress

NEW_TOKENS = 32
_TASKS = ("Explain this:", "Say this in fewer words:", "Give an example of this:", "Is this true?")
_WORDS = range(5, 61)  # Of a sentence that is asked about.


class Result(TypedDict):
    prompts: int
    shortest: int  # In tokens.
    longest: int
    new_tokens: int  # Of all the answers.
    first_seconds: float  # With its compiles, or with reading them from disk.
    seconds: float
    one_by_one_seconds: float
    equal_one_by_one: int  # How many answers are.
    transformers_seconds: NotRequired[float]
    transformers_batch_size: NotRequired[int]
    equal_transformers: NotRequired[int]


def prompts_for(tokenizer: Tokenizer, count: int) -> list[list[int]]:
    """Questions about sentences from all over Python's language reference."""
    text = " ".join(texts.read(None).content.split())
    sentences = [
        sentence
        for sentence in dict.fromkeys(re.split(r"(?<=\.) ", text))
        if len(sentence.split()) in _WORDS and re.fullmatch(r"[A-Z][\w ,;'\"()-]+\.", sentence)
    ]
    picks = np.linspace(0, len(sentences) - 1, count).astype(int)
    return [
        tokenizer.encode_prompt(f"{_TASKS[number % len(_TASKS)]} {sentences[pick]}")
        for number, pick in enumerate(picks)
    ]


def run(
    model: Llama,
    tokenizer: Tokenizer,
    name: str,
    count: int,
    repeats: int,
    torch_python: str | None,
) -> Result:
    """Greedy answers, which end at a stop token or after `NEW_TOKENS`.

    A list's time is the median of `repeats` runs. One by one is itself `count` runs, so it has one.
    """
    prompts = prompts_for(tokenizer, count)
    theirs = torch_python and _by_transformers(torch_python, name, model, prompts, repeats)

    seconds = []
    for _ in progress.bar(range(1 + repeats), "As a list"):
        clock = progress.Stopwatch()
        answers = generate(model, prompts, max_new_tokens=NEW_TOKENS, labels=False)
        seconds.append(clock.seconds)

    with progress.stage("Compiling for lone prompts"):
        for prompt in {_shapes_alone(len(prompt)): prompt for prompt in prompts}.values():
            generate(model, [prompt], max_new_tokens=NEW_TOKENS, stop_tokens=(), labels=False)
    clock = progress.Stopwatch()
    alone = [
        generate(model, [prompt], max_new_tokens=NEW_TOKENS, labels=False)[0]
        for prompt in progress.bar(prompts, "One by one")
    ]

    result = Result(
        prompts=count,
        shortest=min(map(len, prompts)),
        longest=max(map(len, prompts)),
        new_tokens=sum(map(len, answers)),
        first_seconds=seconds[0],
        seconds=statistics.median(seconds[1:]),
        one_by_one_seconds=clock.seconds,
        equal_one_by_one=_count_equal(answers, alone),
    )
    if theirs:
        result["transformers_seconds"] = theirs["seconds"]
        result["transformers_batch_size"] = theirs["batch_size"]
        result["equal_transformers"] = _count_equal(answers, theirs["answers"])
    return result


def table(result: Result) -> list[list[str]]:
    def beside_ours(seconds: float, equal: int) -> str:
        ratio = seconds / result["seconds"]
        return (
            f"{seconds:.1f} s, {ratio:.2f}x as long; {equal} of {result['prompts']} answers equal"
        )

    rows = [
        ["prompts", f"{result['prompts']}, of {result['shortest']} to {result['longest']} tokens"],
        ["new tokens", f"{result['new_tokens']:,}"],
        ["as a list, the first time", f"{result['first_seconds']:.1f} s"],
        ["as a list", f"{result['seconds']:.1f} s"],
        ["one by one", beside_ours(result["one_by_one_seconds"], result["equal_one_by_one"])],
    ]
    if "transformers_seconds" in result:
        label = f"transformers, in batches of {result['transformers_batch_size']}"
        cell = beside_ours(result["transformers_seconds"], result["equal_transformers"])
        rows.append([label, cell])
    return rows


class _Baseline(TypedDict):
    """What `torch_prompts.py` prints."""

    seconds: float
    batch_size: int
    answers: list[list[int]]


def _by_transformers(
    python: str, name: str, model: Llama, prompts: list[list[int]], repeats: int
) -> _Baseline:
    job = {
        "name": name,
        "dtype": model.dtype.name,
        "prompts": prompts,
        "max_new_tokens": NEW_TOKENS,
        "stop_tokens": list(model.config.stop_tokens),
        "repeats": repeats,
    }
    with progress.stage("Timing transformers"):
        return measure.by_transformers(python, "torch_prompts.py", job)


def _shapes_alone(length: int) -> tuple[int, bool, int]:
    """What a lone prompt compiles for: its rows, whether all are dense, and its capacity."""
    return bucket(length), length <= BLOCK, bucket(length + NEW_TOKENS)


def _count_equal(first: list[list[int]], second: list[list[int]]) -> int:
    return sum(one == other for one, other in zip(first, second, strict=True))
