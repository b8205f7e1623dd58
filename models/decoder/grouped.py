"""Tokens through their experts, as a grouped matmul.

A *pair* is a token and one of its experts. The pairs are sorted by expert and cut into tiles of one
expert each, so the work follows the chosen experts, and only their weights are read.
`lax.ragged_dot` would do the same, but XLA multiplies every token by every expert for it, and it
cannot take quantized weights.

The number of tiles must suit the worst routing, so some are empty. A CPU skips those. A GPU would
wait for the host at each such decision, so it runs them all, many at a time.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.core.geometry import ceil_div
from anchor_jax.models.decoder.parts import MLP, Linear, Product, project, project_in_place
from anchor_jax.pallas_kernels.blocks import pad_to

_MOST_ROWS = 4096  # Of a tile.
# On a GPU, these two bound the temporaries.
_TOKENS_AT_ONCE = 32768
TILES_AT_ONCE = 32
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


class Matrices(NamedTuple):
    gate: Linear  # [..., width, hidden]
    up: Linear  # [..., width, hidden]
    down: Linear  # [..., hidden, width]

    @classmethod
    def of(cls, mlp: MLP) -> "Matrices":
        return cls(mlp.gate_proj, mlp.up_proj, mlp.down_proj)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """One layer's experts, where they lie. A slice would copy them all, and a token needs a few."""

    mlp: MLP  # Its matrices are [L, experts, ...].
    layer: jax.Array | int

    @property
    def count(self) -> int:
        """Of a layer's experts."""
        return jax.tree.leaves(self.mlp.up_proj)[0].shape[1]

    def read(self, expert: jax.Array | slice) -> Matrices:
        return jax.tree.map(lambda x: x[self.layer, expert], Matrices.of(self.mlp))

    def inner(self, matrices: Matrices, rows: jax.Array, product: Product = project) -> jax.Array:
        """[..., width], which `matrices.down` takes."""
        return self.mlp.activated(matrices.gate(rows, product)) * matrices.up(rows, product)

    def through(self, expert: jax.Array, rows: jax.Array, product: Product = project) -> jax.Array:
        matrices = self.read(expert)
        return matrices.down(self.inner(matrices, rows, product), product)


def skipping(stack: Stack, routed: Routed, height: int | None = None) -> jax.Array:
    """float32 [tokens, hidden]: the sum of each token's gated experts, a tile at a time."""
    rows, experts, gates = routed

    def add(total: jax.Array, expert: jax.Array, pairs: jax.Array) -> jax.Array:
        tokens = pairs // experts.shape[1]
        out = stack.through(expert, gathered(rows, tokens))
        return total.at[tokens].add(out * gathered(gates.ravel(), pairs)[:, None], mode="drop")

    def one_tile(total: jax.Array, tile: Tiles) -> tuple[jax.Array, None]:
        has_pairs = tile.pairs[0] < experts.size
        return lax.cond(has_pairs, add, lambda x, *_: x, total, *tile), None

    height = height or power_of_two(experts.size // stack.count // 2)
    tiles = tiles_of(experts.ravel(), stack.count, height)
    return lax.scan(one_tile, jnp.zeros(rows.shape, jnp.float32), tiles)[0]


def branchless(stack: Stack, routed: Routed) -> jax.Array:
    """The same, with no conditional."""
    tokens = len(routed.rows)
    # There are at least as many tiles as experts, so this is where tiles start to move less.
    is_few = routed.experts.size <= _MOVES * stack.count

    def mixed(routed: Routed) -> jax.Array:
        outs = (_by_pairs if is_few else _by_tiles)(stack, routed)
        # Not a scatter, whose order of adding would depend on the other tokens.
        return (outs * routed.gates[..., None]).sum(1)

    pieces = ceil_div(tokens, _TOKENS_AT_ONCE)
    size = ceil_div(tokens, pieces)
    cut = jax.tree.map(lambda x: pad_to(x, 0, pieces * size).reshape(pieces, size, -1), routed)
    return lax.collapse(lax.map(mixed, cut), 0, 2)[:tokens]


def _by_pairs(stack: Stack, routed: Routed) -> jax.Array:
    """[tokens, chosen, hidden]. Each pair reads its expert's weights where they lie."""
    one_token = jax.vmap(
        lambda expert, row: stack.through(expert, row, project_in_place), (0, None)
    )
    return jax.vmap(one_token)(routed.experts, routed.rows)


def _by_tiles(stack: Stack, routed: Routed) -> jax.Array:
    """[tokens, chosen, hidden]."""
    rows, experts, _ = routed
    owners, pairs = tiles_of(experts.ravel(), stack.count, height_on_gpu(experts, stack.count))

    def one_tile(tile: Tiles) -> jax.Array:
        return stack.through(tile.owners, gathered(rows, tile.pairs // experts.shape[1]))

    outs = lax.map(one_tile, Tiles(owners, pairs), batch_size=TILES_AT_ONCE)
    places = jnp.zeros(experts.size, jnp.int32)
    places = places.at[pairs.ravel()].set(jnp.arange(pairs.size, dtype=jnp.int32), mode="drop")
    return lax.collapse(outs, 0, 2)[places.reshape(experts.shape)]


def gathered(x: jax.Array, indices: jax.Array) -> jax.Array:
    """`x[indices]`, with zeros for what fills up a tile."""
    return x.at[indices].get(mode="fill", fill_value=0)


def height_on_gpu(experts: jax.Array, count: int) -> int:
    """Taller tiles multiply more empty rows, and shorter ones move the weights more often."""
    best = math.isqrt(_MOVES * _ROWS_FOR_A_MOVE * experts.size // count)
    return min(power_of_two(best * 3 // 2), len(experts))


def power_of_two(most: int) -> int:
    """A tile's height, of at least 1."""
    return min(1 << max(most.bit_length() - 1, 0), _MOST_ROWS)


def tiles_of(experts: jax.Array, count: int, height: int) -> Tiles:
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
