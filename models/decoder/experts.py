"""A mixture of experts, as a grouped matmul.

The tokens are sorted by expert and cut into tiles of one expert each, so the work follows the
chosen experts, and only their weights are read. `lax.ragged_dot` would do the same, but on a CPU
it multiplies every token by every expert, and it cannot take quantized weights.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder.parts import MLP, Linear, project

_MOST_ROWS = 4096  # Of a tile.


class Experts(MLP):
    """Its matrices are stacked over the layers and the experts, and it is never sliced."""

    def __init__(self, linear: Callable[[str], Linear], config: LlamaConfig) -> None:
        super().__init__(linear, config)
        self.router: Any = linear("router")
        self.chosen, self.normalises = config.num_experts_per_tok or 1, config.norm_topk_prob

    def __call__(self, x: jax.Array, layer: Any = 0) -> jax.Array:
        rows, router = x.reshape(-1, x.shape[-1]), self.router.weight[...][layer]
        shares = jax.nn.softmax(project(rows, router.astype(x.dtype)).astype(jnp.float32))
        shares, experts = lax.top_k(shares, self.chosen)
        shares = shares / shares.sum(-1, keepdims=True) if self.normalises else shares
        matrices = (self.gate_proj, self.up_proj, self.down_proj)

        def add(total: jax.Array, expert: jax.Array, pairs: jax.Array) -> jax.Array:
            gate, up, down = jax.tree.map(lambda x: x[layer, expert], matrices)
            tokens = pairs // self.chosen
            some = rows.at[tokens].get(mode="fill", fill_value=0)
            out = down(self.activated(gate(some)) * up(some))
            weighed = out * shares.ravel().at[pairs].get(mode="fill", fill_value=0)[:, None]
            return total.at[tokens].add(weighed, mode="drop")

        def one_tile(total: jax.Array, tile: Any) -> tuple[jax.Array, None]:
            return lax.cond(tile[1][0] < experts.size, add, lambda x, *_: x, total, *tile), None

        tiles = _tiles(experts.ravel(), len(router))
        total, _ = lax.scan(one_tile, jnp.zeros(rows.shape, jnp.float32), tiles)
        axis = self.down_proj.axis
        return (total if axis is None else lax.psum(total, axis)).astype(x.dtype).reshape(x.shape)


def _tiles(experts: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Each tile's expert, and its indices into `experts`, filled up with one past the last."""
    pairs = len(experts)
    height = min(1 << max((pairs // count).bit_length() - 2, 0), _MOST_ROWS)
    sizes = jnp.bincount(experts, length=count)
    ends = jnp.cumsum(-(-sizes // height))
    tiles = jnp.arange(min(pairs // height + count, pairs))
    owners = jnp.minimum(jnp.searchsorted(ends, tiles, "right", method="compare_all"), count - 1)
    ranks = (tiles - jnp.pad(ends, (1, 0))[owners])[:, None] * height + jnp.arange(height)
    found = jnp.argsort(experts)[(jnp.cumsum(sizes) - sizes)[owners, None] + ranks]
    return owners, jnp.where(ranks < sizes[owners, None], found, pairs)
