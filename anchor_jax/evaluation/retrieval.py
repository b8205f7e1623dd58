"""Scores cases by real generation, after sparse and after dense prefill."""

import dataclasses
import functools
from typing import Any

import numpy as np

from anchor_jax.evaluation.answerer import Answerer
from anchor_jax.evaluation.cases import Case, summary
from anchor_jax.evaluation.store import Store
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.runtime.generation import Request, finished
from anchor_jax.system import progress


def score(
    name: str, cases: list[Case], model: Llama, tokenizer: Tokenizer, store: Store
) -> dict[str, Any]:
    assert model.attention is not None
    rows: list[dict[str, Any]] = [{"answers": case.answers, "depth": case.depth} for case in cases]
    result: dict[str, Any] = {
        "cases": len(cases),
        "metric": "+".join(sorted({x.metric for x in cases})),
    }
    for kind, config in (("dense", None), ("sparse", model.attention)):
        answerer = Answerer(model.with_attention(config))
        setting = config and (dataclasses.astuple(config), model.implementation)
        for case, row in zip(progress.bar(cases, f"{name}, {kind}"), rows, strict=True):
            question = ("answer", setting, case.prompt, case.max_new_tokens)
            tokens = store.array(question, functools.partial(_answer, answerer, case))
            text = tokenizer.decode(tokens)
            row[kind] = {"text": text, "score": case.score(text)}
        result[kind] = summary([row[kind]["score"] for row in rows])
    same = [row["sparse"]["text"] == row["dense"]["text"] for row in rows]
    return result | {"same_answer": sum(same) / len(same), "by_case": rows}


def _answer(answerer: Answerer, case: Case) -> np.ndarray:
    request = Request.checked(answerer.model, None, max_new_tokens=case.max_new_tokens)
    return np.array(finished(answerer.stream(case.prompt, request)).tokens[0], np.int32)
