"""A packed batch gives what its documents give one by one, also where stripes are dropped."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig
from anchor_jax.core.mask import Mask, run_starts
from anchor_jax.models import Calibration, Llama
from anchor_jax.models.calibration import Shape
from anchor_jax.models.decoder.forward import forward
from anchor_jax.nn import aligning
from anchor_jax.op.lookahead import handed_on
from tests import support
from tests.models.loss_test import assert_trees_close


def two_layouts(lengths, padding, vocabulary=256):
    """The loss's arguments: for one row, with `padding` at its ends; and a row a document."""
    is_real = np.arange(max(lengths)) < np.array(lengths)[:, None]
    tokens = support.random_tokens(*is_real.shape) % vocabulary
    weights = np.random.default_rng(1).uniform(size=is_real.shape).astype(np.float32)
    apart = {"tokens": tokens, "mask": is_real, "weights": weights}
    ids = np.indices(is_real.shape)[0] % 2  # An id that comes again is another document.
    rows = apart | {"segment_ids": ids}
    return {name: np.pad(x[is_real], padding)[None] for name, x in rows.items()}, apart


class PackingTest(parameterized.TestCase):
    def assert_same_step(self, model, layouts):
        step = jax.jit(jax.value_and_grad(lambda model, given: model.loss(**given)))
        (got, gradients), (wanted, reference) = (step(model, x) for x in layouts)
        np.testing.assert_allclose(got, wanted, 2e-6)
        assert_trees_close(gradients, reference)

    @pytest.mark.slow
    def test_the_default_attention(self):
        model = Llama.from_pretrained(support.tiny_folder(), "float32")
        # Random attention needs every key. This makes all queries alike where RoPE turns slowest.
        model.layers.self_attn.query.bias[...] += 10.0 * (np.arange(64) % 4 == 3)
        packed, apart = two_layouts([200, 1700, 1, 1100], padding=(37, 0))
        self.assert_same_step(model, (packed, apart))

        with_densities = jax.jit(functools.partial(forward, densities=True))
        densities = with_densities(model, apart["tokens"][1:2], np.array([1700])).records
        self.assertLess(densities.mean(), 0.95)

    @pytest.mark.slow
    def test_a_gradient_keeps_no_gaps(self):
        model = Llama.from_pretrained(support.tiny_folder(), "float32")
        tokens = support.random_tokens(1, 2048)

        def kept_bytes(**given):
            kept = jax.eval_shape(lambda x: jax.vjp(lambda x: x.loss(tokens, **given), x), model)
            return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))

        outputs_bytes = 2 * 2048 * 64 * 4  # With their gaps, they would take 56% more.
        self.assertLess(kept_bytes(segment_ids=0 * tokens) - kept_bytes(), 0.3 * outputs_bytes)

    @pytest.mark.slow
    def test_dense_attention_and_experts(self):
        model = Llama.from_pretrained(support.DATA / "qwen3_moe", "float32", None)
        self.assert_same_step(model, two_layouts([150, 1, 2, 60], (9, 20), model.config.vocab_size))

    @pytest.mark.slow
    def test_longrope_and_a_calibration_in_a_row_longer_than_the_context(self):
        """The first document is short of LongRoPE's switch, at 64."""
        overrides = {"max_position_embeddings": 700}
        model = Llama.from_pretrained(support.DATA / "phi3", "float32", None, None, overrides)
        budgets = [[0.5, 4, 1, 9], [9, 1, 0.3, 2]]
        model.attention = Calibration(budgets, AnchorConfig(step=1), 700, Shape.of(model.config))
        packed, apart = two_layouts([50, 700, 90], padding=(0, 5), vocabulary=48)
        loss = model.loss(**packed)
        np.testing.assert_allclose(loss, model.loss(**apart), 2e-6)
        self.assertGreater(abs(model.with_attention(None).loss(**packed) - loss), 1e-4)

    @pytest.mark.slow
    def test_logits_with_lookahead_and_sliding_layers(self):
        overrides = {"max_position_embeddings": 512}
        config = AnchorConfig(budget=0.9, step=1)
        model = Llama.from_pretrained(support.DATA / "gemma3", "float32", config, None, overrides)
        packed, apart = two_layouts([70, 500, 380], (3, 4), model.config.vocab_size)
        got = model(
            packed["tokens"], packed["mask"], segment_ids=packed["segment_ids"], lookahead=True
        )
        wanted = model(apart["tokens"], apart["mask"], lookahead=True)
        np.testing.assert_allclose(got[packed["mask"]], wanted[apart["mask"]], atol=1e-4)

    @pytest.mark.slow
    def test_no_prediction_depends_on_a_later_token_or_on_where_its_document_ends(self):
        config = AnchorConfig(budget=0.3, step=1)
        model = Llama.from_pretrained(support.tiny_folder(), "float32", config)
        tokens = support.random_tokens(1, 900)
        is_early = np.arange(900)[None] < 700
        other = np.where(is_early, tokens, tokens[:, ::-1])
        ids = (np.arange(900)[None] >= 50).astype(int)
        loss = model.loss(tokens, segment_ids=ids, weights=is_early)
        self.assertEqual(model.loss(other, segment_ids=ids, weights=is_early), loss)
        self.assertEqual(model.loss(other, segment_ids=ids + ~is_early, weights=is_early), loss)


def judged(mask, step, lookahead, length):
    """[B, length]: how many of its keys each row could lose."""
    groups = -(-length // (128 * step))
    low, high = mask.candidates(step, mask.group_starts(step, jnp.arange(groups)))
    count = high - low
    if not lookahead:
        nothing = jnp.zeros((len(count), 1, groups, 1, -(-length // 32)), jnp.uint32)
        count -= jnp.bitwise_count(handed_on(nothing, mask, step)).sum((1, 3, 4), jnp.int32)
    by_row = jnp.repeat(count, 128 * step, 1)[:, :length]
    return by_row * mask.has_say(step, mask.positions(length))


class AligningTest(parameterized.TestCase):
    @parameterized.parameters((1, False), (4, False), (4, True))
    def test_a_row_could_lose_the_keys_that_it_could_alone(self, step, lookahead):
        """At any offset, for lengths on both sides of every limit."""
        length, group = 4000, 128 * step
        sizes = [1, 127, 255, 256, 257, 258, 300, *(group + np.array([1, 256, 257, 258, 300, 513]))]
        lengths = np.random.default_rng(0).choice(sizes, (200, 60))
        lengths[: len(sizes), 1:] = np.array(sizes)[:, None]  # Those that need the most room.
        ids = np.stack([np.searchsorted(np.cumsum(x), np.arange(length), "right") for x in lengths])
        counts = length - np.arange(200) % 7 * 100

        @jax.jit
        def packed_and_alone(ids):
            segments = run_starts(ids[:, 1:] == ids[:, :-1])
            mask = Mask(np.zeros_like(counts), counts, segments)
            aligned = aligning.alignment(mask, step, lookahead)
            spread = judged(aligned.mask, step, lookahead, aligned.sources.shape[1])
            alone = judged(Mask.causal(np.array([length])), step, lookahead, length)[0]
            return aligned.gathered(spread + 1), alone[jnp.arange(length) - segments] + 1

        got, wanted = packed_and_alone(ids)
        self.assertGreater(wanted.max(), 1)
        np.testing.assert_array_equal(got, wanted * (np.arange(length) < counts[:, None]))


if __name__ == "__main__":
    absltest.main()
