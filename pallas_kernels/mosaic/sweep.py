"""The frame of the two selection kernels: pooled queries stay put while keys stream past them.

Keys are the matmul's rows, and come from registers, so `k` and `k**2` are made on the spot and
never stored. A column is one list: one group of one query head. Each block of the groups has its
own matmul, which makes the union over blocks an elementwise maximum.

A warpgroup takes 512 keys in a round of 8 passes. Pass i takes every 8th key from i, so that a row
sees the 8 keys of one byte of the bitmask, and packing bits is elementwise too.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import Ref, pad_to, rem
from anchor_jax.pallas_kernels.mosaic.layouts import (
    MATRIX,
    PER_COLUMN,
    ROW_IDS,
    WGMMA_ROWS,
    along_columns,
    iota,
    swizzled,
)
from anchor_jax.pallas_kernels.mosaic.options import Options

PASSES = 8
ROUND = PASSES * WGMMA_ROWS
WARPGROUPS = 2  # One does its elementwise work while the other has the tensor cores.

type Margins = Callable[
    [jax.Array | int], jax.Array
]  # Block to `estimate - threshold` [64, lists].


@dataclasses.dataclass(frozen=True)
class Round:
    """One warpgroup's 512 keys against one tile of lists."""

    batch: jax.Array
    head: jax.Array
    index: jax.Array  # Keys from `index * ROUND`.
    tile: jax.Array  # Lists from `tile * columns`.
    # `passes(body, carry)` folds `body(pass number, margins, carry)` over the 8 passes.
    passes: Callable[[Callable[[jax.Array, Margins, Any], Any], Any], Any]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A key's estimate in a block is `sum_p weights[p] . (key - origin)**(p + 1)`."""

    key: jax.Array  # [B, S, K, D]
    origin: jax.Array  # float32 [B, K, D]
    weights: jax.Array  # float32 [B, K, powers, step, lists, D]
    thresholds: jax.Array  # float32 [B, K, step, lists]
    stops: jax.Array  # int32 [B, lists]: one past each list's last candidate.
    most_pooled: int  # Pooled queries in one thread block, unless 8 lists take more.
    options: Options

    @property
    def columns(self) -> int:
        step, lists = self.thresholds.shape[2:]
        return 8 * max(1, min(8, self.most_pooled // (8 * step), pl.cdiv(lists, 8)))

    @property
    def padded_lists(self) -> int:
        return pl.cdiv(self.stops.shape[1], self.columns) * self.columns

    def run(self, name: str, visit: Callable[..., None], *extras: Any, out_type: Any = ()) -> Any:
        """Calls `visit(round, *extra refs, *out refs)` for each round that has candidates."""
        batch_size, length, kv_heads, head_dim = self.key.shape
        powers, step = self.weights.shape[2:4]
        columns, moves = self.columns, self.options.moves
        tiles = self.padded_lists // columns
        # Long chunks spread the cost of loading the weights; short ones fill the GPU sooner.
        rounds = min(4, pl.cdiv(length, 16384))
        chunk_keys = WARPGROUPS * rounds * ROUND

        def body(*refs: Ref) -> None:
            k_ref, origin_ref, weights_ref, thresholds_ref, stops_ref, *rest = refs
            *extra_refs, pooled, rings, pooled_ready = rest
            batch, head, chunk, tile, warpgroup = (
                lax.axis_index(axis) for axis in ("batch", "head", "chunk", "tile", "warpgroup")
            )
            stop = stops_ref[batch, tile]

            def margins_of(keys: jax.Array) -> Margins:
                origin = plgpu.load(origin_ref.at[batch, head], layout=PER_COLUMN, optimized=False)
                centred = keys.astype(jnp.float32) - along_columns(origin)
                # bf16 even for fp16 keys, whose squares would overflow.
                features = [x.astype(jnp.bfloat16) for x in (centred, centred * centred)[:powers]]

                def margins(block: jax.Array | int) -> jax.Array:
                    def matmul(acc: Ref) -> jax.Array:
                        for power, feature in enumerate(features):
                            first = (power * step + block) * columns
                            plgpu.wgmma(acc, feature, pooled.at[pl.ds(first, columns)].T)
                        return acc[...]

                    mine = thresholds_ref.at[batch, head, block, pl.ds(tile * columns, columns)]
                    threshold = plgpu.load(mine, layout=PER_COLUMN, optimized=False)
                    estimate = pl.run_scoped(matmul, plgpu.ACC((WGMMA_ROWS, columns), jnp.float32))
                    return estimate - along_columns(threshold)

                return margins

            def one_round(index: jax.Array) -> None:
                def fetch(number: jax.Array) -> None:
                    ids = index * ROUND + number + PASSES * iota(WGMMA_ROWS, ROW_IDS)
                    slot = rings.at[warpgroup, rem(number, 2)]
                    moves.gather_rows(k_ref, batch, head, jnp.minimum(ids, stop - 1), slot)

                def passes(fold: Callable[..., Any], initial: Any) -> Any:
                    def one_pass(number: jax.Array, carry: Any) -> Any:
                        # The wait ends in a warpgroup barrier, so every warp has also left the
                        # other slot.
                        moves.wait_gathers()
                        pl.when(number < PASSES - 1)(lambda: fetch(number + 1))
                        keys = plgpu.load(rings.at[warpgroup, rem(number, 2)], layout=MATRIX)
                        return fold(number, margins_of(keys), carry)

                    fetch(jnp.int32(0))
                    return lax.fori_loop(0, PASSES, one_pass, initial)

                visit(Round(batch, head, index, tile, passes), *extra_refs)

            @pl.when(chunk * chunk_keys < stop)
            def _() -> None:
                @pl.when(warpgroup == 0)
                def _() -> None:
                    source = weights_ref.at[(batch * kv_heads + head) * tiles + tile]
                    plgpu.copy_gmem_to_smem(source, pooled, pooled_ready)

                plgpu.barrier_wait(pooled_ready)

                @pl.loop(0, rounds)
                def _(i: jax.Array) -> None:
                    index = (chunk * rounds + i) * WARPGROUPS + warpgroup
                    pl.when(index * ROUND < stop)(lambda: one_round(index))

        by_tile = pad_to(self.weights.astype(jnp.bfloat16), 4, self.padded_lists).reshape(
            batch_size * kv_heads, powers * step, tiles, columns, head_dim
        )
        pooled_shape = (powers * step * columns, head_dim)
        return self.options.kernel(
            body,
            name,
            out_type=out_type,
            scratch_types=(
                swizzled(pooled_shape, jnp.bfloat16),
                swizzled((WARPGROUPS, 2, WGMMA_ROWS, head_dim), self.key.dtype),
                plgpu.Barrier(),
            ),
            grid=(batch_size, kv_heads, pl.cdiv(length, chunk_keys), tiles),
            grid_names=("batch", "head", "chunk", "tile"),
            num_threads=WARPGROUPS,
            thread_name="warpgroup",
        )(
            self.key,
            self.origin,
            by_tile.swapaxes(1, 2).reshape(-1, *pooled_shape),
            pad_to(self.thresholds, 3, self.padded_lists),
            pad_to(self.stops, 1, self.padded_lists)
            .reshape(batch_size, tiles, columns)
            .max(axis=2),
            *extras,
        )
