"""The grouped matmul's gradient, at no more than about the cost of a dense MLP's.

JAX's own would keep every tile's matrices, and add up a cotangent of the whole stack for each tile.
This one keeps only the routed rows, runs each tile again, and adds into the tile's own expert.
Nothing reads the cotangents of frozen matrices, so the compiler never computes them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from anchor_jax.core.geometry import ceil_div
from anchor_jax.models.decoder import grouped
from anchor_jax.models.decoder.grouped import Matrices, Routed, Stack, Tiles, gathered
from anchor_jax.models.decoder.parts import project

# Up to so many tokens, a GPU spends longer moving the tiles' weights and their cotangents than it
# would on multiplying every token by every expert.
_FEW_TOKENS = 1024
_FEW_ROWS = 64  # For a tile of fewer, a CPU spends most of its time on the weights.
_EXPERTS_FOR_A_TILE = 8  # On a GPU: the tiles in hand take this much less room than their layer.


class Cotangents(NamedTuple):
    matrices: Matrices  # [experts, ...], with None for what is not floating.
    rows: jax.Array  # [tokens, hidden]
    gates: jax.Array  # [tokens * chosen]


@jax.custom_vjp
def mixed(sliced: Matrices, stack: Stack, routed: Routed) -> jax.Array:
    """float32 [tokens, hidden]: the sum of each token's gated experts.

    `sliced` is the stack's layer. It is never read, and so never copied, but it takes the gradient,
    which is then as large as one layer.
    """
    return lax.platform_dependent(stack, routed, cpu=grouped.skipping, default=grouped.branchless)


def _forward(
    sliced: Matrices, stack: Stack, routed: Routed
) -> tuple[jax.Array, tuple[Stack, Routed]]:
    total = lax.platform_dependent(stack, routed, cpu=_forward_on_cpu, default=_forward_on_gpu)
    return total, (stack, routed)


def _backward(kept: tuple[Stack, Routed], d_total: jax.Array) -> tuple[Matrices, None, Routed]:
    _, routed = kept
    found = lax.platform_dependent(*kept, d_total, cpu=_backward_on_cpu, default=_backward_on_gpu)
    d_routed = Routed._make((found.rows, None, found.gates.reshape(routed.gates.shape)))
    return found.matrices, None, d_routed


mixed.defvjp(_forward, _backward)


def _height_on_cpu(stack: Stack, routed: Routed) -> int:
    """Half of an expert's mean share of the pairs. If that is few, a tile should hold them all."""
    share = routed.experts.size // stack.count
    roomy = min(grouped.power_of_two(3 * share), _FEW_ROWS, len(routed.rows))
    return max(grouped.power_of_two(share // 2), roomy)


def _forward_on_cpu(stack: Stack, routed: Routed) -> jax.Array:
    return grouped.skipping(stack, routed, _height_on_cpu(stack, routed))


def _forward_on_gpu(stack: Stack, routed: Routed) -> jax.Array:
    if len(routed.rows) > _FEW_TOKENS:
        return grouped.branchless(stack, routed)
    every = _through_all(stack, routed.experts, stack.read(slice(None)), routed.rows, routed.gates)
    return every.astype(jnp.float32)


def _backward_on_gpu(stack: Stack, routed: Routed, d_total: jax.Array) -> Cotangents:
    rows, experts, gates = routed
    if len(rows) <= _FEW_TOKENS:
        through = functools.partial(_through_all, stack, experts)
        found = _pulled_back(through, stack.read(slice(None)), rows, gates, d_total)
        return found._replace(gates=found.gates.ravel())

    owners, pairs = grouped.tiles_of(
        experts.ravel(), stack.count, grouped.height_on_gpu(experts, stack.count)
    )
    at_once = min(ceil_div(stack.count, _EXPERTS_FOR_A_TILE), grouped.TILES_AT_ONCE)
    steps = ceil_div(len(owners), at_once)
    spare = steps * at_once - len(owners)
    owners = jnp.pad(owners, (0, spare), "edge").reshape(steps, at_once)
    pairs = jnp.pad(pairs, ((0, spare), (0, 0)), constant_values=experts.size)
    of_tiles = jax.vmap(functools.partial(_of_tile, stack, routed, d_total))

    def add(sums: Cotangents, some: Tiles) -> Cotangents:
        return _added(sums, of_tiles(some), some, experts.shape[1])

    return _summed(add, stack, routed, Tiles(owners, pairs.reshape(steps, at_once, -1)))


def _backward_on_cpu(stack: Stack, routed: Routed, d_total: jax.Array) -> Cotangents:
    experts = routed.experts

    def add(sums: Cotangents, tile: Tiles) -> Cotangents:
        return _added(sums, _of_tile(stack, routed, d_total, tile), tile, experts.shape[1])

    def add_unless_empty(sums: Cotangents, tile: Tiles) -> Cotangents:
        return lax.cond(tile.pairs[0] < experts.size, add, lambda x, _: x, sums, tile)

    height = _height_on_cpu(stack, routed)
    tiles = grouped.tiles_of(experts.ravel(), stack.count, height)
    return _summed(add_unless_empty, stack, routed, tiles)


def _summed(
    add: Callable[[Cotangents, Tiles], Cotangents], stack: Stack, routed: Routed, tiles: Tiles
) -> Cotangents:
    """Over the first axis of `tiles`, in float32. The result has the dtypes of the primals."""
    like = Cotangents(_floating(stack.read(slice(None))), routed.rows, routed.gates.ravel())
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), like)
    sums, _ = lax.scan(lambda sums, tile: (add(sums, tile), None), zeros, tiles)
    return jax.tree.map(lambda total, x: total.astype(x.dtype), sums, like)


