"""The Hopper kernels: on the GPU if there is one, and otherwise interpreted, detecting races."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax import AnchorConfig
from anchor_jax.pallas_kernels.mosaic import CANDIDATES
from anchor_jax.pallas_kernels.mosaic.ring import Ring
from anchor_jax.synthetic import striped_inputs
from anchor_jax.verify import verify
from tests import backend_suite, support

KERNELS = backend_suite.kernels("mosaic")
can_run = absltest.skipIf(
    KERNELS.options.interpret and jax.__version_info__ < (0, 12),
    "this JAX cannot interpret wgmma with a register operand",
)


def check(options, config):
    options = dataclasses.replace(options, interpret=KERNELS.options.interpret)
    query, key, value = striped_inputs(0, (1, 1400, 1, 64), 1, jnp.bfloat16, config.step)
    driver = dataclasses.replace(KERNELS, options=options)
    verify(query[:, 1300:], key, value, config, driver, q_offset=1300)


def release_before_reading():
    release = Ring.release

    def too_soon(ring, step, *tiles):
        release(ring, step)
        for tile in tiles:
            tile[ring.slot(step)]

    only_warn = functools.partial(plgpu.InterpretGPUParams, on_race="warn")
    with (
        mock.patch.object(Ring, "release", too_soon),
        mock.patch.object(plgpu, "InterpretGPUParams", only_warn),
    ):
        check(CANDIDATES[0], AnchorConfig(theta=20.0, step=1))


@can_run
class Bfloat16Test(backend_suite.BackendSuite, absltest.TestCase):
    implementation, dtype, head_dim, examples = KERNELS, jnp.bfloat16, 128, 3


@can_run
class Float16Test(backend_suite.BackendSuite, absltest.TestCase):
    implementation, dtype, head_dim, examples = KERNELS, jnp.float16, 64, 3


@can_run
class OptionsTest(parameterized.TestCase):
    @parameterized.parameters(*CANDIDATES[1:])
    def test_other_tiles_stages_and_routes(self, options):
        if KERNELS.options.interpret and options.route == "signal":
            self.skipTest("the interpreter has one route")
        check(options, AnchorConfig(budget=0.03, step=5))

    @absltest.skipUnless(KERNELS.options.interpret, "on a GPU, a race is undefined")
    def test_the_race_detector_sees_a_slot_reused_too_soon(self):
        _, log = support.finish(support.start(release_before_reading))
        self.assertIn("RACE DETECTED", log)


if __name__ == "__main__":
    absltest.main()
