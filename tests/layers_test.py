import functools

import chex
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx

from anchor_jax import AnchorAttention, AnchorConfig, anchor_attention, make_attention_fn, rotary

DENSE, SPARSE = AnchorConfig(theta=np.inf, step=1), AnchorConfig(theta=3.0, step=1)
X = np.random.default_rng(0).normal(size=(2, 520, 32)).astype(np.float32)
assert_close = functools.partial(chex.assert_trees_all_close, atol=2e-5)


def stock(**options):
    return nnx.MultiHeadAttention(
        4, 32, num_kv_heads=2, decode=False, precision="highest", rngs=nnx.Rngs(0), **options
    )


class AnchorAttentionTest(parameterized.TestCase):
    def layer(self, config, **options):
        layer = AnchorAttention(4, 32, num_kv_heads=2, config=config, rngs=nnx.Rngs(1), **options)
        nnx.update(layer, nnx.state(stock(), nnx.Param))
        return layer

    def test_takes_the_weights_of_the_stock_module(self):
        got = nnx.jit(lambda layer, x: layer(x))(self.layer(DENSE), X)
        assert_close(got, stock()(X, is_causal=True))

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
        ({"implementation": "gpu"}, "implementation must be"),
    )
    def test_refuses(self, changes, message):
        with self.assertRaisesRegex(ValueError, message):
            AnchorAttention(**{"num_heads": 4, "in_features": 32, "rngs": nnx.Rngs(0)} | changes)

    def test_rotation_is_accurate_at_position_one_million(self):
        positions, radians = np.arange(2**20 - 64, 2**20), rotary.frequencies(128, 5e5)
        got = np.asarray(rotary.angles(jnp.asarray(positions), radians), np.float64)
        self.assertLess(
            np.abs(np.exp(1j * got) - np.exp(1j * positions[:, None] * radians)).max(), 2e-6
        )


class AttentionFnTest(parameterized.TestCase):
    def test_in_nnx(self):
        want = stock()(X, is_causal=True)
        assert_close(stock(attention_fn=make_attention_fn(DENSE))(X), want)
        sparse = stock(attention_fn=make_attention_fn(SPARSE))(X)
        assert_close(sparse[:, :384], want[:, :384])
        self.assertGreater(jnp.abs(sparse - want).max(), 0.01)

    def test_in_linen_with_no_batch_axis(self):
        module = flax.linen.MultiHeadDotProductAttention(4, precision="highest")
        weights = module.init(jax.random.key(0), X[0])
        ours = module.clone(attention_fn=make_attention_fn(DENSE))
        mask = flax.linen.make_causal_mask(X[0, :, 0])
        assert_close(ours.apply(weights, X[0]), module.apply(weights, X[0], mask=mask))
        with self.assertRaisesRegex(ValueError, "takes no mask"):
            ours.apply(weights, X[0], mask=mask)

    @parameterized.parameters(
        ({"mask": np.ones((520, 520))}, "takes no mask"),
        ({"deterministic": False}, "no dropout"),
        ({"sow_weights": True}, "never builds the attention weights"),
        ({"inputs_k": X[:, :9]}, "self-attention"),
    )
    def test_refuses(self, arguments, message):
        layer = stock(attention_fn=make_attention_fn(), dropout_rate=0.1, deterministic=True)
        with self.assertRaisesRegex(ValueError, message):
            layer(X, **arguments)

    def test_refuses_a_bias(self):
        with self.assertRaisesRegex(ValueError, "no bias"):
            make_attention_fn()(X, X, X, bias=X)


if __name__ == "__main__":
    absltest.main()
