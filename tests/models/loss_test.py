"""`Llama.loss`: its value and gradients against whole logits, its cost, and what it refuses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

from anchor_jax.models import Llama, LlamaConfig
from anchor_jax.models.decoder.forward import forward, logits_of
from anchor_jax.models.decoder.logprobs import logprobs_of
from anchor_jax.tuning import merge, split
from tests import support

LENGTH = 40
TOKENS = support.random_tokens(3, LENGTH)
# Padding on the left, on the right, and throughout.
MASK = np.stack([np.arange(LENGTH) >= 9, np.arange(LENGTH) < 30, np.zeros(LENGTH, bool)])
WEIGHTS = np.random.default_rng(1).choice(np.float32([0, 0.5, 2]), TOKENS.shape)


@functools.cache
def tiny(context=4096):
    overrides = {"max_position_embeddings": context}
    return Llama.from_pretrained(support.tiny_folder(), "float32", None, None, overrides)


def from_whole_logits(model, tokens, counts, weights):
    """For sequences that are padded on the right. Nothing is tiled, and nothing is recomputed."""
    logprobs = jax.nn.log_softmax(logits_of(model, forward(model, tokens, counts).hidden))
    chosen = jnp.take_along_axis(logprobs[:, :-1], tokens[:, 1:, None], 2)[..., 0]
    weights = (weights * (np.arange(tokens.shape[1]) < counts[:, None]))[:, 1:]
    return -(weights * chosen).sum() / weights.sum()


def assert_trees_close(got, wanted, tolerance=1e-4):
    """Each array within `tolerance` of its largest entry; a zero one, of the largest of all."""
    floor = 1e-3 * max(np.abs(x).max() for x in jax.tree.leaves(wanted))
    for (path, x), y in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(wanted), strict=True):
        bound = tolerance * max(np.abs(y).max(), floor)
        np.testing.assert_allclose(x, y, 0, bound, False, jax.tree_util.keystr(path))


class LossTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_value_and_gradients_are_those_of_whole_logits(self):
        tokens, weights = TOKENS.copy(), WEIGHTS.copy()
        tokens[0], weights[0] = np.roll(tokens[0], -9), np.roll(weights[0], -9)
        reference = jax.jit(jax.value_and_grad(from_whole_logits))
        wanted = reference(tiny(), tokens, MASK.sum(1), weights)

        @nnx.jit
        def step(model, tokens, mask, weights):
            return nnx.value_and_grad(lambda x: x.loss(tokens, mask, weights=weights))(model)

        junk = np.where(MASK, TOKENS, -100), MASK, np.where(MASK, WEIGHTS, np.nan)
        loss, gradients = step(tiny(), *junk)
        self.assertEqual((loss.shape, loss.dtype), ((), np.float32))
        np.testing.assert_allclose(loss, wanted[0], 1e-6)
        assert_trees_close(gradients, nnx.state(wanted[1]))
        np.testing.assert_allclose(tiny().loss(*junk[:2], weights=junk[2]), wanted[0], 1e-6)

    @parameterized.parameters("gemma3", "granite", "qwen3_moe")
    @pytest.mark.slow
    def test_a_familys_loss_is_that_of_its_logits(self, name):
        """A tied and a scaled head, sliding layers and experts."""
        model = Llama.from_pretrained(support.DATA / name, "float32", None)
        tokens = TOKENS[:1] % model.config.vocab_size
        wanted = jax.jit(jax.value_and_grad(from_whole_logits))(
            model, tokens, np.array([LENGTH]), np.ones(tokens.shape)
        )
        loss, gradients = jax.jit(jax.value_and_grad(Llama.loss))(model, tokens)
        np.testing.assert_allclose(loss, wanted[0], 1e-5)
        assert_trees_close(gradients, wanted[1])

    @pytest.mark.slow
    def test_adapters_in_bfloat16(self):
        found = []
        for dtype in ("float32", "bfloat16"):
            model = Llama.from_pretrained(support.tiny_folder(), dtype, None, bits=8)
            step = jax.jit(jax.value_and_grad(lambda x, y: merge(x, y).loss(TOKENS, MASK)))
            found.append(step(*split(model)))
        self.assertEqual(found[1][0].dtype, np.float32)
        np.testing.assert_allclose(found[1][0], found[0][0], 5e-3)
        assert_trees_close(found[1][1], found[0][1], 0.1)

    def test_logits_lie_as_the_tokens_do(self):
        logits = np.asarray(tiny()(np.where(MASK, TOKENS, 10**6), MASK))
        plain = np.asarray(tiny()(np.stack([np.roll(TOKENS[0], -9), *TOKENS[1:]])))
        np.testing.assert_allclose(logits[0, 9:], plain[0, :-9], atol=1e-5)
        np.testing.assert_allclose(logits[1, :30], plain[1, :30], atol=1e-5)
        np.testing.assert_array_equal(logits[~MASK], 0)


class HeadTest(absltest.TestCase):
    ROWS = 4096

    def compiled(self, argnums):
        config = LlamaConfig.from_dict(support.TINY | {"vocab_size": 32768})
        model = nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0)))
        hidden = jax.ShapeDtypeStruct((self.ROWS, 64), np.float32)
        targets = jax.ShapeDtypeStruct((self.ROWS,), np.int32)
        step = jax.value_and_grad(lambda *x: logprobs_of(*x).sum(), argnums)
        return jax.jit(step).lower(model, hidden, targets).compile()

    def test_a_frozen_head_takes_two_products_and_no_whole_logits(self):
        frozen, tuned = self.compiled(1), self.compiled((0, 1))
        self.assertEqual([x.as_text().count(" dot(") for x in (frozen, tuned)], [2, 4])
        self.assertLess(tuned.memory_analysis().temp_size_in_bytes, self.ROWS * 32768 * 4 / 3)

    def test_a_row_with_no_target_is_not_read(self):
        hidden = np.random.default_rng(0).standard_normal((50, 64), np.float32)
        targets = np.where(np.arange(50) % 3 == 0, np.arange(50), -1)
        wanted = jax.nn.log_softmax(logits_of(tiny(), hidden))[np.arange(50), targets]
        hidden[targets < 0] = np.nan
        got = jax.jit(logprobs_of)(tiny(), hidden, targets)
        np.testing.assert_allclose(got, np.where(targets < 0, 0, wanted), 1e-5)


def changed(x, value):
    """In the last real token, which is only ever a target."""
    x = x.copy()
    x[0, -1] = value
    return x


HALVES = np.broadcast_to(np.arange(LENGTH) // 20, TOKENS.shape)
GOOD = {"tokens": TOKENS, "mask": MASK.astype(int), "segment_ids": HALVES, "weights": WEIGHTS}
BAD_VALUES = (
    ("tokens", changed(TOKENS, 260), "tokens must be from 0 to 259, got 260"),
    ("tokens", changed(TOKENS, -100), "weights=labels != -100"),
    ("mask", changed(GOOD["mask"], 2), "mask must be 1 or True"),
    ("segment_ids", HALVES * 0, "31 tokens are more than the model's context of 20"),
    ("weights", changed(WEIGHTS, -1), "at least 0, got -1"),
    ("weights", changed(WEIGHTS, np.nan), "at least 0, got nan"),
    ("weights", changed(WEIGHTS, np.inf), "at least 0, got inf"),
)
NO_TARGET = (
    ("mask", 0 * GOOD["mask"], "no target"),
    ("segment_ids", HALVES * 0 + np.arange(LENGTH), "no target"),
    ("weights", WEIGHTS * (np.arange(LENGTH) == 20), "weights are 0 for every target"),
)


class BadInputTest(absltest.TestCase):
    def test_known_values_are_refused(self):
        for name, value, message in BAD_VALUES + NO_TARGET:
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                tiny(20).loss(**GOOD | {name: value})

    @pytest.mark.slow
    def test_traced_bad_values_give_nan_and_no_target_gives_zeros(self):
        step = jax.jit(jax.value_and_grad(lambda model, given: model.loss(**given)))
        self.assertTrue(all(np.isfinite(x).all() for x in jax.tree.leaves(step(tiny(20), GOOD))))
        for name, value, message in BAD_VALUES:
            with self.subTest(message):
                loss, gradients = step(tiny(20), GOOD | {name: value})
                self.assertTrue(np.isnan(loss))
                self.assertTrue(np.isnan(gradients.layers.mlp.up_proj.weight[...]).any())
        for name, value, _ in NO_TARGET:
            for x in jax.tree.leaves(step(tiny(20), GOOD | {name: value})):
                np.testing.assert_array_equal(x, 0, name)

    def test_segment_ids_may_need_64_bits(self):
        hashed = GOOD | {"segment_ids": HALVES.astype(np.int64) << 32}
        self.assertEqual(tiny(20).loss(**hashed), tiny(20).loss(**GOOD))

    def test_shapes_and_types_are_refused_also_when_traced(self):
        for call in (Llama.loss, jax.jit(Llama.loss)):
            for name in ("mask", "segment_ids", "weights"):
                with self.assertRaisesRegex(ValueError, rf"{name} must have the shape.*\(3, 39\)"):
                    call(tiny(), **GOOD | {name: GOOD[name][:, 1:]})
            for name in ("tokens", "segment_ids"):
                with self.assertRaisesRegex(TypeError, f"{name} must be integers, got float"):
                    call(tiny(), **GOOD | {name: WEIGHTS})
            with self.assertRaisesRegex(ValueError, "no sequence or segment has two real tokens"):
                call(tiny(), TOKENS[:, :1])


if __name__ == "__main__":
    absltest.main()
