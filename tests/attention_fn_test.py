import functools

import chex
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized
from flax import nnx
from jax.sharding import AxisType

from anchor_jax import AnchorConfig, make_attention_fn
from anchor_jax.nn import flax_mask
from anchor_jax.testing import reference_attention

DENSE, SPARSE = AnchorConfig(theta=np.inf, step=1), AnchorConfig(theta=3.0, step=1)
X = np.random.default_rng(0).normal(size=(2, 520, 32)).astype(np.float32)
KEY = jax.random.key(0)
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
    @pytest.mark.slow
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

    @pytest.mark.slow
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

    @pytest.mark.slow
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

    @pytest.mark.slow
    def test_linen_trains_on_a_padded_batch_and_decodes(self):
        (mask, real), found = masks()["all"], []
        for options in ({}, {"attention_fn": make_attention_fn(DENSE, is_causal=True)}):
            module = flax.linen.MultiHeadDotProductAttention(4, precision="highest", **options)
            state = module.clone(decode=True).init(KEY, X[:, :5])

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


class CausalityTest(parameterized.TestCase):
    """Flax's own attention sees later keys unless it is told not to."""

    @parameterized.parameters(
        (None, "no mask"),
        ((2, 1, 1, 9), r"a mask of shape \(2, 1, 1, 9\)"),
        ((9, 1), r"a mask of shape \(1, 1, 9, 1\)"),
    )
    def test_a_bidirectional_layer_is_refused_also_under_jit(self, shape, given):
        x, mask = X[:, :9], shape and np.ones(shape)
        layer = stock(attention_fn=make_attention_fn())
        linen = flax.linen.MultiHeadDotProductAttention(4, attention_fn=make_attention_fn())
        for call in (layer, jax.jit(layer.__call__), functools.partial(linen.init, KEY)):
            with self.assertRaisesRegex(ValueError, f"with {given} .*is_causal=True"):
                call(x, mask=mask)

    def test_the_call_or_the_function_may_say_causal(self):
        want = stock()(X, is_causal=True)
        assert_close(stock(attention_fn=make_attention_fn(DENSE))(X, is_causal=True), want)
        always = stock(attention_fn=make_attention_fn(DENSE, is_causal=True))
        assert_close(always(X), want)
        assert_close(always(X, mask=np.ones((520, 520))), want)

    @parameterized.parameters(True, False)
    def test_nnx_decodes_whoever_says_causal(self, is_always_causal):
        layer = stock(attention_fn=make_attention_fn(is_causal=is_always_causal))
        layer.init_cache((2, 5, 32))
        options = {"decode": True, "is_causal": not is_always_causal}
        steps = [layer(X[:, t : t + 1], **options) for t in range(5)]
        assert_close(np.concatenate(steps, 1), stock()(X[:, :5], is_causal=True))

    @parameterized.parameters((None, True), (True, True), (False, False))
    def test_lookahead_reaches_the_op(self, lookahead, reads_later_rows):
        layer = stock(attention_fn=make_attention_fn(SPARSE, is_causal=True, lookahead=lookahead))
        changed = np.concatenate([X[:, :400], 8 * X[:, 400:]], 1)
        has_moved = (layer(X) != layer(changed))[:, :400].any()
        self.assertEqual(has_moved, reads_later_rows)

    def test_is_causal_is_a_bool(self):
        with self.assertRaisesRegex(TypeError, "is_causal must be True or False, got 'no'"):
            make_attention_fn(is_causal="no")


