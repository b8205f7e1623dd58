"""Each method's priorities, at a cut, against the method carried out step by step."""

import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig, select_stripes
from anchor_jax.evaluation import methods
from anchor_jax.testing.synthetic import striped_inputs

LENGTH = 3072
BLOCKS = LENGTH // 128
QUERY, KEY = (np.asarray(x)[0, :, 0] for x in striped_inputs(0, (1, LENGTH, 1, 16), 1)[:2])


def softmax(scores, is_seen):
    weights = np.exp(np.float64(scores) - scores.max()) * is_seen
    return weights / weights.sum(-1, keepdims=True)


def lines(query, key, last):
    weights = softmax(query[-last:] @ key.T / 4, np.tri(LENGTH)[-last:])
    by_distance = np.zeros(LENGTH)
    for row, position in zip(weights, range(LENGTH - last, LENGTH), strict=True):
        by_distance[: position + 1] += row[position::-1] / last
    return weights.mean(0), by_distance


def largest(shares, count, always):
    return {*np.argsort(-np.where(np.arange(len(shares)) < always, 2, shares))[:count]}


class MethodsTest(parameterized.TestCase):
    def assert_keeps(self, name, cut, want, query=QUERY, key=KEY):
        """In the last group. `want` is by pair, or by block."""
        *_, last = methods.strips(query, key)
        got = np.asarray(last.priorities(methods.METHODS[name]) >= cut)
        size = LENGTH // len(want)
        want = want.repeat(size, 0).repeat(size, 1) | (
            np.kron(np.eye(BLOCKS), np.ones((128, 128))) > 0
        )
        np.testing.assert_array_equal(got, (want & np.tri(LENGTH, dtype=bool))[-512:])
        self.assertBetween(got.mean(), 0.15, 0.85)

    def test_minference_covers_its_diagonals_with_squares(self):
        columns, diagonals = lines(QUERY, KEY, 64)
        want = np.zeros((LENGTH, LENGTH), bool)
        want[:, list(largest(columns, 61, 30))] = True
        for distance in largest(diagonals, 241, 100):
            for row in range(0, LENGTH, 64):
                want[row : row + 64, max(row - distance, 0) : max(row - distance + 64, 0)] = True
        self.assert_keeps("vertical-slash", -240, want)

    @parameterized.parameters(0.05, 0.9, 0.995)
    def test_flex_prefill_counts_blocks_from_single_lines(self, gamma):
        want, (rows, columns) = np.zeros((BLOCKS, BLOCKS), bool), np.indices((BLOCKS, BLOCKS))
        query = 1.5 * QUERY
        for shares, place in zip(lines(query, KEY, 128), (columns, rows - columns), strict=True):
            count = ((np.cumsum(-np.sort(-shares)) <= gamma).sum() + 1) // 128 + 1
            want |= np.isin(place, [*largest(shares.reshape(-1, 128).sum(1), max(count, 4), 1)])
        self.assert_keeps("FlexPrefill", 1 - gamma, want, query)

    def test_flex_prefill_trusts_an_estimate_that_is_right(self):
        query, key = (x[::128].repeat(128, 0) for x in (QUERY / 4, KEY))
        pooled = softmax(query[::128] @ key[::128].T / 4, np.tri(BLOCKS)).ravel()
        want = np.zeros(BLOCKS**2, bool)
        want[np.argsort(-pooled)] = np.cumsum(-np.sort(-pooled)) <= 0.9 * BLOCKS
        want, (rows, columns) = want.reshape(BLOCKS, -1), np.indices((BLOCKS, BLOCKS))
        for shares, place in zip(lines(query, key, 128), (columns, rows - columns), strict=True):
            want |= np.isin(place, [*largest(shares.reshape(-1, 128).sum(1), 4, 1)])
        self.assert_keeps("FlexPrefill", 0.1, want, query, key)

    def test_xattention_sums_antidiagonals(self):
        scores = QUERY @ KEY.T / 4
        means = sum(scores[7 - i :: 8, i::8] for i in range(8)) / 8
        shares = softmax(means, np.tri(len(means))).reshape(BLOCKS, 16, BLOCKS, 16).sum(3).mean(1)
        want = np.eye(BLOCKS, dtype=bool)
        want[:, 0] = True
        for kept, row in zip(want, shares, strict=True):
            while row[kept].sum() < 0.6:
                kept[np.where(kept, 0, row).argmax()] = True
        self.assert_keeps("XAttention", 0.4, want)

    @parameterized.parameters("variance", "mean")
    @pytest.mark.slow
    def test_the_rules_masks_are_the_ops(self, rule):
        query, key, _ = striped_inputs(0, (1, 1536, 1, 16), 1, jnp.float32)
        want = select_stripes(query, key, config=AnchorConfig(rule=rule, theta=6)).mask()[0, 0, 2]
        *_, last = methods.strips(query[0, :, 0], key[0, :, 0])
        got = last.priorities(methods.METHODS[f"{rule} rule"])[0] >= -6
        self.assertBetween(want.sum(), 50, 700)
        np.testing.assert_array_equal(got[128:896], want[128:896])

    @parameterized.parameters("best stripes", "best blocks")
    def test_finds_a_planted_column(self, name):
        key = jnp.zeros((1536, 4)).at[300].set(5)
        *_, last = methods.strips(jnp.ones((1536, 4)), key)
        priorities = np.asarray(last.priorities(methods.METHODS[name]))[0]
        self.assertGreater(priorities[300], priorities[600])


if __name__ == "__main__":
    absltest.main()
