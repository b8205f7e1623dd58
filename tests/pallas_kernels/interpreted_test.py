"""The GPU kernels: the whole suite on a GPU, and otherwise a few cases in Mosaic's interpreter.

The interpreter is slow, and `executed_test.py` runs the suite on the real code.
"""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from absl.testing import absltest, parameterized
from jax.experimental.pallas import mosaic_gpu as plgpu

from anchor_jax import AnchorConfig
from anchor_jax.pallas_kernels.hopper.ring import Ring
from anchor_jax.testing.verify import verify
from tests import support
from tests.backends import suite

HOPPER, AMPERE = map(suite.kernels, ("mosaic", "mosaic_mma"))
can_run = absltest.skipIf(
    HOPPER.options.interpret and jax.__version_info__ < (0, 12),
    "this JAX cannot interpret wgmma with a register operand",
)


def check(driver, config, head_dim=64, **options):
    driver = dataclasses.replace(driver, options=dataclasses.replace(driver.options, **options))
    arrays, where = suite.ragged(jnp.bfloat16, head_dim, config.step)
    verify(*arrays, config, driver, **where)


def release_before_reading():
    release = Ring.release

    def too_soon(ring, step, steps, *tiles):
        release(ring, step, steps)
        for tile in tiles:
            tile[ring.slot(step)]

    only_warn = functools.partial(plgpu.InterpretGPUParams, on_race="warn")
    with (
        mock.patch.object(Ring, "release", too_soon),
        mock.patch.object(plgpu, "InterpretGPUParams", only_warn),
    ):
        check(HOPPER, AnchorConfig(theta=20.0, step=1))


@absltest.skipIf(HOPPER.options.interpret, "needs a Hopper GPU")
class HopperBfloat16Test(suite.BackendSuite, absltest.TestCase):
    implementation, dtype, head_dim = HOPPER, jnp.bfloat16, 128


@absltest.skipIf(HOPPER.options.interpret, "needs a Hopper GPU")
class HopperFloat16Test(suite.BackendSuite, absltest.TestCase):
    implementation, dtype, head_dim = HOPPER, jnp.float16, 64


@absltest.skipIf(AMPERE.options.interpret, "needs a GPU")
class AmpereBfloat16Test(suite.BackendSuite, absltest.TestCase):
    implementation, dtype, head_dim = AMPERE, jnp.bfloat16, 128


@absltest.skipIf(AMPERE.options.interpret, "needs a GPU")
class AmpereFloat16Test(suite.BackendSuite, absltest.TestCase):
    implementation, dtype, head_dim = AMPERE, jnp.float16, 32


@can_run
class TilingTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("hopper_budget", HOPPER, AnchorConfig(budget=0.03, step=6), 128),
        ("hopper_theta", HOPPER, AnchorConfig(rule="mean", theta=7.0, step=3), 64),
        ("ampere_budget", AMPERE, AnchorConfig(budget=0.03, step=2), 64),
        ("ampere_theta", AMPERE, AnchorConfig(theta=7.0), 16),
    )
    @pytest.mark.slow
    def test_a_ragged_batch(self, driver, config, head_dim):
        check(driver, config, head_dim)

    @parameterized.parameters(
        (driver, tiling) for driver in (HOPPER, AMPERE) for tiling in driver.options.offers(64)[1:]
    )
    def test_other_tilings(self, driver, tiling):
        if driver.options.interpret:
            self.skipTest("needs a GPU")
        check(driver, AnchorConfig(budget=0.03, step=6), tiling=tiling)

    def test_rows_of_two_groups_cannot_share_a_gather(self):
        with self.assertRaisesRegex(
            ValueError, r"step 3, tiling must be one of \[\(128, 128, 4\)\]"
        ):
            check(HOPPER, AnchorConfig(step=3), tiling=(256, 128, 4))

    @absltest.skipUnless(HOPPER.options.interpret, "on a GPU, a race is undefined")
    @pytest.mark.slow
    def test_the_race_detector_sees_a_slot_reused_too_soon(self):
        _, log = support.finish(support.start(release_before_reading))
        self.assertIn("RACE DETECTED", log)


if __name__ == "__main__":
    absltest.main()
