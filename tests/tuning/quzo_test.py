"""The QuZO step. The statistical tests are seeded, and allow four standard errors."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from anchor_jax.models import Quantized
from anchor_jax.models.decoder.layers import Linear
from anchor_jax.models.families.family import Tensor
from anchor_jax.tuning import make_step, noise, quzo

KEYS = jax.random.split(jax.random.key(0), 100_000)
POINT = np.array([[0.75, -0.5, 0.25, 1.75]], np.float32)  # On the 4-bit grid.
CURVATURE = np.array([[1.0, 2.0, 3.0, -1.0], [2.0, 1.0, 0.0, 0.5], [0, 0, 1.0, 0]], np.float32)
GRADIENT = (CURVATURE.T @ CURVATURE @ POINT[0])[None]


def values(weight):
    return weight.widen() if isinstance(weight, Quantized) else weight


def quadratic(weight):
    return jnp.square(CURVATURE @ values(weight)[0]).sum() / 2


def errors(samples, mean):
    """How far each entry's mean is from `mean`, in standard errors."""
    samples = np.asarray(samples, np.float64)
    return np.abs(samples.mean(0) - mean) / (samples.std(0) / np.sqrt(len(samples)))


def changes(weight, learning_rate, **settings):
    step = jax.jit(make_step(quadratic, eps=1e-2, **settings).__wrapped__)  # Not consuming.
    return jax.vmap(lambda key: values(step(weight, key, learning_rate)[0]) - POINT)(KEYS)


class StatisticsTest(parameterized.TestCase):
    def test_rounding_is_unbiased_and_goes_to_a_neighbour(self):
        x = np.array([-6.3, -0.5, -0.001, 0.001, 0.25, 2.9], np.float32)
        rounded = noise.round_stochastically(KEYS[0], jnp.tile(x, (400_000, 1)))
        self.assertLess(errors(rounded, x).max(), 4)
        self.assertTrue(((rounded == np.floor(x)) | (rounded == np.ceil(x))).all())

    @parameterized.parameters((2, 3), (4, 15))
    def test_a_perturbation_has_its_width(self, bits, levels):
        self.assertLen(np.unique(noise.perturbation(KEYS[0], (100_000,), bits, 1)), levels)

    @parameterized.parameters(2, 4, None)
    def test_the_two_copy_estimate_is_unbiased(self, bits):
        estimates = -changes(POINT, 1.0, perturbation_bits=bits)
        self.assertLess(errors(estimates, GRADIENT).max(), 4)

    def test_a_one_copy_estimate_is_not(self):
        self.enter_context(mock.patch.object(quzo, "UPDATE", quzo.TRIAL))
        estimates = -changes(POINT, 1.0)
        self.assertGreater(errors(estimates, GRADIENT).max(), 6)
        # Rounding adds a variance of grid**2 / 6 to each entry, and the estimate grows by that.
        self.assertLess(errors(estimates, GRADIENT * (1 + (4 / 7) ** 2 / 6)).max(), 4)

    def test_an_update_far_below_the_grid_is_unbiased_too(self):
        moved = changes(Quantized.of(POINT, 4), 5e-3)
        self.assertEqual(np.abs(moved[moved != 0]).min(), 0.25)
        # The last entry is at the grid's end, so it can only fall.
        self.assertLess(errors(moved, -5e-3 * GRADIENT)[0, :3].max(), 4)
        self.assertGreater(errors(moved, 0)[0, :3].max(), 12)
        self.assertEqual(moved[:, 0, 3].max(), 0)

    def test_queries_share_the_step_and_lower_its_noise(self):
        one, four = (-changes(POINT, 1e-4, queries=count) / 1e-4 for count in (1, 4))
        self.assertLess(errors(four, GRADIENT).max(), 4)
        self.assertAlmostEqual(float(one.var(0).sum() / four.var(0).sum()), 4, delta=0.2)


