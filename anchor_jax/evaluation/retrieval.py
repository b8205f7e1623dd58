"""Scores cases by real generation, after sparse and after dense prefill."""

import dataclasses
import functools
from typing import TypedDict

import numpy as np

from anchor_jax.evaluation.answerer import Answerer
from anchor_jax.evaluation.cases import Case, Summary, summary
from anchor_jax.evaluation.store import Store
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.runtime.generation import finished
from anchor_jax.models.runtime.request import Request
from anchor_jax.system import progress


class Answer(TypedDict):
    text: str
    score: float


class Answered(TypedDict):
    """One case."""

    answers: list[str]  # The right ones.
    depth: float | None
    dense: Answer
    sparse: Answer


class Retrieval(TypedDict):
    cases: int
    metric: str
    dense: Summary
    sparse: Summary
    same_answer: float  # The share of the cases.
    by_case: list[Answered]


def score(
    name: str, cases: list[Case], model: Llama, tokenizer: Tokenizer, store: Store
) -> Retrieval:
    assert model.attention is not None
    dense = _answer_all(f"{name}, dense", cases, model.with_attention(None), tokenizer, store)
    sparse = _answer_all(f"{name}, sparse", cases, model, tokenizer, store)
    by_case = [
        Answered(answers=case.answers, depth=case.depth, dense=theirs, sparse=ours)
        for case, theirs, ours in zip(cases, dense, sparse, strict=True)
    ]
    return {
        "cases": len(cases),
        "metric": "+".join(sorted({case.metric for case in cases})),
        "dense": summary([answer["score"] for answer in dense]),
        "sparse": summary([answer["score"] for answer in sparse]),
        "same_answer": sum(x["sparse"]["text"] == x["dense"]["text"] for x in by_case) / len(cases),
        "by_case": by_case,
    }


def _answer_all(
    name: str, cases: list[Case], model: Llama, tokenizer: Tokenizer, store: Store
) -> list[Answer]:
    answerer = Answerer(model)
    setting = model.attention and (dataclasses.astuple(model.attention), model.implementation)
    answers = []
    for case in progress.bar(cases, name):
        question = ("answer", setting, case.prompt, case.max_new_tokens)
        text = tokenizer.decode(store.array(question, functools.partial(_answer, answerer, case)))
        answers.append(Answer(text=text, score=case.score(text)))
    return answers


def _answer(answerer: Answerer, case: Case) -> np.ndarray:
    request = Request.checked(
        answerer.model, None, max_new_tokens=case.max_new_tokens, labels=False
    )
    return np.array(finished(answerer.stream(case.prompt, request)).tokens[0], np.int32)
