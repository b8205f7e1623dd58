"""The shared memory of Hopper's attention kernel, where its producer and its consumers meet."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.blocks import STRIP
from anchor_jax.pallas_kernels.hopper.ring import Ring
from anchor_jax.pallas_kernels.mosaic.layouts import swizzled
from anchor_jax.pallas_kernels.mosaic.options import Tiling

CONSUMERS = 2  # Warpgroups. The producer is one more, and has the last number.


class Scratch[A](NamedTuple):
    """Delivery i brings the keys of tile i, and the values of tile i - 1, to slot `i % stages`.

    That is what a consumer multiplies in one turn.
    """

    queries: A  # [rows / 64, 64, D]. At the end, the output leaves through it.
    keys: A  # [stages, key_tile, D]
    values: A  # [stages, key_tile, D]
    biases: A  # float32 [stages + 1, key_tile]. The last row is for `ring_in`.
    turns: A  # A barrier for each consumer: the other has started its matmuls.
    full: A | None  # In the interpreter, the ring's barriers for a delivery that has landed.
    free: A  # The ring's barriers for a slot that both consumers have left.


def scratch_types(tiling: Tiling, query: jax.Array, interpret: bool) -> Scratch[object]:
    rows, key_tile, stages = tiling
    head_dim = query.shape[3]
    return Scratch(
        queries=swizzled((rows // STRIP, STRIP, head_dim), query.dtype),
        keys=swizzled((stages, key_tile, head_dim), query.dtype),
        values=swizzled((stages, key_tile, head_dim), query.dtype),
        biases=plgpu.SMEM((stages + 1, key_tile), jnp.float32),
        turns=plgpu.Barrier(num_barriers=CONSUMERS),
        full=plgpu.Barrier(num_barriers=stages) if interpret else None,
        free=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=stages),
    )


def ring_in(scratch: Scratch[Ref], interpret: bool) -> Ring:
    stages = scratch.keys.shape[0]
    # On a GPU these barriers are raw words. An array of their own would take a whole KiB of shared
    # memory, and there is none left.
    full = scratch.biases.at[stages] if scratch.full is None else scratch.full
    return Ring(stages, interpret, full, scratch.free)
