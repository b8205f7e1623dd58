"""What the shared kernels need to know of Hopper."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax.pallas_kernels.mosaic import options
from anchor_jax.pallas_kernels.mosaic.options import Factors, Tiling

# By head size. At 128, the outputs of 256 rows leave registers for only 64 keys' scores.
_TILINGS = {
    64: (Tiling(256, 128, 4), Tiling(128, 128, 4), Tiling(256, 64, 8)),
    96: (Tiling(256, 64, 6), Tiling(128, 128, 4)),
    128: (Tiling(256, 64, 4), Tiling(128, 128, 3), Tiling(128, 64, 6)),
    256: (Tiling(128, 64, 2),),
}


class Options(options.Options):
    shared_bytes = 227 * 1024
    widest = 128
    needs_fence = True  # wgmma reads through the async proxy.

    def offers(self, head_dim: int) -> Sequence[Tiling]:
        return _TILINGS[head_dim]

    def for_few(self, head_dim: int, keys: float) -> Tiling | None:
        # Thread blocks of 128 rows waste less of the diagonal and of the last wave. They gather
        # twice as much, which costs little while most of a KV head stays in L2.
        return _TILINGS[128][1] if head_dim == 128 and keys <= 32768 else None

    def lean(self, head_dim: int) -> Tiling | None:
        return _TILINGS[64][1] if head_dim == 64 else None

    def products(self, *pairs: Factors) -> jax.Array:
        def multiply(acc: Ref) -> jax.Array:
            for a, b in pairs:
                start_matmul(acc, a, b, transposed=True)
            return acc[...]  # Reading an accumulator waits for its matmuls.

        rows, columns = (x.shape[0] for x in pairs[0])
        return pl.run_scoped(multiply, plgpu.ACC((rows, columns), jnp.float32))

    def multiply_add(self, total: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
        return pl.run_state(lambda acc: start_matmul(acc, a, b))(plgpu.ACC.init(total))


def start_matmul(acc: Ref, a: jax.Array | Ref, b: Ref, *, transposed: bool = False) -> None:
    """Starts `acc += a @ b`, or `a @ b.T`. The warpgroup goes on while the tensor cores work."""
    right = b.transpose((1, 0)) if transposed else b  # type: ignore[attr-defined]
    plgpu.wgmma(acc, a, right)  # type: ignore[arg-type]
