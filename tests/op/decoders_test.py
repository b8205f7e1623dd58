"""What real decoders ask of the op: dense layers, a traced window, values of another size.

The cases on a mesh are in `sharding_test.py`. All is synthetic.
"""

import functools
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig, anchor_attention, select_stripes
from anchor_jax.op import dense
from anchor_jax.testing import assert_matches_reference, reference, reference_attention
from anchor_jax.testing.synthetic import striped_inputs
from tests.backends import suite

CONFIG = AnchorConfig(theta=5.0, step=1)
ARRAYS = QUERY, KEY, VALUE = striped_inputs(0, (2, 700, 2, 16), 1, jnp.float32, 1)
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4)


@jax.jit
def windowed(window):
    return anchor_attention(*ARRAYS, config=CONFIG, local_window_size=window)


class DenseTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("few rows", 9, {}),
        ("many rows", 300, {"logits_soft_cap": 6.0, "sink_logits": [5.0, -1.0]}),
    )
    @pytest.mark.slow
    def test_output_and_gradients_with_nan_in_the_padding(self, rows, features):
        where = {"q_offset": [700 - rows, 3], "key_value_seq_lengths": [700, 8], "scale": 0.1}
        where |= features
        query, key, value = map(np.array, (QUERY[:, :rows], KEY, VALUE[..., :5]))
        query[1, 5:] = key[1, 8:] = value[1, 8:] = np.nan
        d_out = np.array(QUERY[:, -rows:, :, :5])

        @jax.jit
        def passes(*arrays):
            op = functools.partial(anchor_attention, config=None, **where)
            out, pull_back = jax.vjp(op, *arrays)
            return out, pull_back(d_out)

        out, got = passes(query, key, value)
        assert_close(out, reference_attention(query, key, value, config=None, **where))
        want = [np.zeros(x.shape) for x in got]
        for b, n, kv, head in reference.heads(query, key, 1, **where):
            real, every_key = len(head.query), np.ones((len(head.groups()), 700))
            found = head.gradients(value[b, :, kv], every_key, d_out[b, :real, n], np.zeros(real))
            want[0][b, :real, n] = found[0]
            want[1][b, :, kv] += found[1]
            want[2][b, :, kv] += found[2]
        chex.assert_trees_all_close(list(got), want, atol=1e-4, rtol=1e-4)

    @pytest.mark.slow
    def test_the_log_sum_exp_is_jaxs_and_every_key_is_a_stripe(self):
        got = anchor_attention(*ARRAYS, config=None, scale=0.1, return_residual=True)
        theirs = functools.partial(jax.nn.dot_product_attention, scale=0.1, is_causal=True)
        with jax.default_matmul_precision("highest"):
            want = jax.jit(functools.partial(theirs, return_residual=True))(*ARRAYS)
        chex.assert_trees_all_close(got, want, atol=2e-5)
        stripes = select_stripes(QUERY, KEY, config=None, lookahead=True)
        np.testing.assert_array_equal(stripes.density, 1)

    def test_decoding_under_a_mapped_window(self):
        row, windows = QUERY[:, -1:], np.array([40, 700, -1])
        op = functools.partial(anchor_attention, row, KEY, VALUE, config=None, q_offset=699)
        *got, spoilt = jax.jit(jax.vmap(lambda x: op(local_window_size=(x, 0))))(windows)
        for out, window in zip(got, (40, None), strict=True):
            where = {"q_offset": 699, "local_window_size": window}
            assert_close(out, reference_attention(row, KEY, VALUE, config=None, **where))
        self.assertTrue(np.isnan(spoilt).all())

    def test_cudnn_gets_the_scale_and_no_padding(self):
        """With JAX's own attention in its place."""

        def stand_in(*arrays, scale):
            return jax.nn.dot_product_attention(*arrays, scale=scale, is_causal=True)

        where = {"config": None, "scale": 0.1, "key_value_seq_lengths": [700, 300]}
        arrays = [x.at[1, 300:].set(np.nan) for x in ARRAYS]
        with (
            mock.patch.object(dense, "has_cudnn", return_value=True),
            mock.patch.object(dense, "cudnn_attention", side_effect=stand_in) as cudnn,
            mock.patch.object(jax.lax, "platform_dependent", lambda *x, cuda, **_: cuda(*x)),
            jax.default_matmul_precision("highest"),
        ):
            out = jax.jit(functools.partial(anchor_attention, **where))(*arrays)
        cudnn.assert_called_once()
        assert_close(out, reference_attention(*arrays, **where))