class BroadcastMaskTest(parameterized.TestCase):
    @parameterized.parameters((1, 5), (5, 1), (1, 1))
    def test_every_line_is_read_as_its_square_is(self, rows, keys):
        """All masks of two heads with that shape."""
        entries = 2 * rows * keys
        lines = (np.arange(2**entries)[:, None] >> np.arange(entries) & 1).reshape(
            -1, 2, rows, keys
        )
        squares = np.broadcast_to(lines, (len(lines), 2, 5, 5))
        got, want = (flax_mask.read(x, (len(x),), 5, True) for x in (lines, squares))
        is_alike = (lines[:, 0] == lines[:, 1]).all((1, 2))
        fits = want.is_expressed & is_alike
        np.testing.assert_array_equal(got.is_expressed, fits)
        self.assertEqual(fits.sum(), {(1, 5): 16, (5, 1): 6, (1, 1): 2}[rows, keys])
        chex.assert_trees_all_equal(*(jax.tree.map(lambda x: x[fits], y) for y in (got, want)))

    @parameterized.parameters(((2, 1, 1, -1),), ((2, 2, -1, 1),), ((-1,),))
    @pytest.mark.slow
    def test_memory_is_in_proportion_to_the_length(self, shape):
        length = 81920
        x = jax.ShapeDtypeStruct((2, length, 2, 8), np.float32)
        mask = jax.ShapeDtypeStruct([length if n < 0 else n for n in shape], bool)
        compiled = jax.jit(make_attention_fn(is_causal=True)).lower(x, x, x, None, mask).compile()
        # One byte for each pair of positions would be 81,920 bytes a token.
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes / length, 2048)

    @pytest.mark.slow
    def test_batch_axes_that_a_mask_leaves_out(self):
        x = X.reshape(2, 2, 260, 4, 8)
        real = np.arange(260) >= np.array([[0], [60]])
        mask = real[:, None, None, None]  # [2, 1, 1, 1, T]
        got = make_attention_fn(DENSE, is_causal=True)(x, x, x, mask=mask)
        want = nnx.dot_product_attention(x, x, x, mask=mask.repeat(2, 1), is_causal=True)
        assert_close(got, want * real[:, None, :, None, None])

    @parameterized.parameters(-1e9, -np.inf, np.nan)
    @pytest.mark.slow
    def test_an_additive_mask_is_not_read_inverted(self, hidden):
        x, positions = np.ones((1, 9, 2, 8), np.float32), np.arange(9)
        function = functools.partial(make_attention_fn(is_causal=True), x, x, x, None)
        for is_seen in (positions < 6, positions <= positions[:, None]):
            mask = np.where(is_seen, 0, hidden)
            with self.assertRaisesRegex(ValueError, "cannot express the mask"):
                function(mask)
            self.assertTrue(np.isnan(jax.jit(function)(mask)).all())


class RopeTest(parameterized.TestCase):
    def layer(self):
        function = make_attention_fn(DENSE, is_causal=True)
        return stock(attention_fn=functools.partial(function, rope=nnx.RoPE()))

    def stock_at(self, x, positions):
        """Flax's own rotation, with the rows of `x` [T, 32] put at their positions."""
        spread, is_there = np.zeros((1, 1040, 32), np.float32), np.zeros((1, 1, 1, 1040), bool)
        spread[0, positions], is_there[..., positions] = x, True
        theirs = functools.partial(nnx.dot_product_attention_with_rope, rope=nnx.RoPE())
        return stock(attention_fn=theirs)(spread, mask=is_there, is_causal=True)[0, positions]

    @pytest.mark.slow
    def test_each_sequence_has_its_own_positions(self):
        rows = np.arange(520)
        own = np.stack([2 * rows, rows + 300 * (rows > 99)])
        for positions in (own, own[:1], own[1], None):
            with self.subTest(np.shape(positions)):
                each = np.broadcast_to(rows if positions is None else positions, (2, 520))
                want = np.stack([self.stock_at(*pair) for pair in zip(X, each, strict=True)])
                assert_close(self.layer()(X, input_positions=positions), want)

    @pytest.mark.slow
    def test_with_no_batch_axis_or_two(self):
        positions = np.arange(520) * np.array([[1], [2]])
        want = self.layer()(X, input_positions=positions)
        assert_close(self.layer()(X[:, None], input_positions=positions[:, None])[:, 0], want)
        assert_close(self.layer()(X[1], input_positions=positions[1]), want[1])

    def test_on_explicit_mesh_axes(self):
        mesh = jax.sharding.AbstractMesh((2, 2), ("data", "tokens"), (AxisType.Explicit,) * 2)
        function = functools.partial(make_attention_fn(is_causal=True), rope=nnx.RoPE())

        def placed(shape, dtype, *axes):
            return jax.ShapeDtypeStruct(
                shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*axes))
            )

        x = placed((2, 512, 2, 8), np.float32, "data", "tokens")
        for positions, mask in (
            (placed((512,), np.int32), placed((2, 1, 1, 512), bool, "data", None, None, "tokens")),
            (placed((2, 512), np.int32), placed((2, 1, 512, 512), bool, "data", None, "tokens")),
            (placed((2, 512), np.int32, "data", "tokens"), placed((512, 512), bool)),
        ):
            with jax.sharding.use_abstract_mesh(mesh):
                out = jax.eval_shape(function, x, x, x, mask=mask, input_positions=positions)
            self.assertEqual(out.sharding.spec, jax.P("data", "tokens", None, None))

    @parameterized.parameters(((2, 1),), ((3, 520),), ((2, 520, 4),), ((),))
    def test_refuses_positions_of_another_shape(self, shape):
        with self.assertRaisesRegex(ValueError, r"input_positions must have shape \(2, 520\) or"):
            self.layer()(X, input_positions=np.zeros(shape, int))


