"""Sparse and dense tuning on a long text: python -m studies.long_tuning [FILE]

The text, by default Python's language reference, is cut into rows, and some are held out. The two
runs are those of `tune --method backprop`, with one row a step, and differ only in their attention.
Every held-out loss is dense.
"""

import argparse
import dataclasses
import json
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from anchor_jax import AnchorConfig
from anchor_jax.cli import options
from anchor_jax.evaluation import texts
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.system import hardware, progress
from anchor_jax.tuning import merge, objective, packing, split
from anchor_jax.tuning.backprop import Backprop
from anchor_jax.tuning.data import Example
from anchor_jax.tuning.settings import BACKPROP, Settings
from studies.causal import strict_pass


def full_rows(text: str, tokenizer: Tokenizer, length: int) -> list[Example]:
    """A paragraph that comes again is dropped, so that none is both learnt and held out."""
    tokens = tokenizer.encode("\n\n".join(dict.fromkeys(text.split("\n\n"))))
    whole = Example(tokens[:1], tokens[1:], is_text=True)
    pieces = packing.cut([whole], length, packing.opening_of(tokenizer))
    return [piece for piece in pieces if packing.tokens_in(piece) == length]


def two_sets(rows: Sequence[Example], held_out: int) -> tuple[list[Example], list[Example]]:
    """The rows to learn from, and `held_out` others from all along the text."""
    if len(rows) <= held_out:
        raise ValueError(f"the text fills {len(rows)} rows, and {held_out} are to be held out")
    middles = [part[len(part) // 2] for part in np.array_split(range(len(rows)), held_out)]
    return [x for at, x in enumerate(rows) if at not in middles], [rows[at] for at in middles]


def compare(
    sparse: Llama, train: Sequence[Example], held_out: Sequence[Example], settings: Settings
) -> dict[str, object]:
    method = Backprop(settings, train)
    first, sparse_frozen = split(sparse, rank=settings.rank, seed=settings.seed)
    _, dense_frozen = split(sparse.with_attention(None), rank=settings.rank, seed=settings.seed)

    _, density = strict_pass(sparse, jnp.array(train[0].prompt + train[0].completion))
    progress.note(f"The density of the first row is {float(density):.3f}.")
    losses = {"before": objective.mean_loss(merge(first, dense_frozen), held_out, 1)}
    progress.note(f"Held-out loss before tuning: {losses['before']:.4f}")

    for name, frozen in (("sparse", sparse_frozen), ("dense", dense_frozen)):
        for step in method.steps(first, method.first_state(first), frozen, 0):
            progress.note(f"Step {step.done}, {name}: {step.loss:.4f}")
        losses[name] = objective.mean_loss(merge(step.tuned, dense_frozen), held_out, 1)
        progress.note(f"Held-out loss after the {name} run: {losses[name]:.4f}")

    share = (losses["before"] - losses["sparse"]) / (losses["before"] - losses["dense"])
    return {"density": float(density), "held_out_loss": losses, "share_of_dense_gain": share}


def main(argv: Sequence[str] | None = None) -> None:
    count = options.positive(int)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", metavar="FILE")
    parser.add_argument("--model", default=options.DEFAULT_MODEL)
    parser.add_argument("--row-length", type=count, default=4096, metavar="TOKENS")
    parser.add_argument("--steps", type=count, default=8)
    parser.add_argument("--held-out", type=count, default=2, metavar="ROWS")
    parser.add_argument("--lr", type=options.positive(float), default=BACKPROP.lr)
    parser.add_argument("--budget", type=float, help="of the sparse run; larger keeps fewer keys")
    args = parser.parse_args(argv)

    settings = dataclasses.replace(
        BACKPROP, row_length=args.row_length, steps=args.steps, lr=args.lr, batch_size=1
    )
    tokenizer = Tokenizer.from_pretrained(args.model)
    rows = full_rows(texts.read(args.file).content, tokenizer, args.row_length)
    train, held_out = two_sets(rows, args.held_out)
    config = AnchorConfig(budget=args.budget)
    model = Llama.from_pretrained(args.model, attention=config, bits=4)
    result = compare(model, train, held_out, settings)
    about = {
        "rows": {"train": len(train), "held_out": len(held_out)},
        "config": dataclasses.asdict(config),
        "settings": settings.used(),
        "hardware": hardware.describe(),
    }
    print(json.dumps(result | about))


if __name__ == "__main__":
    main()
