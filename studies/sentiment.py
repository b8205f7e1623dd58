"""Compares ways to tune on two-label sentiment: `python -m studies.sentiment`.

Each line of a TSV file is a sentence, a tab, and 0 (negative) or 1 (positive), as in SST-2.
"""

import argparse
import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import TypedDict

import jax
import numpy as np
import optax

from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.decoder.forward import logits_of
from anchor_jax.models.weights.checkpoint import Weights
from anchor_jax.system import files, hardware, progress
from anchor_jax.tuning import data, loop, merge, objective, split
from anchor_jax.tuning.data import Batch, Example
from anchor_jax.tuning.settings import LORA, Settings

_LABELS = {"0": " terrible", "1": " great"}


class Record(TypedDict):
    prompt: str
    completion: str
    choices: list[str]


def records(path: str) -> list[Record]:
    found = []
    for number, line in enumerate(files.read_text(path).rstrip().split("\n"), 1):
        sentence, tab, label = line.rpartition("\t")
        if not tab or label not in _LABELS:
            raise ValueError(f"{path}, line {number} must end in a tab and then 0 or 1")
        prompt = f"{sentence} It was"
        found.append(Record(prompt=prompt, completion=_LABELS[label], choices=[*_LABELS.values()]))
    return found


def score(model: Llama, examples: Sequence[Example]) -> dict[str, float]:
    """The two-label loss is the cross-entropy of a softmax over the two labels alone."""
    completions = [tuple(example.completion) for example in examples]
    if len(set(completions)) != 2 or max(map(len, completions)) > 1:
        raise ValueError("the test file must have both labels, and each must be one token")
    labels, truth = np.unique(completions, return_inverse=True)
    found = np.zeros((len(examples), 2))  # Each label's log-probability.
    for indices in progress.bar(data.by_length(examples, 8), "Scoring"):
        batch = data.stacked([examples[index] for index in indices], 8)
        found[indices] = np.asarray(_next_token(model, batch))[: len(indices), labels]
    # Swaps the two wherever the second label is the true one.
    right, wrong = np.where(truth.reshape(-1, 1), found[:, ::-1], found).T
    return {
        "loss": -right.mean(),
        "two_label_loss": np.logaddexp(0, wrong - right).mean(),
        "accuracy": (right > wrong).mean(),
    }


@jax.jit
def _next_token(model: Llama, batch: Batch) -> jax.Array:
    """Its log-probabilities [B, V]."""
    hidden = objective.forward_on(model, batch).hidden  # [B, T, hidden]
    return jax.nn.log_softmax(logits_of(model, hidden[np.arange(len(hidden)), batch.counts - 1]))


def mezo(model: Llama, examples: Sequence[Example], settings: Settings) -> Llama:
    tuned, frozen = split(model, rank=settings.rank, seed=settings.seed)
    steps = loop.steps(
        tuned, frozen, examples, dataclasses.replace(settings, perturbation_bits=None)
    )
    (last,) = collections.deque(progress.bar(steps, "Tuning", total=settings.steps), 1)
    return merge(last.tuned, frozen)


def first_order(model: Llama, examples: Sequence[Example], settings: Settings) -> Llama:
    """Adam, on the same adapters, batches and schedule."""
    tuned, frozen = split(model, rank=settings.rank, seed=settings.seed)
    adam = optax.adam(optax.linear_schedule(settings.lr, 0, settings.steps))

    @jax.jit
    def step(
        tuned: Weights, state: optax.OptState, frozen: Llama, batch: Batch
    ) -> tuple[Weights, optax.OptState]:
        changes, state = adam.update(jax.grad(objective.loss)(tuned, frozen, batch), state)
        return optax.apply_updates(tuned, changes), state

    state = adam.init(tuned)
    batches = data.shuffled(examples, settings.batch_size, settings.seed)
    for _ in progress.bar(range(settings.steps), "Tuning"):
        tuned, state = jax.block_until_ready(step(tuned, state, frozen, next(batches)))
    return merge(tuned, frozen)


def main(argv: Sequence[str] | None = None) -> None:
    methods = {"mezo": mezo, "first-order": first_order}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", metavar="TEST.tsv")
    parser.add_argument("--model", help="score it; without, print the file as `tune`'s records")
    parser.add_argument("--bits", type=int)
    parser.add_argument("--tune", nargs=2, metavar=("|".join(methods), "TRAIN.tsv"))
    parser.add_argument("--steps", type=int, default=LORA.steps)
    parser.add_argument("--lr", type=float, default=LORA.lr)
    args = parser.parse_args(argv)
    if args.tune and (args.tune[0] not in methods or not args.model):
        parser.error(f"--tune needs --model, and one of {[*methods]}")
    if not args.model:
        print("\n".join(map(json.dumps, records(args.test))))
        return
    clock = progress.Stopwatch()
    tokenizer = Tokenizer.from_pretrained(args.model)

    def examples(path: str) -> list[Example]:
        return [data.encode(tokenizer, **x) for x in records(path)]

    test = examples(args.test)
    model = Llama.from_pretrained(args.model, attention=None, bits=args.bits)
    if args.tune:
        settings = dataclasses.replace(LORA, steps=args.steps, lr=args.lr)
        method, train = args.tune
        model = methods[method](model, examples(train), settings)
    scores = score(model, test)
    print(json.dumps(scores | {"seconds": clock.seconds, "hardware": hardware.describe()}))


if __name__ == "__main__":
    main()