class ScoringTest(parameterized.TestCase):
    """A scale, a soft cap and a sliding window, over grouped heads whose values are shorter."""

    QUERY = X[:, :9].reshape(2, 9, 4, 8)
    KEY = X[:, 9:18, :16].reshape(2, 9, 2, 8)
    VALUE = X[:, 18:27, :6].reshape(2, 9, 2, 3)
    OPTIONS = (("scale", 1.5), ("logits_soft_cap", 2.0))

    @staticmethod
    @jax.jit
    def attend(query, mask, window):
        cls = ScoringTest
        function = make_attention_fn(None, local_window_size=window, **dict(cls.OPTIONS))
        return function(query, cls.KEY, cls.VALUE, mask=mask)

    @parameterized.parameters(2, 9)
    def test_a_prompt_with_or_without_the_band_in_its_mask_and_decoding(self, window):
        options = {"config": None, "local_window_size": window, **dict(self.OPTIONS)}
        want = reference_attention(self.QUERY, self.KEY, self.VALUE, **options)
        causal = np.tri(9, dtype=bool)
        for mask in (causal, np.triu(causal, -window)):
            assert_close(self.attend(self.QUERY, mask, window), want)
        steps = [self.attend(self.QUERY[:, [t]], causal[t], window) for t in range(9)]
        assert_close(np.concatenate(steps, 1), want)

    @pytest.mark.slow
    def test_a_narrower_band_or_a_negative_window_gives_nan(self):
        causal = np.tri(9, dtype=bool)
        self.assertTrue(np.isnan(self.attend(self.QUERY, np.triu(causal, -1), 2)).all())
        self.assertTrue(np.isnan(self.attend(self.QUERY, causal, -1)).all())
        self.assertTrue(np.isnan(self.attend(self.QUERY[:, [4]], causal[4], -1)).all())

    @parameterized.parameters("scale", "logits_soft_cap", "local_window_size")
    def test_a_bad_setting_is_refused_at_once(self, name):
        with self.assertRaisesRegex(ValueError, f"{name} must be"):
            make_attention_fn(**{name: -1})


class AttentionFnTest(parameterized.TestCase):
    def test_in_nnx(self):
        want = stock()(X, is_causal=True)
        sparse = stock(attention_fn=make_attention_fn(SPARSE))(X, is_causal=True)
        assert_close(sparse[:, :384], want[:, :384])
        self.assertGreater(jnp.abs(sparse - want).max(), 0.01)

    @pytest.mark.slow
    def test_in_linen_with_no_batch_axis(self):
        module = flax.linen.MultiHeadDotProductAttention(4, precision="highest")
        weights = module.init(KEY, X[0])
        ours = module.clone(attention_fn=make_attention_fn(DENSE, is_causal=True))
        mask = flax.linen.make_causal_mask(X[0, :, 0])
        assert_close(ours.apply(weights, X[0]), module.apply(weights, X[0], mask=mask))
        assert_close(ours.apply(weights, X[0], mask=mask), ours.apply(weights, X[0]))

    @parameterized.parameters(
        ({"mask": np.ones((520, 520))}, "cannot express the mask"),
        ({"mask": np.ones((3, 520))}, "mask must broadcast"),
        ({"deterministic": False}, "no dropout"),
        ({"sow_weights": True}, "never builds the attention weights"),
        ({"inputs_k": X[:, :9]}, "self-attention"),
        ({"input_positions": np.arange(520)}, "input_positions are for a rotation"),
    )
    def test_refuses(self, arguments, message):
        layer = stock(attention_fn=make_attention_fn(), dropout_rate=0.1, deterministic=True)
        with self.assertRaisesRegex(ValueError, message):
            layer(X, **arguments)

    def test_refuses_a_bias(self):
        with self.assertRaisesRegex(ValueError, "no bias"):
            make_attention_fn()(X, X, X, bias=X)

    def test_refuses_batch_axes_that_differ(self):
        query, key = np.ones((2, 3, 9, 1, 8)), np.ones((3, 2, 9, 1, 8))
        with self.assertRaisesRegex(ValueError, "with the same batch axes"):
            make_attention_fn(is_causal=True)(query, key, key)


if __name__ == "__main__":
    absltest.main()
