import functools

import chex
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from flax import nnx

from anchor_jax import AnchorConfig, make_attention_fn

DENSE, SPARSE = AnchorConfig(theta=np.inf, step=1), AnchorConfig(theta=3.0, step=1)
X = np.random.default_rng(0).normal(size=(2, 520, 32)).astype(np.float32)
assert_close = functools.partial(chex.assert_trees_all_close, atol=2e-5)


def stock(**options):
    return nnx.MultiHeadAttention(
        4, 32, num_kv_heads=2, decode=False, precision="highest", rngs=nnx.Rngs(0), **options
    )


def masks():
    """Flax's own, with which positions are real."""
    ids = np.repeat([[0, 1, 1, 2, 2], [1, 1, 2, 2, 0]], [30, 200, 170, 100, 20], 1)
    causal, real = nnx.make_causal_mask(ids), ids > 0
    padding, keys = (nnx.make_attention_mask(x, real) for x in (real, np.ones_like(real)))
    segments = nnx.make_attention_mask(ids, ids, jnp.equal)
    return {
        "causal": (causal, ids >= 0),
        "padding": (nnx.combine_masks(causal, padding), real),
        "padded keys": (nnx.combine_masks(causal, keys, dtype=bool), real),
        "segments": (nnx.combine_masks(causal, segments), ids >= 0),
        "all": (jnp.tile(nnx.combine_masks(causal, padding, segments), (1, 4, 1, 1)), real),
    }


class MaskTest(parameterized.TestCase):
    def test_flaxs_masks_give_the_stock_result(self):
        ours = nnx.jit(lambda mask: stock(attention_fn=make_attention_fn(DENSE))(X, mask=mask))
        for name, (mask, real) in masks().items():
            with self.subTest(name):
                assert_close(ours(mask)[real], stock()(X, mask=mask)[real])

    def test_is_causal_completes_a_padding_mask(self):
        mask, real = masks()["padded keys"]
        got = stock(attention_fn=make_attention_fn(DENSE))(
            X, mask=real[:, None, None], is_causal=True
        )
        assert_close(got[real], stock()(X, mask=mask)[real])

    def test_other_masks_raise_or_give_nan(self):
        row, column = np.indices((9, 9))
        causal, x = column <= row, np.ones((2, 9, 2, 8), np.float32)
        others = {
            "bidirectional": np.ones_like(causal),
            "prefix": causal | (column < 3),
            "band": causal & (column > row - 3),
            "hole": causal & (column != 4),
            "strict": column < row,
            "additive": np.where(causal, 0, -1e9),
            "by head": np.stack([causal, row == column]),
        }
        function = functools.partial(make_attention_fn(), x, x, x, None)
        for name, other in others.items():
            mask = np.stack([np.broadcast_to(y, (2, 9, 9)) for y in (causal, other)]) != 0
            with self.subTest(name):
                with self.assertRaisesRegex(ValueError, "cannot express the mask of sequence 1"):
                    function(mask)
                is_nan = np.isnan(jax.jit(function)(mask))
                self.assertEqual((is_nan[0].any(), is_nan[1].all()), (False, True))

    def test_nnx_trains_on_a_padded_batch_and_decodes(self):
        (mask, real), found = masks()["padding"], []
        for options in ({}, {"attention_fn": make_attention_fn(DENSE)}):
            layer = stock(**options)
            optimizer = nnx.Optimizer(layer, optax.sgd(0.01), wrt=nnx.Param)
            slopes = nnx.jit(nnx.grad(lambda m: jnp.square(m(X, mask=mask)[real]).sum() / 100))(
                layer
            )
            optimizer.update(layer, slopes)
            layer.init_cache((2, 40, 32))
            step = nnx.jit(lambda m, x: m(x, decode=True, mask=real[:, None, None, :40]))
            steps = np.concatenate([step(layer, X[:, t : t + 1]) for t in range(40)], 1)
            found.append((jax.tree.leaves(nnx.state(layer, nnx.Param)), steps[real[:, :40]]))
        assert_close(*found)

    def test_linen_trains_on_a_padded_batch_and_decodes(self):
        (mask, real), found = masks()["all"], []
        for options in ({}, {"attention_fn": make_attention_fn(DENSE)}):
            module = flax.linen.MultiHeadDotProductAttention(4, precision="highest", **options)
            state = module.clone(decode=True).init(jax.random.key(0), X[:, :5])

            def loss(params, module=module):
                return jnp.square(module.apply({"params": params}, X, mask=mask)[real]).sum() / 100

            slopes = jax.jit(jax.grad(loss))(state["params"])
            state["params"] = jax.tree.map(lambda x, y: x - 0.01 * y, state["params"], slopes)
            steps = []
            for t in range(5):
                y, new = module.clone(decode=True).apply(state, X[:, t : t + 1], mutable="cache")
                state, steps = state | new, [*steps, y]
            found.append((state["params"], steps))
        assert_close(*found)

    def test_input_positions_reach_a_rope(self):
        positions, rope = np.arange(0, 1040, 2), nnx.RoPE()
        theirs = functools.partial(nnx.dot_product_attention_with_rope, rope=rope)
        ours = functools.partial(make_attention_fn(DENSE), rope=rope)
        got, plain = (stock(attention_fn=ours)(X, input_positions=x) for x in (positions, None))
        assert_close(plain, stock(attention_fn=theirs)(X, is_causal=True))
        spread = np.zeros((2, 1040, 32), np.float32)
        spread[:, ::2] = X
        mask = np.arange(1040)[None, None, None] % 2 == 0
        assert_close(got, stock(attention_fn=theirs)(spread, mask=mask, is_causal=True)[:, ::2])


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
        assert_close(ours.apply(weights, X[0], mask=mask), ours.apply(weights, X[0]))

    @parameterized.parameters(
        ({"mask": np.ones((520, 520))}, "cannot express the mask"),
        ({"mask": np.ones((3, 520))}, "mask must broadcast"),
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