class TracedWindowTest(parameterized.TestCase):
    def test_one_that_covers_the_keys_is_no_window_to_the_bit(self):
        want = anchor_attention(*ARRAYS, config=CONFIG)
        for window in (699, 2**31 - 1):
            np.testing.assert_array_equal(windowed(window), want)
        exact = reference_attention(*ARRAYS, config=None)
        self.assertGreater(np.abs(want - exact).max(), 0.01)
        # As a plain integer, it is a window like any other.
        assert_close(reference_attention(*ARRAYS, config=CONFIG, local_window_size=699), exact)

    @parameterized.parameters(0, 150, 698, 699)
    def test_it_matches_the_reference(self, window):
        where = {"config": CONFIG, "local_window_size": jnp.int32(window)}
        assert_matches_reference(lambda *_: windowed(window), *ARRAYS, **where)

    def test_a_negative_one_gives_nan(self):
        self.assertTrue(np.isnan(windowed(-1)).all())

    @pytest.mark.slow
    def test_scanned_layers_have_the_gradients_of_their_own_calls(self):
        op = functools.partial(anchor_attention, key=KEY, value=VALUE, config=CONFIG)

        def loss(query, window):
            return jnp.sin(op(query, local_window_size=window))

        def scanned(queries):
            windows = np.array([700, 99])
            return jax.lax.map(lambda layer: loss(*layer), (queries, windows)).sum()

        slopes = jax.jit(jax.grad(scanned))(jnp.stack([QUERY, QUERY]))
        for got, window in zip(slopes, (None, 99), strict=True):
            where = {"local_window_size": window, "lookahead": False}
            for b, n, kv, head in reference.heads(*jax.device_get((QUERY, KEY)), 1, **where):
                values = np.asarray(VALUE[b, :, kv])
                stripes = head.select("variance", CONFIG.theta, None, 0)
                d_out = np.cos(head.attend(values, stripes)[0])
                assert_close(got[b, :, n], head.gradients(values, stripes, d_out, np.zeros(700))[0])

    @pytest.mark.slow
    def test_stripes_are_for_their_own_window(self):
        select = functools.partial(select_stripes, QUERY, KEY, config=CONFIG, lookahead=True)
        stripes = jax.jit(lambda x: select(local_window_size=x))
        np.testing.assert_array_equal(stripes(700).density, select().density)
        np.testing.assert_array_equal(stripes(99).density, 1)
        self.assertTrue(np.isnan(stripes(-1).density).all())
        with self.assertRaisesRegex(ValueError, "another window"):
            anchor_attention(*ARRAYS, stripes=stripes(700), local_window_size=jnp.int32(99))


class ValueSizeTest(parameterized.TestCase):
    @parameterized.parameters(("mosaic", 256), (None, 256), ("xla", 192))
    def test_heads_are_filled_up_to_a_size_that_has_kernels(self, implementation, size):
        key, value = (jax.ShapeDtypeStruct((1, 300, 1, x), jnp.bfloat16) for x in (192, 128))
        op = functools.partial(anchor_attention, implementation=implementation)
        traced = jax.make_jaxpr(op)(key, key, value)
        self.assertIn(f"bf16[1,300,1,{size}] = pad", str(traced))
        self.assertEqual(traced.out_avals[0].shape, value.shape)

    def test_a_shorter_value_gives_the_first_of_the_columns(self):
        want = anchor_attention(*ARRAYS, config=CONFIG)[..., :5]
        got = anchor_attention(QUERY, KEY, VALUE[..., :5], config=CONFIG)
        np.testing.assert_array_equal(got, want)


class InterpretedKernelsTest(absltest.TestCase):
    @pytest.mark.slow
    def test_a_traced_window_and_longer_values(self):
        query, key, value = striped_inputs(0, (1, 520, 1, 64), 1, jnp.bfloat16, 1)
        arrays = (query[:, 400:, :, :32], key[..., :32], value)
        where = {"config": CONFIG, "q_offset": 400}
        kernels = suite.kernels("mosaic_mma")
        op = jax.jit(functools.partial(anchor_attention, implementation=kernels, **where))
        for window in (np.array(150), np.array(520)):
            ours = functools.partial(op, local_window_size=window)
            assert_matches_reference(ours, *arrays, local_window_size=window, **where)
        with self.assertRaisesRegex(AssertionError, "the output is off"):  # It did drop keys.
            assert_matches_reference(ours, *arrays, config=None, q_offset=400)


if __name__ == "__main__":
    absltest.main()
