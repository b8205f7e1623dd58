"""Scores cases by real generation, after sparse and after dense prefill."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from anchor_jax.evaluation.cases import Case, common_start, summary
from anchor_jax.evaluation.store import Store
from anchor_jax.models import KVCache, Llama, Tokenizer, generate
from anchor_jax.models.calibration import config_of
from anchor_jax.models.runtime import prompts
from anchor_jax.models.runtime.prefill import prefill
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.system import progress


class Answerer:
    """Greedy generation that prefills only what a prompt does not share with the one before.

    It reuses whole groups before the last block alone, so every answer is that of one pass.
    """

    def __init__(self, model: Llama, longest: int) -> None:
        self._model = model
        self._group = BLOCK * (4 if model.attention is None else config_of(model.attention).step)
        self._capacity = min(prompts.bucket(longest), model.config.max_position_embeddings)
        # One compiled shape serves every cut, and stays large enough to fill a GPU.
        self._chunk = self._group * max(1, self._capacity // (16 * self._group))
        self._cache: KVCache | None = None
        self._held: list[int] = []

    def __call__(self, case: Case) -> np.ndarray:
        cut = max(len(case.prompt) - BLOCK, 0) // self._group * self._group
        shared = common_start(self._held, case.prompt[:cut]) // self._group * self._group
        cache, self._cache, self._held = self._cache, None, []
        if cache is not None:
            cache = dataclasses.replace(cache, lengths=jnp.full_like(cache.lengths, shared))
        if shared < cut:
            rest = [case.prompt[shared:cut]]
            _, cache = prefill(
                self._model, rest, None, cache, self._capacity, self._chunk, is_whole=False
            )
        self._cache, self._held = cache, case.prompt[:cut]
        given = None if cache is None else cache.copy()
        (new,) = generate(
            self._model, [case.prompt[cut:]], cache=given, max_new_tokens=case.max_new_tokens
        )
        return np.array(new, np.int32)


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
            tokens = store.array(question, functools.partial(answer, case))
            text = tokenizer.decode(tokens)
            row[kind] = {"text": text, "score": case.score(text)}
        result[kind] = summary([row[kind]["score"] for row in rows])
    same = [row["sparse"]["text"] == row["dense"]["text"] for row in rows]
    return result | {"same_answer": sum(same) / len(same), "by_case": rows}
