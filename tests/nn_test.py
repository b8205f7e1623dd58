import functools
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

from anchor_jax import AnchorAttention, AnchorConfig, anchor_attention, select_stripes
from anchor_jax.core.mask import Mask
from anchor_jax.models import Llama
from anchor_jax.nn import rotary
from anchor_jax.op.dense import EVERYTHING
from tests import support

DENSE, SPARSE = AnchorConfig(theta=np.inf, step=1), AnchorConfig(theta=3.0, step=1)
X = np.random.default_rng(0).normal(size=(2, 520, 32)).astype(np.float32)
assert_close = functools.partial(chex.assert_trees_all_close, atol=2e-5)


@functools.partial(jax.jit, static_argnames="decode")
def jitted(layer, x, **arguments):
    """One compile, in place of one for each operation."""
    return layer(x, **arguments)


def stock(**options):
    return nnx.MultiHeadAttention(
        4, 32, num_kv_heads=2, decode=False, precision="highest", rngs=nnx.Rngs(0), **options
    )


class AnchorAttentionTest(parameterized.TestCase):
    def layer(self, config, **options):
        layer = AnchorAttention(4, 32, num_kv_heads=2, config=config, rngs=nnx.Rngs(1), **options)
        nnx.update(layer, nnx.state(stock(), nnx.Param))
        return layer

    @pytest.mark.slow
    def test_takes_the_weights_of_the_stock_module(self):
        got = nnx.jit(lambda layer, x: layer(x))(self.layer(DENSE), X)
        assert_close(got, stock()(X, is_causal=True))

    @pytest.mark.slow
    def test_rope_and_padding(self):
        layer = self.layer(SPARSE, rope_theta=100.0)
        turn = np.exp(1j * np.arange(500)[:, None, None] * 100.0 ** -(np.arange(4) / 4))

        def rotated(x):
            z = (np.asarray(x[..., :4]) + 1j * np.asarray(x[..., 4:])) * turn
            return np.concatenate([z.real, z.imag], -1).astype(np.float32)

        x = X[1:, :500]
        query, key = rotated(layer.query(x)), rotated(layer.key(x))
        want = layer.out(anchor_attention(query, key, layer.value(x), config=SPARSE))
        assert_close(layer(X, seq_lengths=[520, 500])[1:, :500], want)

    @parameterized.parameters(
        ({"num_heads": 5}, "num_heads must divide"),
        ({"num_kv_heads": 3}, "num_kv_heads must divide"),
        ({"num_heads": 32, "rope_theta": 1e4}, "even head size"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "give rope_theta too"),
        ({"rope_theta": 1e4, "rope_scaling": {"rope_type": "yarn", "factor": 2}}, "needs original"),
        ({"rope_theta": 1e4, "rope_scaling": {"rope_theta": 5e5}}, "has its own"),
        ({"implementation": "gpu"}, "implementation must be"),
    )
    def test_refuses(self, changes, message):
        with self.assertRaisesRegex(ValueError, message):
            AnchorAttention(**{"num_heads": 4, "in_features": 32, "rngs": nnx.Rngs(0)} | changes)

    def test_none_is_dense_and_ignores_its_padding(self):
        x = X.copy()
        x[1, 500:] = np.nan
        got, want = self.layer(None)(x, seq_lengths=[520, 500]), stock()(X, is_causal=True)
        assert_close((got[0], got[1, :500]), (want[0], want[1, :500]))
        assert_close(got, self.layer(DENSE)(x, seq_lengths=[520, 500]))

    def test_an_offset_alone_moves_only_the_rotation(self):
        layer, seen = self.layer(None, rope_theta=100.0), []

        def keep_keys(query, key, value, **_):
            seen.append(key)
            return query

        layer(X[:, :40], attend_with=keep_keys)
        layer(X[:, 30:40], q_offset=30, attend_with=keep_keys)
        assert_close(seen[1], seen[0][:, 30:])
        assert_close(layer(X[:, :40], q_offset=[7, 99999]), layer(X[:, :40]))

    def test_rotation_is_accurate_at_position_one_million(self):
        positions, radians = np.arange(2**20 - 64, 2**20), rotary.frequencies(128, 5e5)
        got = np.asarray(rotary.angles(jnp.asarray(positions), radians), np.float64)
        self.assertLess(
            np.abs(np.exp(1j * got) - np.exp(1j * positions[:, None] * radians)).max(), 2e-6
        )


