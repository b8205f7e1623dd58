"""The Triton kernels: on the GPU if there is one, and otherwise interpreted."""

import jax.numpy as jnp
from absl.testing import absltest

from anchor_jax import backends
from tests import backend_suite

MISSING = backends.objection("triton", jnp.bfloat16, 64)
KERNELS = None if MISSING else backend_suite.kernels("triton")


@absltest.skipIf(MISSING, MISSING)
class Bfloat16Test(backend_suite.BackendSuite, absltest.TestCase):
    implementation, dtype, head_dim = KERNELS, jnp.bfloat16, 128


@absltest.skipIf(MISSING, MISSING)
class Float16Test(backend_suite.BackendSuite, absltest.TestCase):
    implementation, dtype, head_dim = KERNELS, jnp.float16, 32


if __name__ == "__main__":
    absltest.main()
