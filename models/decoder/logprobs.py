"""Each target's log-probability, from logits that exist for one tile of rows at a time.

A row's log-probability depends on no other row. So under differentiation the sweep that finds it
also finds its *slope*, the derivative by that row, and the backward pass only scales the slopes.
The head's own gradient takes a second sweep, which the compiler drops if nothing reads it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from anchor_jax.core.online_softmax import precision_for
from anchor_jax.models.decoder.model import Decoder
from anchor_jax.models.decoder.parts import project, scaled

NO_TARGET = -1
# A tile is a sixteenth of the rows, so its logits stay small beside a pass's activations.
_TILES = 16
_FEWEST_ROWS = 8
_MOST_ROWS = 512


def logprobs_of(model: Decoder, hidden: jax.Array, targets: jax.Array) -> jax.Array:
    """float32 [...], from a pass's hidden states [..., hidden] and the token [...] after each.

    A row whose target is negative costs nothing, and gets 0.
    """
    rows = model.norm(hidden).reshape(-1, hidden.shape[-1])
    head = model._head.astype(rows.dtype)
    return _logprobs(rows, head, targets.ravel(), model._logits_gain).reshape(targets.shape)


class _Tile(NamedTuple):
    places: jax.Array  # [tile], among all the rows. One that only fills the tile is past their end.
    rows: jax.Array  # [tile, hidden]
    logprobs: jax.Array  # float32 [tile]
    d_logits: jax.Array  # [tile, V], the derivatives of those by the logits, before the gain.


def _sweep[Sums](
    add: Callable[[Sums, _Tile], Sums],
    zeros: Sums,
    rows: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    gain: float,
) -> Sums:
    """Folds `add` over tiles of the rows that have a target."""
    height = min(max(len(rows) // _TILES, _FEWEST_ROWS), _MOST_ROWS)
    has_target = targets >= 0
    room = len(rows) + -len(rows) % height
    (in_order,) = jnp.nonzero(has_target, size=room, fill_value=len(rows))

    def add_tile(number: jax.Array, sums: Sums) -> Sums:
        places = lax.dynamic_slice_in_dim(in_order, number * height, height)
        some = rows.at[places].get(mode="fill", fill_value=0)
        wanted = targets.at[places].get(mode="fill", fill_value=0)[:, None]
        logits = scaled(project(some, head, jnp.float32), gain)  # [tile, V]
        top = logits.max(-1, keepdims=True)
        odds = jnp.exp(logits - top)
        total = odds.sum(-1, keepdims=True)
        logprobs = jnp.take_along_axis(logits, wanted, 1) - top - jnp.log(total)
        is_wanted = jnp.arange(len(head))[None] == wanted
        d_logits = (is_wanted.astype(jnp.float32) - odds / total).astype(rows.dtype)
        return add(sums, _Tile(places, some, logprobs[:, 0], d_logits))

    return lax.fori_loop(0, -(-has_target.sum() // height), add_tile, zeros)


def _product(axes: str, x: jax.Array, y: jax.Array) -> jax.Array:
    precision = precision_for(x.dtype)
    return jnp.einsum(axes, x, y, precision=precision, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _logprobs(rows: jax.Array, head: jax.Array, targets: jax.Array, gain: float) -> jax.Array:
    """float32 [rows], from normed rows [rows, hidden] and the head [V, hidden]."""

    def add(logprobs: jax.Array, tile: _Tile) -> jax.Array:
        return logprobs.at[tile.places].set(tile.logprobs, mode="drop")

    return _sweep(add, jnp.zeros(len(rows), jnp.float32), rows, head, targets, gain)


class _Saved(NamedTuple):
    """From the forward pass, for the backward one."""

    rows: jax.Array
    head: jax.Array
    targets: jax.Array
    slopes: jax.Array  # float32 [rows, hidden]


def _forward(
    rows: jax.Array, head: jax.Array, targets: jax.Array, gain: float
) -> tuple[jax.Array, _Saved]:
    def add(found: tuple[jax.Array, jax.Array], tile: _Tile) -> tuple[jax.Array, jax.Array]:
        logprobs, slopes = found
        own_slopes = gain * _product("tv,vh->th", tile.d_logits, head)
        return (
            logprobs.at[tile.places].set(tile.logprobs, mode="drop"),
            slopes.at[tile.places].set(own_slopes, mode="drop"),
        )

    zeros = (jnp.zeros(len(rows), jnp.float32), jnp.zeros(rows.shape, jnp.float32))
    logprobs, slopes = _sweep(add, zeros, rows, head, targets, gain)
    return logprobs, _Saved(rows, head, targets, slopes)


def _backward(
    gain: float, saved: _Saved, d_logprobs: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    rows, head, targets, slopes = saved

    def add(d_head: jax.Array, tile: _Tile) -> jax.Array:
        factors = gain * d_logprobs.at[tile.places].get(mode="fill", fill_value=0)
        weighed = (factors[:, None] * tile.rows).astype(rows.dtype)
        return d_head + _product("tv,th->vh", tile.d_logits, weighed)

    d_head = _sweep(add, jnp.zeros(head.shape, jnp.float32), rows, head, targets, gain)
    d_rows = d_logprobs[:, None] * slopes
    return d_rows.astype(rows.dtype), d_head.astype(head.dtype), None


_logprobs.defvjp(_forward, _backward)
