"""What stripes that flip between a step's two evaluations do to the measured slope.

python -m anchor_jax.bench.stripe_flips MODEL TOKENS DIRECTIONS
"""

import functools
import json
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax import anchor_attention, bits, select_stripes
from anchor_jax.evaluation import texts
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.stripes import Stripes
from anchor_jax.tuning import data, merge, objective, quzo, split
from anchor_jax.tuning.data import Batch, Example
from anchor_jax.tuning.settings import LORA

_COMPLETION = 32


@jax.jit
def _loss(model: Llama, batch: Batch, held: Stripes | None) -> tuple[jax.Array, Stripes]:
    """The model's own pass, with each layer's stripes returned, and given if `held`."""
    rotation = model.config.rope.tables(jnp.arange(batch.tokens.shape[1])[None])
    lengths: Any = {"key_value_seq_lengths": batch.counts}

    def attend(stripes: Stripes | None, query: Any, key: Any, value: Any) -> Any:
        assert model.attention is not None
        stripes = stripes or select_stripes(query, key, config=model.attention, **lengths)
        return anchor_attention(query, key, value, stripes=stripes, **lengths), stripes

    def one_layer(x: jax.Array, scanned: Any) -> Any:
        layer, stripes = scanned
        return layer(x, rotation, functools.partial(attend, stripes), None)

    x, stripes = jax.lax.scan(one_layer, model.embed_tokens[batch.tokens], (model.layers, held))
    return objective.losses_of(model, x, batch).sum() / _COMPLETION, stripes


def slopes(model: Llama, tokens: list[int], directions: int) -> Iterator[dict[str, float]]:
    batch = data.stacked([Example(tokens[:-_COMPLETION], tokens[-_COMPLETION:])], 1)
    tuned, frozen = split(model)
    for key in jax.random.split(jax.random.key(0), directions):
        plus, minus = (
            merge(quzo.perturbed(tuned, key, size, LORA.perturbation_bits), frozen)
            for size in (LORA.eps, -LORA.eps)
        )
        above, first = _loss(plus, batch, None)
        (below, second), (held, _) = _loss(minus, batch, None), _loss(minus, batch, first)
        flipped, kept = (
            np.sum(np.asarray(bits.count(words)), dtype=np.int64)
            for words in (first._words ^ second._words, first._words)
        )
        yield {
            "free": float(above - below) / (2 * LORA.eps),
            "held": float(above - held) / (2 * LORA.eps),
            "flipped": float(flipped / kept),
        }


if __name__ == "__main__":
    name, count, directions = sys.argv[1], *map(int, sys.argv[2:])
    model, tokenizer = Llama.from_pretrained(name, bits=4), Tokenizer.from_pretrained(name)
    tokens = texts.first_tokens(texts.read(None), tokenizer, model.config, count)
    for row in slopes(model, tokens.tolist(), directions):
        print(json.dumps(row), flush=True)