def _added(sums: Cotangents, new: Cotangents, tiles: Tiles, chosen: int) -> Cotangents:
    """`new` is of one tile, or of several."""
    return Cotangents(
        jax.tree.map(lambda x, y: x.at[tiles.owners].add(y), sums.matrices, new.matrices),
        sums.rows.at[tiles.pairs // chosen].add(new.rows, mode="drop"),
        sums.gates.at[tiles.pairs].add(new.gates, mode="drop"),
    )


def _of_tile(stack: Stack, routed: Routed, d_total: jax.Array, tile: Tiles) -> Cotangents:
    """Of the tile's own matrices, rows [height, hidden] and gates [height]."""

    def through(matrices: Matrices, rows: jax.Array, gates: jax.Array) -> jax.Array:
        # With the gates before the last matmul, their gradient does not need it run again.
        return matrices.down((stack.inner(matrices, rows) * gates[:, None]).astype(rows.dtype))

    tokens = tile.pairs // routed.experts.shape[1]
    rows = gathered(routed.rows, tokens)
    gates = gathered(routed.gates.ravel(), tile.pairs)
    return _pulled_back(through, stack.read(tile.owners), rows, gates, gathered(d_total, tokens))


def _through_all(
    stack: Stack, experts: jax.Array, matrices: Matrices, rows: jax.Array, gates: jax.Array
) -> jax.Array:
    """[tokens, hidden]: a layer as one wide MLP, with a gate of 0 where an expert is not chosen."""

    def into_all(x: jax.Array, weight: jax.Array, dtype: DTypeLike) -> jax.Array:
        return project(x, lax.collapse(weight, 0, 2), dtype)

    def out_of_all(x: jax.Array, weight: jax.Array, dtype: DTypeLike) -> jax.Array:
        return project(x, lax.collapse(weight.swapaxes(0, 1), 1), dtype)

    all_gates = (jax.nn.one_hot(experts, stack.count) * gates[..., None]).sum(1)
    inner = stack.inner(matrices, rows, into_all).reshape(len(rows), stack.count, -1)
    gated = (inner * all_gates[..., None]).astype(rows.dtype)  # [tokens, experts, width]
    return matrices.down(lax.collapse(gated, 1), out_of_all)


def _pulled_back(
    through: Callable[[Matrices, jax.Array, jax.Array], jax.Array],
    matrices: Matrices,
    rows: jax.Array,
    gates: jax.Array,
    d_out: jax.Array,
) -> Cotangents:
    out, pull_back = jax.vjp(through, matrices, rows, gates)
    return _floating(Cotangents(*pull_back(d_out.astype(out.dtype))))


def _floating[Tree](tree: Tree) -> Tree:
    """With None for the integers of a quantized matrix, which have no cotangent."""
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, tree)