class CacheTest(parameterized.TestCase):
    def layer(self, config=SPARSE):
        rope = {"rope_theta": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
        return AnchorAttention(
            4, 32, num_kv_heads=2, config=config, qk_norm=True, **rope, rngs=nnx.Rngs(0)
        )

    @parameterized.parameters((SPARSE,), (None,))
    @pytest.mark.slow
    def test_chunks_equal_one_pass(self, config):
        layer = self.layer(config)
        first, cache = layer(X[:, :384], cache=layer.init_cache(2, 600), q_offset=0)
        second, cache = layer(X[:, 384:], cache=cache, seq_lengths=[136, 100])
        self.assertEqual(cache.lengths.tolist(), [520, 484])
        assert_close(np.concatenate([first, second], 1), layer(X, seq_lengths=[520, 484]))

    @pytest.mark.slow
    def test_decoding_is_dense_and_traces_once(self):
        layer = self.layer()
        _, cache = layer(X[:, :517], cache=layer.init_cache(2, 520))

        @jax.jit
        @chex.assert_max_traces(n=1)
        def step(layer, x, cache):
            return layer(x, cache=cache, decode=True)

        want = self.layer(None)(X)
        for at in range(517, 520):
            y, cache = step(layer, X[:, at : at + 1], cache)
            assert_close(y, want[:, at : at + 1])
        self.assertTrue(np.isnan(step(layer, X[:, :1], cache)[0]).all())  # The cache is full.

    @pytest.mark.slow
    def test_layers_share_a_cache_whose_lengths_move_with_the_last(self):
        layer = self.layer(None)
        _, cache = layer(X[:, :9], cache=layer.init_cache(2, 16, layers=2), layer=0)
        self.assertEqual(cache.lengths.tolist(), [0, 0])
        _, cache = layer(X[:, :9], cache=cache, layer=1)
        self.assertEqual(cache.lengths.tolist(), [9, 9])
        chex.assert_shape(cache.keys, (2, 2, 16, 2, 8))
        assert_close(cache.keys[0], cache.keys[1])

    def test_refuses(self):
        layer = self.layer()
        for arguments, message in (
            ({"decode": True}, "needs a cache"),
            ({"cache": layer.init_cache(2, 8)}, "9 tokens are more than the cache's 8"),
            ({"cache": layer.init_cache(1, 16)}, r"use init_cache\(2,"),
            ({"cache": layer.init_cache(2, 16, jnp.bfloat16)}, "'float32'"),
            ({"cache": layer.init_cache(2, 16), "layer": 1}, "layer must be from 0 to 0"),
            ({"cache": layer.init_cache(2, 16, layers=2)}, "say which with layer="),
            ({"cache": layer.init_cache(2, 32), "q_offset": 3}, "at most the cache's lengths"),
            ({"attend_with": lambda query, *_, **__: query.swapaxes(1, 2)}, "must return"),
            ({"attend_with": anchor_attention, "prompt_lengths": [9, 9]}, "not attend_with"),
            ({"prompt_lengths": 9}, r"prompt_lengths must have shape \(2,\)"),
            ({"cache": "keys"}, "cache must come from"),
            ({"q_offset": -1}, "q_offset must be from 0"),
            ({"seq_lengths": [9, 10]}, "seq_lengths must be from 0 to 9"),
        ):
            with self.subTest(message), self.assertRaisesRegex((ValueError, TypeError), message):
                layer(X[:, :9], **arguments)

    def test_a_traced_offset_past_the_lengths_gives_nan(self):
        layer = self.layer(None)
        run = jax.jit(lambda at: layer(X[:, :9], cache=layer.init_cache(2, 32), q_offset=at)[0])
        self.assertEqual(np.isnan(run(np.array([0, 3]))).any((1, 2)).tolist(), [False, True])

    def test_from_modules_takes_functions_and_checks_its_sizes(self):
        def made(head_dim):
            linear = functools.partial(nnx.Linear, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
            parts = linear(32, 16), linear(32, 8), linear(32, 8), linear(16, 32)
            settings = {"num_kv_heads": 2, "head_dim": head_dim, "config": None}
            return AnchorAttention.from_modules(*parts, key_norm=jnp.tanh, **settings)

        layer, x = made(4), jnp.bfloat16(X[:, :9])
        y, _ = nnx.jit(lambda layer: layer(x, cache=layer.init_cache(2, 9)))(layer)
        chex.assert_equal_shape([x, y])
        with self.assertRaisesRegex(ValueError, r"widths \[16, 8, 8\], which do not fit"):
            made(8)(x)
        with self.assertRaisesRegex(ValueError, "none of them 0"):
            layer(x[:0])

    @pytest.mark.slow
    def test_stock_parts_make_the_layer_of_a_real_checkpoint(self):
        """Qwen3's, which `checkpoint_test.py` holds to transformers."""
        model = Llama.from_pretrained(support.DATA / "qwen3", "float32", attention=None)
        theirs = jax.tree.map(lambda x: x[0], model.layers.self_attn)
        settings = {"config": None, "qk_norm": True, "rope_theta": 500.0, "use_bias": False}
        ours = AnchorAttention(4, 32, 64, num_kv_heads=2, **settings, rngs=nnx.Rngs(0))
        for name in ("query", "key", "value", "out"):
            kernel = getattr(ours, name).kernel
            kernel[...] = getattr(theirs, name).weight[...].T.reshape(kernel.shape)
        for name in ("query_norm", "key_norm"):
            getattr(ours, name).scale[...] = getattr(theirs, name).weight[...]
        assert_close(ours(X[:, :50]), theirs(X[:, :50]))


class FeatureTest(parameterized.TestCase):
    IDS = np.repeat([[0, 1, 0], [5, 5, 2]], [100, 380, 40], 1)

    @parameterized.parameters((None, 150), (DENSE, None), (None, None))
    @pytest.mark.slow
    def test_one_pass_chunks_and_decoding_agree_with_the_op(self, config, window):
        features = {
            "local_window_size": window,
            "logits_soft_cap": 2.0,
            "sink_logits": [1, 2, 3, 4],
        }
        layer = AnchorAttention(4, 32, num_kv_heads=2, config=config, **features, rngs=nnx.Rngs(0))
        arrays = (linear(X) for linear in (layer.query, layer.key, layer.value))
        # With this config and lookahead, all the calls of 520 rows share one compile.
        op = functools.partial(anchor_attention, config=config or EVERYTHING)
        run = functools.partial(layer, segment_ids=self.IDS, lookahead=True)
        want = layer.out(op(*arrays, segment_ids=self.IDS, lookahead=True, **features))
        assert_close(run(X), want)
        assert_close(run(X, attend_with=op), want)

        run = functools.partial(run, segment_ids=np.pad(self.IDS, ((0, 0), (0, 600))))
        first, cache = run(X, seq_lengths=[300, 300], cache=layer.init_cache(2, 1120), q_offset=0)
        second, cache = run(X[:, 300:518], cache=cache)
        third, _ = run(X[:, 518:], cache=cache, decode=True)
        assert_close(np.concatenate([first[:, :300], second, third], 1), want)

    @parameterized.parameters(SPARSE, None)
    @pytest.mark.slow
    def test_nan_in_the_padding_reaches_no_gradient(self, config):
        layer = AnchorAttention(4, 32, config=config, qk_norm=True, rngs=nnx.Rngs(0))
        slopes = jax.jit(jax.grad(lambda layer, x: layer(x, seq_lengths=[9, 5]).sum(), (0, 1)))
        padded = X[:, :9].copy()
        padded[1, 5:] = [[np.nan], [np.inf], [1e30], [0]]
        chex.assert_trees_all_equal(slopes(layer, padded), slopes(layer, X[:, :9]))
        chex.assert_tree_all_finite(slopes(layer, padded))

    @pytest.mark.slow
    def test_long_rope_goes_by_each_segments_own_length(self):
        scaling = {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [9] * 4}
        scaling |= {"factor": 4, "original_max_position_embeddings": 128}
        layer = AnchorAttention(
            4, 32, config=None, rope_theta=100.0, rope_scaling=scaling, rngs=nnx.Rngs(0)
        )
        # Short, long, and short but for its padding.
        x, ids = X[:1], np.repeat([[0, 1, 0]], [100, 200, 220], 1)
        apart = np.concatenate([x[:, first : first + 200] for first in (0, 100, 300)])
        alone = np.asarray(jitted(layer, apart, seq_lengths=[100, 200, 100]))
        want = np.concatenate([alone[0, :100], alone[1], alone[2, :100]])[None]
        assert_close(jitted(layer, x, segment_ids=ids, seq_lengths=[400])[:, :400], want)

        # The row passes the switch in the second call, and only its second segment does later.
        run = functools.partial(jitted, layer, segment_ids=ids)
        first, cache = run(x[:, :310], seq_lengths=[90], cache=layer.init_cache(1, 520))
        second, cache = run(x[:, 90:400], seq_lengths=[310], cache=cache)
        assert_close(np.concatenate([first[:, :90], second], 1), want)
        with self.assertRaisesRegex(ValueError, "cached keys no longer fit"):
            layer(x[:, 200:400], segment_ids=ids, cache=cache.truncate(200))

    @pytest.mark.slow
    def test_decoding_keeps_a_nan_in_its_segment(self):
        layer = AnchorAttention(4, 32, config=None, rngs=nnx.Rngs(0))
        run = functools.partial(jitted, layer, segment_ids=np.repeat([[0, 1]], 8, 1))
        x = X[:1, :9].copy()
        x[0, 3] = np.nan
        _, cache = run(x[:, :7], cache=layer.init_cache(1, 16))
        y, _ = run(x[:, 7:], cache=cache, decode=True)
        self.assertTrue(np.isnan(y[0, 0]).all())
        assert_close(y[:, 1:], jitted(layer, x[:, 8:]))

    @pytest.mark.slow
    def test_sink_logits_are_learnt(self):
        layer = AnchorAttention(4, 32, config=SPARSE, sink_logits=np.zeros(4), rngs=nnx.Rngs(0))
        slopes = nnx.jit(nnx.grad(lambda layer: jnp.square(layer(X[:, :128])).mean()))(layer)
        self.assertTrue((slopes["sink_logits"][...] < 0).all())  # More of them shrinks the output.


class DensityTest(parameterized.TestCase):
    def layer(self, config=SPARSE):
        return AnchorAttention(4, 32, num_kv_heads=2, config=config, rngs=nnx.Rngs(0))

    @pytest.mark.slow
    def test_a_prompts_last_block_is_dense_and_the_sown_density_counts_it(self):
        layer, ends = self.layer(AnchorConfig(theta=0.5, step=1)), np.array([600, 500])

        @jax.jit
        def run(layer):
            y, sown = nnx.capture(layer, nnx.Intermediate)(X, prompt_lengths=ends)
            query, key, value = layer.query(X), layer.key(X), layer.value(X)
            stripes = select_stripes(query, key, config=layer.config)
            sparse = anchor_attention(query, key, value, stripes=stripes)
            dense = jax.nn.dot_product_attention(query, key, value, is_causal=True)
            return y, sown["density"].get_value(), layer.out(sparse), layer.out(dense), stripes

        y, (density,), sparse, dense, stripes = run(layer)
        rows = np.arange(520)
        is_dense = (rows >= ends[:, None] - 128) & (rows < ends[:, None])
        self.assertGreater(np.abs(sparse - dense)[1, 500:].max(), 0.01)
        assert_close(y, np.where(is_dense[..., None], dense, sparse))

        kept = np.asarray(stripes.mask()).sum(-1)[..., rows // 128]
        dropped = (np.maximum(rows // 128 * 128 - 256, 0) - kept) * ~is_dense[:, None]
        assert_close(density, 1 - dropped.sum(-1) / (520 * 521 / 2))

    def test_dense_attention_sows_ones_for_each_batch_axis(self):
        captured = jax.jit(lambda layer, x: nnx.capture(layer, nnx.Intermediate)(x)[1])
        (density,) = captured(self.layer(None), X[None, :, :9])["density"].get_value()
        np.testing.assert_array_equal(density, np.ones((1, 2, 4), np.float32), strict=True)

    def test_unasked_it_is_not_computed_and_the_module_stays_as_it_was(self):
        layer = self.layer()
        structure = jax.tree.structure(layer)
        with mock.patch.object(Mask, "density", side_effect=AssertionError):
            jax.eval_shape(lambda x: layer(x, prompt_lengths=[520, 520]), X)
        self.assertEqual(jax.tree.structure(layer), structure)


if __name__ == "__main__":
    absltest.main()
