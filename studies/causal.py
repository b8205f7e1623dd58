"""What no lookahead costs: python -m studies.causal MODEL TOKENS [FILE]

It compares a whole pass under the default config, with no lookahead, with a dense one in float32.
"""

import json
import sys

import jax
import jax.numpy as jnp

from anchor_jax.evaluation import fidelity, texts
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.decoder.forward import forward
from anchor_jax.models.runtime.compiling import PrefillJit


@PrefillJit
def strict_pass(model: Llama, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The hidden states [T, hidden], and the density."""
    done = forward(model, tokens[None], jnp.array([len(tokens)]), densities=True)
    return done.hidden[0], fidelity.of_global_layers(model, done.records).mean()


def run(name: str, length: int, file: str | None = None) -> dict[str, object]:
    model = Llama.from_pretrained(name)
    tokenizer = Tokenizer.from_pretrained(name)
    tokens = texts.first_tokens(texts.read(file), tokenizer, model.config, length)
    hidden, density = strict_pass(model, tokens)
    dense = fidelity.whole_prefill(Llama.from_pretrained(name, "float32", None), tokens)[0]
    return {"density": float(density), **fidelity.compare(model, tokens, hidden, dense)}


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])))
