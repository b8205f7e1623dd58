"""The online softmax of one block over a list of keys, in base 2."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.pallas_kernels.blocks import BLOCK, LOWEST, Block, div

type State = tuple[jax.Array, jax.Array, jax.Array | None]  # Maximum, sum, unnormalised output.


def over_list(
    block: Block,
    dropped: jax.Array,
    queries: jax.Array,
    ids_of: Callable[[jax.Array], jax.Array],
    keys_at: Callable[[jax.Array], jax.Array],
    values_at: Callable[[jax.Array], jax.Array] | None,
    *,
    key_tile: int,
    scale: float,
) -> State:
    """Causal attention over a list in which the row at position p is entry `p - dropped`."""
    first_entry, entries = block.first - dropped, block.stop - dropped

    def one_tile(tile: jax.Array, state: State, masked: bool) -> State:
        top, total, weighted = state
        columns = tile * key_tile + jnp.arange(key_tile)
        ids = ids_of(tile * key_tile)
        if masked:
            ids = jnp.where(columns < entries, ids, 0)  # Never read padding: it may hold NaN.
        scores = jnp.dot(queries, keys_at(ids).T, preferred_element_type=jnp.float32)
        if masked:
            rows = first_entry + jnp.arange(BLOCK)
            scores = jnp.where(columns[None, :] <= rows[:, None], scores, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=1) * scale)
        weights, decay = jnp.exp2(scores * scale - new_top[:, None]), jnp.exp2(top - new_top)
        if values_at is not None and weighted is not None:
            weighted = weighted * decay[:, None] + jnp.dot(
                weights.astype(queries.dtype), values_at(ids), preferred_element_type=jnp.float32
            )
        return new_top, total * decay + weights.sum(axis=1), weighted

    state = (
        jnp.full(BLOCK, LOWEST, jnp.float32),
        jnp.zeros(BLOCK, jnp.float32),
        None if values_at is None else jnp.zeros(queries.shape, jnp.float32),
    )
    edge, tiles = div(first_entry, key_tile), div(entries + (key_tile - 1), key_tile)
    state = lax.fori_loop(0, edge, functools.partial(one_tile, masked=False), state)
    return lax.fori_loop(edge, tiles, functools.partial(one_tile, masked=True), state)
