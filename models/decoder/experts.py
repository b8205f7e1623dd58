"""A mixture of experts, as a grouped matmul.

A *pair* is a token and one of its experts. The pairs are sorted by expert and cut into tiles of one
expert each, so the work follows the chosen experts, and only their weights are read.
`lax.ragged_dot` would do the same, but XLA multiplies every token by every expert for it, and it
cannot take quantized weights.

The number of tiles must suit the worst routing, so some are empty. A CPU skips those. A GPU would
wait for the host at each such decision, so it runs them all, many at a time.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from anchor_jax.core.geometry import ceil_div
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder.parts import MLP, Linear, Product, project, project_in_place
from anchor_jax.pallas_kernels.blocks import pad_to

_MOST_ROWS = 4096  # Of a tile.
# On a GPU, these two bound the temporaries.
_TOKENS_AT_ONCE = 32768
_TILES_AT_ONCE = 32
# A GPU gathers a tile's weights, so it moves them three times: to read, to write and to read again.
_MOVES = 3
_ROWS_FOR_A_MOVE = 256  # It multiplies about this many rows by a matrix in the time to move it.


class Routed(NamedTuple):
    rows: jax.Array  # [tokens, hidden]
    experts: jax.Array  # [tokens, chosen]
    gates: jax.Array  # float32 [tokens, chosen], what each expert's output is multiplied by.


class Tiles(NamedTuple):
    owners: jax.Array  # [tiles], each one's expert.
    pairs: jax.Array  # [tiles, height], indices of its pairs, filled up with one past the last.


class Experts(MLP):
    """Its matrices are stacked over the layers and the experts, and it is never sliced."""

    def __init__(self, linear: Callable[[str], Linear], config: LlamaConfig) -> None:
        super().__init__(linear, config)
        self.router = linear("router")
        self.count = config.num_experts or 1
        self.chosen = config.num_experts_per_tok or 1
        self.normalises = config.norm_topk_prob

    def __call__(self, x: jax.Array, layer: jax.Array | int = 0) -> jax.Array:
        routed = self._route(x.reshape(-1, x.shape[-1]), layer)
        total = lax.platform_dependent(routed, layer, cpu=self._skipping, default=self._branchless)
        axis = self.down_proj.axis
        return (total if axis is None else lax.psum(total, axis)).astype(x.dtype).reshape(x.shape)

    def _route(self, rows: jax.Array, layer: jax.Array | int) -> Routed:
        assert isinstance(self.router.weight, nnx.Param)  # It is never quantized.
        router = self.router.weight[...][layer]  # [experts, hidden]
        gates = jax.nn.softmax(project(rows, router.astype(rows.dtype)).astype(jnp.float32))
        gates, experts = lax.top_k(gates, self.chosen)
        gates = gates / gates.sum(-1, keepdims=True) if self.normalises else gates
        return Routed(rows, experts, gates)

    def _through(
        self, layer: jax.Array | int, expert: jax.Array, rows: jax.Array, product: Product = project
    ) -> jax.Array:
        matrices = (self.gate_proj, self.up_proj, self.down_proj)
        gate, up, down = jax.tree.map(lambda x: x[layer, expert], matrices)
        return down(self.activated(gate(rows, product)) * up(rows, product), product)

    def _skipping(self, routed: Routed, layer: jax.Array | int) -> jax.Array:
        """float32 [tokens, hidden], a tile at a time."""
        rows, experts, gates = routed

        def add(total: jax.Array, expert: jax.Array, pairs: jax.Array) -> jax.Array:
            tokens = pairs // self.chosen
            out = self._through(layer, expert, rows.at[tokens].get(mode="fill", fill_value=0))
            weighed = out * gates.ravel().at[pairs].get(mode="fill", fill_value=0)[:, None]
            return total.at[tokens].add(weighed, mode="drop")

        def one_tile(total: jax.Array, tile: Tiles) -> tuple[jax.Array, None]:
            has_pairs = tile.pairs[0] < experts.size
            return lax.cond(has_pairs, add, lambda x, *_: x, total, *tile), None

        height = _power_of_two(experts.size // self.count // 2)
        tiles = _tiles(experts.ravel(), self.count, height)
        return lax.scan(one_tile, jnp.zeros(rows.shape, jnp.float32), tiles)[0]

    def _branchless(self, routed: Routed, layer: jax.Array | int) -> jax.Array:
        """The same, with no conditional."""
        tokens = len(routed.rows)
        # There are at least as many tiles as experts, so this is where tiles start to move less.
        is_few = routed.experts.size <= _MOVES * self.count

        @jax.checkpoint  # A gradient would otherwise keep every gathered matrix.
        def mixed(routed: Routed) -> jax.Array:
            outs = (self._by_pairs if is_few else self._by_tiles)(routed, layer)
            # Not a scatter, whose order of adding would depend on the other tokens.
            return (outs * routed.gates[..., None]).sum(1)

        pieces = ceil_div(tokens, _TOKENS_AT_ONCE)
        size = ceil_div(tokens, pieces)
        cut = jax.tree.map(lambda x: pad_to(x, 0, pieces * size).reshape(pieces, size, -1), routed)
        return lax.collapse(lax.map(mixed, cut), 0, 2)[:tokens]

    def _by_pairs(self, routed: Routed, layer: jax.Array | int) -> jax.Array:
        """[tokens, chosen, hidden]. Each pair reads its expert's weights where they lie."""
        one_pair = functools.partial(self._through, layer, product=project_in_place)
        one_token = jax.vmap(one_pair, (0, None))
        return jax.vmap(one_token)(routed.experts, routed.rows)

    def _by_tiles(self, routed: Routed, layer: jax.Array | int) -> jax.Array:
        """[tokens, chosen, hidden]."""
        rows, experts, _ = routed
        # Taller tiles multiply more empty rows, and shorter ones move the weights more often.
        best = math.isqrt(_MOVES * _ROWS_FOR_A_MOVE * experts.size // self.count)
        height = min(_power_of_two(best * 3 // 2), len(rows))
        owners, pairs = _tiles(experts.ravel(), self.count, height)

        @jax.checkpoint
        def one_tile(tile: Tiles) -> jax.Array:
            some = rows.at[tile.pairs // self.chosen].get(mode="fill", fill_value=0)
            return self._through(layer, tile.owners, some)

        outs = lax.map(one_tile, Tiles(owners, pairs), batch_size=_TILES_AT_ONCE)
        places = jnp.zeros(experts.size, jnp.int32)
        places = places.at[pairs.ravel()].set(jnp.arange(pairs.size, dtype=jnp.int32), mode="drop")
        return lax.collapse(outs, 0, 2)[places.reshape(experts.shape)]


def _power_of_two(most: int) -> int:
    """A tile's height, of at least 1."""
    return min(1 << max(most.bit_length() - 1, 0), _MOST_ROWS)


def _tiles(experts: jax.Array, count: int, height: int) -> Tiles:
    """From each pair's expert. An empty tile has the last expert that was chosen."""
    pairs = len(experts)
    sizes = jnp.bincount(experts, length=count)
    ends = jnp.cumsum(-(-sizes // height))
    tiles = jnp.arange(min(pairs // height + count, pairs))
    owners = jnp.searchsorted(ends, tiles, "right", method="compare_all")
    owners = jnp.minimum(owners, experts.max())
    ranks = (tiles - jnp.pad(ends, (1, 0))[owners])[:, None] * height + jnp.arange(height)
    found = jnp.argsort(experts)[(jnp.cumsum(sizes) - sizes)[owners, None] + ranks]
    return Tiles(owners, jnp.where(ranks < sizes[owners, None], found, pairs))
