"""The op's interface: its arguments, its errors, and JAX's transformations."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig, anchor_attention, select_stripes
from anchor_jax.testing.synthetic import striped_inputs

CONFIG = AnchorConfig(theta=5.0, step=1)
attend = functools.partial(anchor_attention, config=CONFIG)
select = functools.partial(select_stripes, config=CONFIG)
Q, KV = np.zeros((2, 8, 4, 16), np.float32), np.zeros((2, 8, 2, 16), np.float32)


def inputs():
    return striped_inputs(0, (2, 700, 2, 16), 1, jnp.float32, 1)


class BadInputTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"query": Q[0, 0]}, r"query must be \[batch"),
        ({"query": Q[0]}, "key and value must have none"),
        ({"bias": Q}, "takes no bias"),
        ({"mask": Q}, "documents as segment_ids"),
        ({"is_causal": False}, "is causal"),
        ({"segment_ids": [0] * 8}, r"segment_ids must have shape \(2, 8\)"),
        ({"segment_ids": np.zeros((2, 8))}, "segment_ids must hold integers"),
        ({"local_window_size": -1}, "local_window_size must be an integer from 0"),
        ({"local_window_size": (4, -1)}, "local_window_size must be"),
        ({"local_window_size": 4.0}, "local_window_size must be"),
        ({"local_window_size": np.array(-1)}, "local_window_size must be"),
        ({"local_window_size": np.array([4, 4, 4])}, "local_window_size must be"),
        ({"local_window_size": np.array(np.inf)}, "local_window_size must be"),
        ({"config": None, "head_budgets": [1] * 4}, "head_budgets drops keys.* is dense"),
        ({"config": None, "lookahead": 1}, "lookahead must be"),
        ({"config": None, "implementation": "mosaic"}, "'mosaic' takes bfloat16"),
        ({"implementation": "triton"}, "one of .*'mosaic_mma'.*, got 'triton'"),
        ({"logits_soft_cap": 0}, "logits_soft_cap must be a positive number"),
        ({"sink_logits": [0, 0]}, r"sink_logits must have shape \(4,\)"),
        ({"query": Q[:, :0]}, "none of them 0"),
        ({"query": Q.tolist()}, "query must be a JAX or NumPy array"),
        ({"query": Q.astype(np.int32)}, "query must be float32, bfloat16 or float16"),
        ({"key": KV.astype(np.float16)}, "key must have query's dtype"),
        ({"value": KV[:, :4]}, "value must have key's shape"),
        ({"value": None}, "value must be an array"),
        ({"query": Q[:1]}, "batch size"),
        ({"query": Q[..., :8]}, "head size"),
        ({"query": Q[:, :, :3]}, "3 heads must be a multiple of key's 2"),
        ({"query": Q[:, :3]}, "q_offset must give .*: 5 if"),
        ({"q_offset": -1}, "q_offset must be from 0"),
        ({"q_offset": 1}, "run past the 8 keys"),
        ({"q_offset": 0.0}, "q_offset must hold integers"),
        ({"query_seq_lengths": [1]}, r"query_seq_lengths must have shape \(2,\)"),
        ({"key_value_seq_lengths": [1, 9]}, "key_value_seq_lengths must be from 0 to 8"),
        ({"scale": 0.0}, "scale must be a positive number"),
        ({"config": 10.0}, "config must be an AnchorConfig"),
        ({"stripes": np.ones(3)}, "stripes must come from select_stripes"),
        ({"implementation": "cudnn"}, "implementation must be"),
        ({"implementation": "mosaic"}, "'mosaic' takes bfloat16 or float16, got float32"),
    )
    def test_names_the_cause(self, changes, message):
        with self.assertRaisesRegex((ValueError, TypeError), message):
            anchor_attention(**{"query": Q, "key": KV, "value": KV} | changes)

    def test_stripes_from_another_call(self):
        stripes = select(Q[:, :4], KV, q_offset=4)
        with self.assertRaisesRegex(ValueError, "stripes were selected for"):
            attend(Q, KV, KV, stripes=stripes)
        with self.assertRaisesRegex(ValueError, "same q_offset"):
            attend(Q[:, :4], KV, KV, q_offset=3, stripes=stripes)
        traced = jax.jit(lambda offset: attend(Q[:, :4], KV, KV, q_offset=offset, stripes=stripes))
        self.assertEqual(np.isnan(traced(np.array([4, 3]))).any((1, 2, 3)).tolist(), [False, True])

    def test_stripes_for_other_segments(self):
        ids = np.arange(16).reshape(2, 8) // 4
        stripes = select(Q, KV, segment_ids=ids)
        for other in (None, ids // 2):
            with self.assertRaisesRegex(ValueError, "selected for other segments"):
                attend(Q, KV, KV, stripes=stripes, segment_ids=other)

    def test_second_derivatives(self):
        slope = jax.grad(lambda q: attend(q, KV, KV).sum())
        with self.assertRaisesRegex(NotImplementedError, "first derivatives only"):
            jax.grad(lambda q: slope(q).sum())(Q)


class BehaviourTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_infinite_theta_and_a_scale_match_jax(self):
        arrays, config = inputs(), AnchorConfig(theta=np.inf, step=1)
        got = anchor_attention(*arrays, config=config, scale=0.1, return_residual=True)
        with jax.default_matmul_precision("highest"):
            want = jax.nn.dot_product_attention(
                *arrays, scale=0.1, is_causal=True, return_residual=True
            )
        chex.assert_trees_all_close(got, want, atol=2e-5)

    @parameterized.parameters("query_seq_lengths", "key_value_seq_lengths")
    def test_either_length_works_alone(self, name):
        arrays = inputs()
        out = attend(*arrays, **{name: [700, 530]})
        chex.assert_trees_all_close(
            out[1:, :530], attend(*(x[1:, :530] for x in arrays)), atol=2e-5
        )
        self.assertFalse(out[1, 530:].any())

    def test_density_counts_pairs(self):
        query, key, _ = inputs()
        stripes = select(query[:, 300:], key, q_offset=300)
        chex.assert_shape(stripes.mask(), (2, 2, 4, 700))
        row, column = np.arange(300, 700)[:, None], np.arange(700)
        exact = (column <= row) & ((column < 128) | (column >= row // 128 * 128 - 128))
        pairs = (exact | np.asarray(stripes.mask())[:, :, row[:, 0] // 128 - 2]).sum((2, 3))
        np.testing.assert_allclose(stripes.density, pairs / (column <= row).sum(), rtol=1e-6)

    def test_stripes_ignore_what_follows_their_group(self):
        query, key, _ = inputs()
        changed = select(query.at[:, 640:].multiply(-1), key.at[:, 640:].add(50)).mask()
        np.testing.assert_array_equal(changed[:, :, :5], select(query, key).mask()[:, :, :5])

    def test_traced_offsets_and_lengths_share_one_trace(self):
        query, key, value = inputs()

        @jax.jit
        @chex.assert_max_traces(n=1)
        def chunk(rows, offset, stop):
            return attend(rows, key, value, q_offset=offset, key_value_seq_lengths=stop)

        for offset in (0, 256):
            out = chunk(query[:, offset : offset + 128], offset, np.full(2, offset + 128))
            chex.assert_trees_all_close(out, attend(*inputs())[:, offset : offset + 128], atol=2e-5)

    @pytest.mark.slow
    def test_no_batch_axis(self):
        arrays, ids = inputs(), np.arange(700) // 600
        got = attend(
            *(x[0] for x in arrays), is_causal=True, segment_ids=ids, query_seq_lengths=650
        )
        want = attend(*arrays, segment_ids=[ids, ids], query_seq_lengths=[650, 1])
        chex.assert_trees_all_close(got, want[0], atol=1e-6)

    @pytest.mark.slow
    def test_a_segment_on_a_group_boundary_gives_what_it_gives_alone(self):
        arrays, config = inputs(), AnchorConfig(budget=0.1, step=1)
        ids = np.tile(np.arange(700) >= 128, (2, 1))
        packed = anchor_attention(*arrays, config=config, segment_ids=ids)
        alone = anchor_attention(*(x[:, 128:] for x in arrays), config=config)
        chex.assert_trees_all_close(packed[:, 128:], alone, atol=2e-5)

    @pytest.mark.slow
    def test_density_counts_the_pairs_that_segments_allow(self):
        query, key, _ = inputs()
        ids = np.repeat([0, 1, 2], [50, 600, 50])
        stripes = select(query, key, segment_ids=[ids, ids])
        row, column = np.indices((700, 700))
        seen = (column <= row) & (ids[row] == ids[column])
        exact = (column < 50 + 128) | (column >= row // 128 * 128 - 128)
        pairs = (seen & (exact | np.asarray(stripes.mask())[:, :, row[:, 0] // 128])).sum((2, 3))
        np.testing.assert_allclose(stripes.density, pairs / seen.sum(), rtol=1e-6)
        self.assertLess(stripes.density.max(), 0.95)

    def test_nan_stays_in_its_segment(self):
        query, key, value = map(np.array, inputs())
        ids = np.tile(np.repeat([0, 1, 2], [50, 600, 50]), (2, 1))
        want = np.array(attend(query, key, value, segment_ids=ids))
        value[0, 10] = key[1, 660, 0, 3] = query[0, 690, 1] = np.nan
        want[0, 10:50] = want[1, 660:] = want[0, 690, 1] = np.nan
        np.testing.assert_array_equal(attend(query, key, value, segment_ids=ids), want)

    def test_vmap(self):
        query, key, value = inputs()
        mapped = jax.vmap(attend, (0, None, None))(jnp.stack([query, -query]), key, value)
        chex.assert_trees_all_close(mapped[1], attend(-query, key, value), atol=1e-6)

    def test_with_64_bit_types_enabled(self):
        arrays = inputs()
        with jax.enable_x64():
            got = attend(*arrays, q_offset=0, query_seq_lengths=[700, 700])
        chex.assert_trees_all_close(got, attend(*arrays), atol=1e-6)


class HeadLimitsTest(parameterized.TestCase):
    ARRAYS = striped_inputs(0, (1, 900, 4, 16), 2, step=1)

    @pytest.mark.slow
    def test_each_head_gives_what_its_theta_gives_whatever_the_configs_limit(self):
        config, thetas = AnchorConfig(budget=0.5, step=1), np.array([3.0, 6.0, 6.0, 3.0])
        op = jax.jit(lambda x: anchor_attention(*self.ARRAYS, config=config, head_thetas=x))
        low, high = (
            anchor_attention(*self.ARRAYS, config=AnchorConfig(theta=x, step=1)) for x in (3, 6)
        )
        self.assertGreater(np.abs(low - high).max((0, 1, 3)).min(), 0.01)
        want = np.where(thetas[:, None] == 3, low, high)
        np.testing.assert_allclose(op(thetas), want, atol=1e-6)
        np.testing.assert_allclose(
            jax.vmap(op)(np.stack([thetas, 0 * thetas + 6]))[1], high, atol=1e-6
        )

    @pytest.mark.slow
    def test_each_head_gives_what_it_gives_alone_under_its_own_budget(self):
        (query, key, value), budgets = self.ARRAYS, [0.01, 0.9, 0.9, 0.01]
        op = functools.partial(anchor_attention, config=AnchorConfig(theta=3, step=1))
        got = jax.jit(lambda x: op(*self.ARRAYS, head_budgets=x))(np.array(budgets))
        for head, budget in enumerate(budgets):
            alone = (query[:, :, [head]], key[:, :, [head // 2]], value[:, :, [head // 2]])
            want = anchor_attention(*alone, config=AnchorConfig(budget=budget, step=1))
            np.testing.assert_allclose(got[:, :, [head]], want, atol=1e-5)

    @pytest.mark.slow
    def test_stripes_bring_their_weights(self):
        config = AnchorConfig(budget=0.9, step=1)
        stripes = select_stripes(*self.ARRAYS[:2], config=config)
        np.testing.assert_array_equal(stripes.weights() >= 1, stripes.mask())
        self.assertGreater(stripes.weights().max(), 10)
        want = anchor_attention(*self.ARRAYS, config=config)
        np.testing.assert_allclose(anchor_attention(*self.ARRAYS, stripes=stripes), want, atol=1e-6)
        for name in ("head_thetas", "head_budgets"):
            with self.assertRaisesRegex(ValueError, f"{name}.*give it to select_stripes"):
                anchor_attention(*self.ARRAYS, stripes=stripes, **{name: [1] * 4})

    @parameterized.parameters(
        ({"head_budgets": [1, 1, 0, 1]}, "above 0"),
        ({"head_budgets": [np.inf] * 4}, "finite"),
        ({"head_budgets": [1, 1]}, r"shape \(4,\)"),
        ({"head_budgets": [1] * 4, "head_thetas": [9] * 4}, "not both"),
    )
    def test_bad_budgets(self, given, message):
        with self.assertRaisesRegex(ValueError, f"head_budgets.*{message}"):
            anchor_attention(*self.ARRAYS, **given)

    def test_a_traced_budget_that_is_not_above_0_keeps_every_key(self):
        op = functools.partial(select_stripes, *self.ARRAYS[:2], config=AnchorConfig(step=1))
        stripes = jax.jit(lambda x: op(head_budgets=x))(np.array([0, -1, np.nan, 0]))
        np.testing.assert_array_equal(stripes.density, 1)

    @parameterized.parameters(
        (9.0, r"shape \(4,\)"),
        ([9, 9], r"shape \(4,\)"),
        ([np.nan] * 4, "NaN"),
        (["9"] * 4, "numbers"),
    )
    def test_bad_thetas(self, thetas, message):
        with self.assertRaisesRegex((ValueError, TypeError), f"head_thetas.*{message}"):
            anchor_attention(*self.ARRAYS, head_thetas=thetas)


if __name__ == "__main__":
    absltest.main()