class StepTest(parameterized.TestCase):
    def test_lowers_a_loss_on_a_mixed_tree_with_a_scanned_stack(self):
        target = np.random.default_rng(0).uniform(-0.5, 0.5, (3, 2, 4)).astype(np.float32)
        start = np.zeros_like(target)
        start[..., 0] = 1

        def loss(weights, target):
            parts = jax.lax.map(lambda x: x[0].widen() - x[1], (weights["stack"], target))
            return jnp.square(parts).sum() + jnp.square(weights["rest"][0] - 1).sum()

        weights, step = {"stack": Quantized.of(start, 8), "rest": [jnp.zeros(3)]}, make_step(loss)
        for key in KEYS[:400]:
            weights, _ = step(weights, key, 0.015, target)
        np.testing.assert_allclose(weights["stack"].widen(), target, atol=0.05)
        np.testing.assert_allclose(weights["rest"][0], 1, atol=0.05)

    def test_a_stack_widens_whole_as_it_does_in_a_scan(self):
        stack = quzo.perturbed(Quantized.of(np.zeros((3, 2, 4)), 4), KEYS[0], 1.0, 4)
        np.testing.assert_array_equal(stack.widen(), jax.lax.map(Quantized.widen, stack))
        self.assertFalse(np.array_equal(stack.widen()[0], stack.widen()[1]))

    def test_probing_does_not_move_the_weights(self):
        step = make_step(lambda w: quadratic(w[0]) + quadratic(w[1]))
        weights = (Quantized.of(POINT, 4), jnp.array(POINT / 3))
        for key in KEYS[:50]:
            weights, _ = step(weights, key, 0.0)
        np.testing.assert_array_equal(weights[0].widen(), POINT)
        np.testing.assert_array_equal(weights[1], POINT / 3)

    def test_a_perturbation_survives_16_bit_activations(self):
        # At 7, bfloat16's step is 0.03. The two sevens cancel, and leave the perturbation.
        weight = Quantized.of(np.tile([7.0, -7.0], (64, 1)), 4)
        probe = quzo.perturbed(weight, KEYS[0], 1e-3, 4)
        out = Linear({"x.weight": probe}, "x", Tensor("x", (64, 2)), None)(
            jnp.ones(2, jnp.bfloat16)
        )
        wanted = (probe.widen() - weight.widen()).sum(1)
        self.assertGreater(np.abs(wanted).max(), 1e-3)
        np.testing.assert_allclose(out.astype(np.float32), wanted, atol=3e-5)

    def test_what_the_first_evaluation_chose_is_held_for_the_second(self):
        def loss(weight, held):
            choice = weight > 0 if held is None else held
            return 3 * weight + choice, choice

        held, _ = make_step(loss, hold=True)(0.0, KEYS[1], 1.0)
        smooth, _ = make_step(lambda weight: 3 * weight)(0.0, KEYS[1], 1.0)
        self.assertNotEqual(smooth, 0)
        self.assertAlmostEqual(float(held), float(smooth), places=3)

    def test_clip_bounds_the_slope(self):
        free, clipped = (
            make_step(lambda w: 100 * w, clip=clip, perturbation_bits=None)(0.0, KEYS[1], 1.0)[0]
            for clip in (None, 2.0)
        )
        self.assertAlmostEqual(float(clipped), -2 * np.sqrt(-free / 100), places=4)

    @parameterized.parameters(np.nan, np.inf)
    def test_a_loss_that_is_not_finite_is_reported_and_changes_nothing(self, bad):
        step = make_step(lambda w: jnp.where(w.widen().sum() > POINT.sum(), bad, 0.0), clip=1.0)
        weight, value = step(Quantized.of(POINT, 4), jax.random.PRNGKey(0), 1.0)
        self.assertFalse(np.isfinite(value))
        np.testing.assert_array_equal(weight.widen(), POINT)

    def test_refuses(self):
        for settings in ({"eps": 0}, {"queries": 0}, {"perturbation_bits": 1}, {"clip": -1}):
            with self.assertRaisesRegex(ValueError, f"{next(iter(settings))} must be"):
                make_step(quadratic, **settings)
        with self.assertRaisesRegex(TypeError, r"weights\['w'\] is bfloat16"):
            make_step(quadratic)({"w": jnp.ones(2, jnp.bfloat16)}, KEYS[0], 1.0)
        for loss in (jnp.square, lambda w: w.sum().astype(jnp.bfloat16)):
            with self.assertRaisesRegex(ValueError, "must return a float32 scalar"):
                make_step(loss)(jnp.ones(2), KEYS[0], 1.0)


if __name__ == "__main__":
    absltest.main()
