"""What stripes that flip between a step's two evaluations do to the measured slope.

python -m studies.stripe_flips MODEL TOKENS DIRECTIONS
"""

import json
import sys
from collections.abc import Iterator

import jax
import numpy as np

from anchor_jax.core import bits
from anchor_jax.evaluation import texts
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.tuning import data, objective, quzo, split
from anchor_jax.tuning.data import Example
from anchor_jax.tuning.settings import PAPER

_COMPLETION = 32


def slopes(model: Llama, tokens: list[int], directions: int) -> Iterator[dict[str, float]]:
    batch = data.stacked([Example(tokens[:-_COMPLETION], tokens[-_COMPLETION:])], 1)
    tuned, frozen = split(model)
    loss = jax.jit(objective.holding_loss)
    for key in jax.random.split(jax.random.key(0), directions):
        plus, minus = (
            quzo.perturbed(tuned, key, size, PAPER.perturbation_bits)
            for size in (PAPER.eps, -PAPER.eps)
        )
        above, first = loss(plus, None, frozen, batch)
        (below, second), (held, _) = (loss(minus, x, frozen, batch) for x in (None, first))
        flipped, kept = (
            np.sum(np.asarray(bits.count(bits.union(planes))), dtype=np.int64)
            for planes in (first ^ second, first)
        )
        yield {
            "free": float(above - below) / (2 * PAPER.eps),
            "held": float(above - held) / (2 * PAPER.eps),
            "flipped": float(flipped / kept),
        }


if __name__ == "__main__":
    name, count, directions = sys.argv[1], *map(int, sys.argv[2:])
    model, tokenizer = Llama.from_pretrained(name, bits=4), Tokenizer.from_pretrained(name)
    tokens = texts.first_tokens(texts.read(None), tokenizer, model.config, count)
    for row in slopes(model, tokens.tolist(), directions):
        print(json.dumps(row), flush=True)
