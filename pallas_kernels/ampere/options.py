"""What the shared kernels need to know of Ampere."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Ref

from anchor_jax.pallas_kernels.ampere import mma
from anchor_jax.pallas_kernels.mosaic import options
from anchor_jax.pallas_kernels.mosaic.layouts import zeros
from anchor_jax.pallas_kernels.mosaic.options import Factors, Tiling

# By whether the head size is over 64, and whether the GPU is Ampere or Ada: the widest spill on
# later ones. The first of each takes under half of `shared_bytes`, so an SM holds two of them.
_TILINGS = {
    (True, True): (Tiling(128, 32, 1), Tiling(64, 64, 1), Tiling(64, 64, 2)),
    (True, False): (Tiling(64, 64, 1), Tiling(64, 64, 2)),
    (False, True): (Tiling(128, 64, 2), Tiling(128, 64, 1), Tiling(64, 128, 2)),
    (False, False): (Tiling(128, 64, 1), Tiling(64, 128, 2)),
}


class Options(options.Options):
    shared_bytes = 99 * 1024  # Ada's, and consumer Ampere's and Blackwell's.
    widest = 64
    needs_fence = False  # `ldmatrix` is an ordinary read.

    def offers(self, head_dim: int) -> Sequence[Tiling]:
        if head_dim == 256:  # On Blackwell, even these can spill a few registers.
            return (Tiling(64, 16, 2), Tiling(64, 16, 1))
        # Before JAX 0.12, the stripes' biases make the widest spill on Ampere too.
        has_room = self.major == 8 and (head_dim <= 64 or jax.__version_info__ >= (0, 12))
        return _TILINGS[head_dim > 64, has_room]

    def lean(self, head_dim: int) -> Tiling | None:
        if head_dim == 256:
            return self.offers(head_dim)[1]
        return Tiling(rows=64, key_tile=64, stages=2 if head_dim <= 64 else 1)

    def decoding_tile(self, head_dim: int) -> int:
        return 64 if head_dim < 256 else 16  # At 256, the sums take half of the registers.

    def products(self, *pairs: Factors) -> jax.Array:
        rows, columns = (x.shape[0] for x in pairs[0])
        total = zeros((rows, columns))
        for a, b in pairs:
            total = self.multiply_add(total, a, b, transposed=True)
        return total

    def multiply_add(
        self, total: jax.Array, a: jax.Array | Ref, b: Ref, *, transposed: bool = False
    ) -> jax.Array:
        """`total + a @ b`, or `total + a @ b.T`."""
        if self.interpret:
            right = b[...].T if transposed else b[...]
            return total + jnp.dot(a[...], right, preferred_element_type=jnp.float32)
        return mma.multiply_add(total, a, b, transposed=transposed)

    def scale_rows(self, x: jax.Array, factors: jax.Array) -> jax.Array:
        return x * factors[:, None] if self.interpret else mma.scale_rows(x, factors)
