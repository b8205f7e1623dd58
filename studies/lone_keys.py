"""How often selection loses a far key that holds over a fifth of one row's attention.

python -m studies.lone_keys MODEL TOKENS [FILE]

It counts in every head of every layer, on a dense pass's activations, in every 16th group.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax import AnchorConfig, select_stripes
from anchor_jax.core.mask import Mask
from anchor_jax.core.online_softmax import scores_of
from anchor_jax.evaluation import texts
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.decoder.forward import forward
from anchor_jax.models.decoder.strategy import Strategy
from anchor_jax.op.dense import dense_attention
from anchor_jax.pallas_kernels.blocks import BLOCK

_LEAST_WEIGHT = 0.2


def count(query: jax.Array, key: jax.Array, config: AnchorConfig) -> jax.Array:
    """From [T, N, D] and [T, K, D]: for each head, [N, 2], such pairs and those that are lost."""
    length, heads, head_dim = query.shape
    size = config.step * BLOCK  # Of a group.
    counts = jnp.zeros((heads, 2), jnp.int32)
    for start in range((length // size - 4) * size, 2 * BLOCK, -16 * size):
        rows = query[start : start + size]
        keys = key[: start + size]
        is_kept = select_stripes(rows, keys, config=config, q_offset=start).mask()[0, :, 0]

        def one_head(given: list[jax.Array], start: int = start) -> jax.Array:
            rows, keys, is_kept = given
            is_visible = jnp.arange(len(keys)) <= start + jnp.arange(size)[:, None]
            scores = scores_of(rows.astype(jnp.float32) / head_dim**0.5, keys)
            wanted = (jax.nn.softmax(scores, where=is_visible) > _LEAST_WEIGHT).sum(
                0
            )  # For each key.
            candidates = slice(BLOCK, start - BLOCK)
            return jnp.stack([wanted, wanted * ~is_kept])[:, candidates].sum(1)

        by_head = [rows.swapaxes(0, 1), keys.swapaxes(0, 1).repeat(heads // key.shape[1], 0)]
        counts += jax.lax.map(one_head, [*by_head, is_kept])
    return counts


def run(model: Llama, tokens: np.ndarray, config: AnchorConfig) -> dict[str, int]:
    def counting(
        query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, _: None
    ) -> tuple[jax.Array, jax.Array]:
        return dense_attention(query, key, value, mask), count(query[0], key[0], config)[None]

    @jax.jit
    def by_layer(model: Llama, tokens: jax.Array) -> jax.Array:
        counts = jnp.array([len(tokens)])
        return forward(model, tokens[None], counts, strategy=Strategy(counting)).records

    counts = np.asarray(by_layer(model, tokens))[model.config.global_layers]
    return dict(zip(("far keys", "lost"), counts.sum((0, 1, 2)).tolist(), strict=True))


if __name__ == "__main__":
    name, length, *path = sys.argv[1:]
    llama = Llama.from_pretrained(name, "float32")
    text = texts.read(path[0] if path else None)
    ids = texts.first_tokens(text, Tokenizer.from_pretrained(name), llama.config, int(length))
    print(json.dumps(run(llama, ids, AnchorConfig())))
