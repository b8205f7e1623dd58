"""How evenly devices would share a prefill: python -m studies.balance MODEL [FILE]

It counts attended pairs on one device. Devices meet after each layer, so a figure is the sum over
the layers of the busiest device's pairs, over that of the mean.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.core.mask import Mask
from anchor_jax.evaluation import texts
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.calibration import config_of
from anchor_jax.models.decoder.forward import forward
from anchor_jax.models.decoder.model import limits_of
from anchor_jax.models.decoder.strategy import Strategy
from anchor_jax.op.sequence import Deal
from anchor_jax.op.sparse import attend
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import with_defaults


def run(model: Llama, tokens: np.ndarray, counts: tuple[int, ...]) -> list[dict[str, float | None]]:
    """For each count of devices. `by_heads` is None where it does not divide the KV heads."""
    assert model.attention is not None
    step = with_defaults(config_of(model.attention)).step
    pairs = _pairs(model, tokens)
    _, heads, groups = pairs.shape
    by_group = pairs.sum(1)  # [L, G]
    by_head = pairs.sum(2)  # [L, N]
    starts = np.arange(groups) * step * BLOCK
    return [
        {
            "devices": count,
            "dealt": _busiest(by_group, np.asarray(Deal(count, groups, step).owner(starts)), count),
            "in_order": _busiest(by_group, np.arange(groups) * count // groups, count),
            "by_heads": None
            if model.config.num_key_value_heads % count
            else _busiest(by_head, np.arange(heads) * count // heads, count),
        }
        for count in counts
    ]


def _busiest(pairs: np.ndarray, owners: np.ndarray, count: int) -> float:
    work = pairs @ np.eye(count)[owners]
    return float(work.max(1).sum() / work.mean(1).sum())


def _pairs(model: Llama, tokens: np.ndarray) -> np.ndarray:
    """[L, N, G]: the pairs that are attended."""
    assert model.attention is not None
    config = with_defaults(config_of(model.attention))

    def counting(
        query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, limit: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        out, _, kept = attend(query, key, value, mask, config, limit=limit)
        starts = mask.group_starts(config.step, jnp.arange(kept.shape[-1]))
        low, high = mask.candidates(config.step, starts)
        dropped = jnp.maximum((high - low)[:, None] - kept, 0)  # [1, N, G] keys
        rows = starts[0, :, None] + jnp.arange(config.step * BLOCK)[None]  # [G, a group's rows]
        is_real = rows < len(tokens)
        seen = is_real * (rows + 1 - mask.firsts(rows.reshape(1, -1)).reshape(rows.shape))
        return out, seen.sum(1)[None, None] - dropped * is_real.sum(1)[None, None]

    @jax.jit
    def count(model: Llama) -> jax.Array:
        strategy = Strategy(counting, limits_of(model))
        return forward(model, tokens[None], jnp.array([len(tokens)]), strategy=strategy).records

    return np.asarray(count(model), np.float64)[:, 0]


if __name__ == "__main__":
    name, path = (*sys.argv[1:], None)[:2]
    assert name is not None, __doc__
    llama = Llama.from_pretrained(name)
    text = texts.first_tokens(
        texts.read(path), Tokenizer.from_pretrained(name), llama.config, texts.DEFAULT_TOKENS
    )
    print(json.dumps(run(llama, text, tuple(range(2, 9)))))
