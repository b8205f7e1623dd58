"""What the rules are for, on synthetic inputs."""

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig, anchor_attention, select_stripes

DENSE = AnchorConfig(theta=np.inf)


def lost_mass(length, config):
    """What the last row drops, where a strong sink meets many faint keys.

    As the budget is, it is relative to the exact region's mass, which here is the sink's: 1.
    """
    scores = np.random.default_rng(0).normal(-13, 1.5, length).astype(np.float32)
    scores[0] = 0
    key = jnp.zeros((1, length, 1, 4)).at[0, :, 0, 0].set(scores)
    query = jnp.zeros((1, 512, 1, 4)).at[..., 0].set(1)
    where = {"q_offset": length - 512, "scale": 1.0, "return_residual": True}
    _, lse = anchor_attention(query, key, key, config=config, **where)
    return np.exp(scores.astype(np.float64)).sum() - np.exp(float(lse[0, -1, 0]))


def with_first_key_at(nats, seed=0):
    """Unit normals of head size 64, but for dimension 0, by which row i scores key 0 `nats[i]`."""
    query, key, value = np.random.default_rng(seed).standard_normal((3, len(nats), 64), np.float32)
    key[:, 0] = key[0] = 0
    key[0, 0], query[:, 0] = 160, nats / 20
    return query, key, value


def last_group(query, key, value, config):
    """Its output and log-sum-exp."""
    arrays = (x[None, :, None] for x in (query[-512:], key, value))
    where = {"q_offset": len(key) - 512, "return_residual": True}
    return [np.asarray(x)[0, :, 0] for x in anchor_attention(*arrays, config=config, **where)]


def losses(arrays, config):
    """The share of each row's attention that the last group drops."""
    return 1 - np.exp(last_group(*arrays, config)[1] - last_group(*arrays, DENSE)[1])


class HiddenRowsTest(parameterized.TestCase):
    @parameterized.parameters((2, 20), (2, 12), (8, 20), (64, 16))
    def test_mixed_rows_lose_at_most_twice_the_budget(self, every, nats):
        arrays = with_first_key_at(np.where(np.arange(4096) % every == 1, 0.0, nats))
        self.assertLess(losses(arrays, AnchorConfig()).mean(), 0.03)
        self.assertLess(losses(arrays, AnchorConfig(probes=0)).mean(), 0.03)

    def test_a_theta_still_averages_them(self):
        arrays = with_first_key_at(np.where(np.arange(4096) % 2, 0.0, 20))
        self.assertGreater(losses(arrays, AnchorConfig(theta=9)).mean(), 0.3)

    @parameterized.parameters(range(3))
    def test_a_lone_row_keeps_its_far_key(self, seed):
        query, key, value = with_first_key_at(np.full(4096, 14.0), seed)
        row, far = np.random.default_rng(seed).integers((3584, 128), (4096, 3456))
        query[row] += (30 * 8 - query[row] @ key[far]) * key[far] / (key[far] @ key[far])
        for config, is_kept in (
            (AnchorConfig(), True),
            (AnchorConfig(theta=9, probes=1), True),
            (AnchorConfig(theta=9), False),
        ):
            lost = losses((query, key, value), config)[row - 3584]
            self.assertAlmostEqual(lost, 0 if is_kept else 1, delta=0.01, msg=config)


class SummaryTest(absltest.TestCase):
    def test_rows_that_are_alike_lose_nothing(self):
        query, key, value = with_first_key_at(np.full(2048, 8.0))
        query = query[::128].repeat(128, 0)
        got = last_group(query, key, value, AnchorConfig(theta=-np.inf, summaries=True))
        for x, want in zip(got, last_group(query, key, value, DENSE), strict=True):
            np.testing.assert_allclose(x, want, atol=2e-5)

    def test_many_faint_keys_are_mostly_made_up_for(self):
        query, key, value = with_first_key_at(np.full(4096, 10.0))
        value[128:3456] += 1
        want = last_group(query, key, value, DENSE)[0]
        without, with_them = (
            np.linalg.norm(
                last_group(query, key, value, AnchorConfig(theta=5, summaries=x))[0] - want
            )
            for x in (False, True)
        )
        self.assertLess(with_them, without / 4)

    def test_the_density_counts_one_key_a_row(self):
        query, key, _ = (x[None, :, None] for x in with_first_key_at(np.zeros(1024)))
        for theta, more in ((-np.inf, 512), (np.inf, 0)):
            without, with_them = (
                select_stripes(query, key, config=AnchorConfig(theta=theta, summaries=x)).density
                for x in (False, True)
            )
            self.assertAlmostEqual((with_them - without).item() * 512 * 1025, more, delta=0.1)


class SelectionTest(parameterized.TestCase):
    def test_a_budget_holds_at_any_length_and_theta_does_not(self):
        lengths = (4096, 32768, 131072)
        for length in lengths:
            self.assertBetween(lost_mass(length, AnchorConfig(budget=0.01)), 0.008, 0.0101)
        short, _, long = (lost_mass(length, AnchorConfig(theta=10)) for length in lengths)
        self.assertLess(short, 0.02)
        self.assertGreater(long, 0.2)

    def test_the_variance_rule_finds_a_key_that_the_mean_cancels(self):
        key = np.zeros((1, 1024, 1, 4), np.float32)
        key[0, 0, 0, 0], key[0, 300, 0, 1] = 20, 25
        query = np.ones((1, 512, 1, 4), np.float32)
        query[0, ::2, 0, 1] = -1  # Half of the rows look at key 300, and half away from it.
        for rule, want in (("mean", []), ("variance", [300])):
            config = AnchorConfig(rule=rule, theta=10)
            stripes = select_stripes(query, key, config=config, scale=1.0, q_offset=512)
            self.assertEqual(np.flatnonzero(stripes.mask()).tolist(), want)


if __name__ == "__main__":
    absltest.main()
