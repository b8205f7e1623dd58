"""What the rules are for, on synthetic inputs."""

import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig, anchor_attention, select_stripes
from anchor_jax.pallas_kernels import sampling

DENSE = AnchorConfig(theta=np.inf)


def kept_share(length, config):
    """How much of the candidates' mass is in the log-sum-exp, for each of 32 heads.

    Each has keys of its own: a sink with a mass of 1, and faint ones that add up to about 1 more.
    """
    scores = np.random.default_rng(0).normal(-np.log(length) - 1, 1.5, (length, 32))
    scores[0] = 0
    key = jnp.zeros((1, length, 32, 2)).at[0, :, :, 0].set(scores)
    query = jnp.zeros((1, 1, 32, 2)).at[..., 0].set(1)
    where = {"q_offset": length - 1, "scale": 1.0, "return_residual": True}
    _, lse = anchor_attention(query, key, key, config=config, **where)
    lost = np.exp(scores).sum(0) - np.exp(np.float64(lse[0, 0]))
    return 1 - lost / np.exp(scores[128 : length - 640]).sum(0)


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
    @pytest.mark.slow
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


class SamplingTest(parameterized.TestCase):
    @parameterized.parameters(4096, 16384, 32768, 131072)
    @pytest.mark.slow
    def test_the_log_sum_exp_is_unbiased_where_a_theta_loses_much(self, length):
        budget = 0.1
        shares = kept_share(length, AnchorConfig(budget=budget))
        # The candidates' mass is about the anchor's, so their sum's variance is under budget / 40.
        deviation = np.sqrt(budget / 40)
        self.assertBetween(shares.std(), deviation / 10, 1.5 * deviation)
        self.assertAlmostEqual(shares.mean(), 1, delta=3 * deviation / np.sqrt(len(shares)))
        self.assertLess(kept_share(length, AnchorConfig(theta=np.log(40 / budget))).mean(), 0.7)

    def test_many_faint_values_reach_the_output(self):
        query, key, value = with_first_key_at(np.full(4096, 10.0))
        value[128:3456] += 1
        want = last_group(query, key, value, DENSE)[0]
        dropped, sampled = (
            np.linalg.norm(last_group(query, key, value, config)[0] - want)
            for config in (AnchorConfig(theta=np.log(40 / 0.1)), AnchorConfig(budget=0.1))
        )
        self.assertLess(sampled, dropped / 4)

    @pytest.mark.slow
    def test_random_normal_inputs_give_dense_attention(self):
        arrays = np.random.default_rng(0).standard_normal((3, 8192, 64), np.float32)
        got, want = (last_group(*arrays, config) for config in (AnchorConfig(), DENSE))
        np.testing.assert_allclose(got[0], want[0], atol=1e-6)

    def test_no_draw_is_within_rounding_of_a_chance(self):
        """Or backends whose exponentials differ in the last bits would keep different keys."""
        edges = sampling._DRAWS * np.exp(-sampling.NATS_PER_LEVEL * np.arange(15)) - 0.5
        self.assertGreater((np.abs(edges - edges.round()) / edges).min(), 2e-6)


class SelectionTest(parameterized.TestCase):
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
