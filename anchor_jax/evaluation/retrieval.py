"""Scores cases by real generation, after sparse and after dense prefill."""

import dataclasses
import functools
from typing import Any

import numpy as np

from anchor_jax.evaluation.cases import Case, summary
from anchor_jax.evaluation.store import Store
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.generation import Generation, Request, finished
from anchor_jax.models.runtime.prefill import Prefill
from anchor_jax.models.runtime.prefix import Prefix, chunk_for, group_of
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.system import progress


class Answerer:
    """Greedy generation that prefills only what a prompt does not share with the one before.

    It reuses whole groups before the last block alone, so every answer is that of one pass.
    """

    def __init__(self, model: Llama, longest: int) -> None:
        capacity = min(prompts.bucket(longest), model.config.max_position_embeddings)
        # One compiled shape serves every cut.
        self.prefix = Prefix(
            model, Prefill(max_length=capacity, chunk_size=chunk_for(model, longest))
        )

    def __call__(self, prompt: list[int], request: Request) -> Generation:
        group = group_of(self.prefix.model)
        whole_groups = prompt[: max(len(prompt) - BLOCK, 0) // group * group]
        self.prefix.read(whole_groups, group)
        generation = finished(self.prefix.generate(prompt, request))
        self.prefix.read(whole_groups, group)  # Only cuts: the rest had a dense end.
        return generation

    def tokens_for(self, case: Case) -> np.ndarray:
        request = Request.checked(self.prefix.model, None, max_new_tokens=case.max_new_tokens)
        return np.array(self(case.prompt, request).tokens[0], np.int32)


def score(
    name: str, cases: list[Case], model: Llama, tokenizer: Tokenizer, store: Store
) -> dict[str, Any]:
    assert model.attention is not None
    longest = max(len(case.prompt) + case.max_new_tokens for case in cases)
    rows: list[dict[str, Any]] = [{"answers": case.answers, "depth": case.depth} for case in cases]
    result: dict[str, Any] = {
        "cases": len(cases),
        "metric": "+".join(sorted({x.metric for x in cases})),
    }
    for kind, config in (("dense", None), ("sparse", model.attention)):
        answer = Answerer(model.with_attention(config), longest)
        setting = config and (dataclasses.astuple(config), model.implementation)
        for case, row in zip(progress.bar(cases, f"{name}, {kind}"), rows, strict=True):
            question = ("answer", setting, case.prompt, case.max_new_tokens)
            tokens = store.array(question, functools.partial(answer.tokens_for, case))
            text = tokenizer.decode(tokens)
            row[kind] = {"text": text, "score": case.score(text)}
        result[kind] = summary([row[kind]["score"] for row in rows])
    same = [row["sparse"]["text"] == row["dense"]["text"] for row in rows]
    return result | {"same_answer": sum(same) / len(same), "by_case": rows}
