"""The summary kernel: the blocks' mean queries attend to the keys that their groups dropped.

The output is a weighted mean of the keys as well as of the values. A launch has few such rows, so
the keys are dealt out among thread blocks, and XLA joins their softmaxes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import LOG2_E, WORD, Ref, div, pad_to, rem
from anchor_jax.pallas_kernels.mosaic import softmax
from anchor_jax.pallas_kernels.mosaic.compat import store_uncoalesced
from anchor_jax.pallas_kernels.mosaic.layouts import (
    MATRIX,
    PER_ROW,
    ROW_IDS,
    WGMMA_ROWS,
    along_rows,
    filled,
    iota,
    swizzled,
)
from anchor_jax.pallas_kernels.mosaic.options import THREAD_BLOCKS, Options

_KEYS = 2 * WORD  # In a tile: the fewest that wgmma sums over.


def summarise_keys(
    means: jax.Array,
    key: jax.Array,
    value: jax.Array,
    dropped: jax.Array,
    lows: jax.Array,
    stops: jax.Array,
    *,
    scale: float,
    options: Options,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The softmax of `means` [B, K, R, D] over the keys in the words `dropped` [B, K, R, W].

    A row's bits are from its entry in `lows` to that in `stops` [B, R], and none is of padding.

    Returns:
        In nats, the maximum and the sum [B, K, R]; and the weighted sums of the keys and of the
        values, side by side: [B, K, R, 2 * D].
    """
    batch_size, kv_heads, rows, head_dim = means.shape
    strips = pl.cdiv(rows, WGMMA_ROWS)
    splits = max(1, min(THREAD_BLOCKS // (batch_size * kv_heads * strips), key.shape[1] // 512))
    padded = strips * WGMMA_ROWS
    dropped = pad_to(pad_to(dropped, 2, padded), 3, 2 * pl.cdiv(key.shape[1], _KEYS))
    stops = pad_to(jnp.where(stops > lows, stops, 0), 1, padded)
    lows = jnp.where(stops > 0, pad_to(lows, 1, padded), key.shape[1])
    stages = 2 if 10 * _KEYS * head_dim < options.shared_bytes else 1  # Five tiles, in bytes.
    operands = (
        pad_to(means, 2, padded).swapaxes(1, 2),
        lax.bitcast_convert_type(dropped, jnp.int32).swapaxes(2, 3),
        lows.reshape(batch_size, strips, -1).min(2) // _KEYS,
        stops.reshape(batch_size, strips, -1).max(2),
    )
    per_row = jax.ShapeDtypeStruct((batch_size, kv_heads, splits, padded), jnp.float32)
    per_sum = jax.ShapeDtypeStruct((*per_row.shape, head_dim), jnp.float32)

    def run(sources: tuple[jax.Array, ...], sums: int) -> tuple[jax.Array, ...]:
        return options.kernel(
            functools.partial(_body, len(sources), sums, scale, options),
            "anchor_summarise",
            out_type=(per_row, per_row, *[per_sum] * sums),
            scratch_types=(
                swizzled((WGMMA_ROWS, head_dim), key.dtype),
                *[swizzled((stages, _KEYS, head_dim), key.dtype)] * len(sources),
            ),
            grid=(batch_size, kv_heads, splits, strips),
            grid_names=("batch", "head", "split", "strip"),
        )(*operands, *sources)

    if head_dim <= options.widest:
        tops, totals, *sums = run((key, value), 2)
    else:  # Both sums at once would spill.
        tops, totals, *sums = *run((key,), 1), run((key, value), 1)[2]
    top = tops.max(2)
    shares = jnp.exp2(tops - top[:, :, None])
    weighted = (jnp.concatenate(sums, -1) * shares[..., None]).sum(2)
    return top[:, :, :rows] / LOG2_E, (totals * shares).sum(2)[:, :, :rows], weighted[:, :, :rows]


def _body(count: int, summed: int, scale: float, options: Options, *refs: Ref) -> None:
    """Gathers `count` sources, of which the first is the keys, and sums the last `summed`."""
    q_ref, words_ref, first_tiles_ref, stops_ref, *rest = refs
    sources, outs, (queries, *rings) = rest[:count], rest[count : -count - 1], rest[-count - 1 :]
    batch, head, split, strip = map(lax.axis_index, ("batch", "head", "split", "strip"))
    stop, mine = stops_ref[batch, strip], pl.ds(strip * WGMMA_ROWS, WGMMA_ROWS)
    moves, splits = options.moves, outs[0].shape[2]
    first, stages = first_tiles_ref[batch, strip] + split, rings[0].shape[0]

    def fetch(i: jax.Array) -> list[jax.Array]:
        """Starts the gathers of this thread block's i-th tile, and the load of its bits."""
        tile = jnp.minimum(first + i * splits, div(stop - 1, _KEYS))
        ids = jnp.minimum(tile * _KEYS + iota(_KEYS, ROW_IDS), stop - 1)
        for source, ring in zip(sources, rings, strict=True):
            moves.gather_rows(source, batch, head, ids, ring.at[rem(i, stages)])
        words = (words_ref.at[batch, head, 2 * tile + half, mine] for half in range(2))
        return [plgpu.load(x, layout=PER_ROW, optimized=False) for x in words]

    def one_tile(i: jax.Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        words, top, total, *sums = state
        # The wait ends in a warpgroup barrier, so every warp has also left the other slot.
        moves.wait_gathers(fence=options.needs_fence)
        following = fetch(i + 1) if stages > 1 else None
        scores = options.scores((queries, rings[0].at[rem(i, stages)]))
        column = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX)
        word = jnp.where(column < WORD, along_rows(words[0], _KEYS), along_rows(words[1], _KEYS))
        scores = jnp.where((word >> (column & WORD - 1)) & 1 != 0, scores, -jnp.inf)
        weights, decay, top, total = softmax.update(scores, top, total, scale * LOG2_E)
        weights = weights.astype(queries.dtype)
        sums = [
            options.multiply_add(options.scale_rows(x, decay), weights, ring.at[rem(i, stages)])
            for x, ring in zip(sums, rings[-summed:], strict=True)
        ]
        if following is None:
            moves.sync_warpgroup()
            following = fetch(i + 1)
        return following, top, total, *sums

    def store(*results: jax.Array) -> None:
        for out, result in zip(outs, results, strict=True):
            store_uncoalesced(out.at[batch, head, split, mine], result)

    def empty() -> tuple[jax.Array, ...]:
        return *softmax.start(WGMMA_ROWS), *[filled(queries.shape, 0, jnp.float32)] * summed

    pl.when(first * _KEYS >= stop)(lambda: store(*empty()))

    @pl.when(first * _KEYS < stop)
    def _() -> None:
        ids = strip * WGMMA_ROWS + iota(WGMMA_ROWS, ROW_IDS)
        moves.gather_rows(q_ref, batch, head, ids, queries)
        tiles = div(stop - first * _KEYS - 1, splits * _KEYS) + 1
        _, *results = lax.fori_loop(0, tiles, one_tile, (fetch(jnp.int32(0)), *empty()))
        moves.wait_gathers()  # A thread must outlive its copies.
        store(*results)
