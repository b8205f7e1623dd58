"""Sparse and dense tuning on long texts: python -m studies.long_tuning TRAIN.jsonl HELD_OUT.jsonl

Each record is {"text": ...}, and its start fills one row. The two runs are those of
`tune --method backprop`, and differ only in their attention. Every held-out loss is dense.
"""

import argparse
import dataclasses
import json
from collections.abc import Sequence

import jax.numpy as jnp

from anchor_jax.cli.options import DEFAULT_MODEL
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.system import hardware, progress
from anchor_jax.tuning import data, merge, packing, split
from anchor_jax.tuning.backprop import Backprop
from anchor_jax.tuning.data import Example
from anchor_jax.tuning.settings import BACKPROP, Settings
from studies.causal import strict_pass


def full_rows(path: str, tokenizer: Tokenizer, model: Llama, length: int) -> list[Example]:
    texts = data.read(path, tokenizer, model.config, chat=False)
    rows = [packing.cut([text], length, opening=[])[0] for text in texts]
    if any(packing.tokens_in(row) != length for row in rows):
        raise ValueError(f"each record of {path} must be a text of at least {length:,} tokens")
    return rows


def compare(
    sparse: Llama, train: Sequence[Example], held_out: Sequence[Example], settings: Settings
) -> dict[str, object]:
    method = Backprop(settings, train)
    dense = sparse.with_attention(None)
    first, dense_frozen = split(dense, rank=settings.rank, seed=settings.seed)
    _, sparse_frozen = split(sparse, rank=settings.rank, seed=settings.seed)

    _, density = strict_pass(sparse, jnp.array(train[0].prompt + train[0].completion))
    progress.note(f"The density of the first row is {float(density):.3f}.")
    losses = {"before": method.mean_loss(merge(first, dense_frozen), held_out)}
    progress.note(f"Held-out loss before tuning: {losses['before']:.4f}")

    for name, frozen in (("sparse", sparse_frozen), ("dense", dense_frozen)):
        for step in method.steps(first, method.first_state(first), frozen, 0):
            progress.note(f"Step {step.done}, {name}: {step.loss:.4f}")
        losses[name] = method.mean_loss(merge(step.tuned, dense_frozen), held_out)
        progress.note(f"Held-out loss after the {name} run: {losses[name]:.4f}")

    share = (losses["before"] - losses["sparse"]) / (losses["before"] - losses["dense"])
    return {"density": float(density), "held_out_loss": losses, "share_of_dense_gain": share}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", metavar="TRAIN.jsonl")
    parser.add_argument("held_out", metavar="HELD_OUT.jsonl")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--row-length", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lr", type=float, default=BACKPROP.lr)
    args = parser.parse_args(argv)

    settings = dataclasses.replace(
        BACKPROP, row_length=args.row_length, steps=args.steps, lr=args.lr, batch_size=1
    )
    model = Llama.from_pretrained(args.model, bits=4)
    tokenizer = Tokenizer.from_pretrained(args.model)
    train = full_rows(args.train, tokenizer, model, args.row_length)
    held_out = full_rows(args.held_out, tokenizer, model, args.row_length)
    result = compare(model, train, held_out, settings)
    print(json.dumps(result | {"settings": settings.used(), "hardware": hardware.describe()}))


if __name__ == "__main__":
    main()
