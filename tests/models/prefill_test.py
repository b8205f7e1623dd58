"""Chunks, prefixes, padding and buckets must all give what the plain run gives."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig
from anchor_jax.models import Llama
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder.forward import forward
from anchor_jax.models.runtime import cache, chunks, prompts
from anchor_jax.models.runtime.prefill import Prefill, prefill_step
from anchor_jax.models.weights import checkpoint
from tests import support

SPARSE = AnchorConfig(theta=4.0, step=1)
TOKENS = support.random_tokens(1, 900)
both = parameterized.named_parameters(("sparse", SPARSE), ("dense", None))
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4)


@functools.cache
def tiny(attention):
    return Llama.from_pretrained(support.tiny_folder(), "float32", attention)


@functools.cache
def plain(attention):
    return np.asarray(tiny(attention)(TOKENS, lookahead=True))


class PrefillTest(parameterized.TestCase):
    def test_the_sparse_setting_matters(self):
        self.assertGreater(np.abs(plain(SPARSE) - plain(None))[0, -1].max(), 0.01)

    def test_with_attention_leaves_the_original(self):
        self.assertIsNone(tiny(SPARSE).with_attention(None).attention)
        self.assertEqual(tiny(SPARSE).attention, SPARSE)

    @both
    @pytest.mark.slow
    def test_chunks_equal_one_pass(self, attention):
        logits, whole = tiny(attention).prefill(TOKENS)
        assert_close(logits, plain(attention)[:, -1])
        logits, chunked = tiny(attention).prefill(TOKENS, chunk_size=256)
        assert_close(logits, plain(attention)[:, -1])
        assert_close(chunked.values, whole.values)
        self.assertEqual(chunked.lengths.tolist(), [900])

    def test_an_mlp_that_runs_by_rows_gives_the_same(self):
        many = np.tile(TOKENS, (5, 1))  # Past 4,096 rows, and no multiple of a piece.
        assert_close(tiny(None)(many), np.tile(plain(None), (5, 1, 1)))

    @parameterized.parameters((SPARSE, 640), (None, 640), (None, 1), (None, 899))
    def test_continues_from_a_prefix_whatever_lies_past_it(self, attention, cut):
        _, prefix = tiny(attention).prefill(TOKENS[:, :cut])
        poisoned = {x: getattr(prefix, x).at[:, :, cut:].set(jnp.nan) for x in ("keys", "values")}
        prefix = dataclasses.replace(prefix, **poisoned)
        for given in (prefix.copy(), prefix):
            logits, _ = tiny(attention).prefill(TOKENS[:, cut:], cache=given)
            assert_close(logits, plain(attention)[:, -1])
        with self.assertRaisesRegex(ValueError, "consumed"):
            tiny(attention).prefill(TOKENS, cache=prefix)

    @parameterized.parameters((SPARSE, None), (SPARSE, 256), (None, None))
    @pytest.mark.slow
    def test_each_prompt_of_a_padded_batch_gives_what_it_gives_alone(self, attention, chunk_size):
        tokens, mask = np.full((3, 900), -1), np.zeros((3, 900), bool)
        places = (slice(0, 900), slice(200, 900), slice(0, 5))
        for row, place in enumerate(places):
            mask[row, place] = True
            tokens[row, place] = support.random_tokens(mask[row].sum(), seed=row)
        logits, got = tiny(attention).prefill(tokens, mask, chunk_size=chunk_size)
        self.assertEqual(got.lengths.tolist(), [900, 700, 5])
        for row, place in enumerate(places):
            assert_close(logits[row], tiny(attention).prefill(tokens[row : row + 1, place])[0][0])

    @pytest.mark.slow
    def test_each_sequence_is_cut_on_its_own_group_boundaries(self):
        model, tokens = tiny(SPARSE), support.random_tokens(2, 900)
        _, prefix = model.prefill(tokens[:, :512], np.arange(512) < [[512], [450]], max_length=1024)
        want, _ = model.prefill(tokens[:, 512:], cache=prefix.copy())
        assert_close(model.prefill(tokens[:, 512:], cache=prefix, chunk_size=256)[0], want)

    @pytest.mark.slow
    def test_continuing_inside_the_callers_jit_needs_max_length(self):
        _, prefix = tiny(None).prefill(TOKENS[:, :512])
        run = jax.jit(
            lambda c, n: tiny(None).prefill(TOKENS[:, 512:], None, c, n, 256)[0], static_argnums=1
        )
        assert_close(run(prefix, 1024), plain(None)[:, -1])
        with self.assertRaisesRegex(ValueError, "pass max_length"):
            run(prefix, None)

    @pytest.mark.slow
    def test_inside_the_callers_jit(self):
        run = jax.jit(lambda model, tokens, mask: model.prefill(tokens, mask)[0])
        padded = np.pad(TOKENS, ((0, 0), (9, 0)), constant_values=-1)
        assert_close(run(tiny(None), padded, padded >= 0), plain(None)[:, -1])
        self.assertTrue(np.isnan(run(tiny(None), padded, padded < 999)).all())

    def test_a_traced_mask_that_is_not_of_0_and_1_gives_nan(self):
        model = tiny(None)
        run = jax.jit(lambda mask: model.prefill(TOKENS[:, :4].repeat(4, 0), mask)[0])
        masks = np.float32([[0, 0, 0, -1e9], [-np.inf, 0, 0, 0], [1, 1, 2, 2], [1, 1, 1, 0]])
        logits = run(masks)
        self.assertTrue(np.isnan(logits[:3]).all())
        assert_close(logits[3], plain(None)[0, 2])

    def test_a_jit_that_closes_over_the_model(self):
        model = tiny(AnchorConfig())  # Under a budget, a short prompt takes the dense model.
        assert_close(jax.jit(lambda x: model.prefill(x)[0])(TOKENS[:, :9]), plain(None)[:, 8])
        jax.eval_shape(lambda x: model.with_attention(SPARSE)(x), TOKENS)
        self.assertEqual(model.attention, AnchorConfig())

    @pytest.mark.slow
    def test_a_models_density_leaves_padding_out(self):
        model = tiny(SPARSE)

        @jax.jit
        def density(tokens, mask):
            ids, counts = prompts.aligned(model.config, tokens, mask)
            return forward(model, ids, counts, lookahead=True, densities=True).records

        padded = np.pad(TOKENS[:, :600], ((0, 0), (300, 0)), constant_values=-1)
        want = density(TOKENS[:, :600], None)
        self.assertLess(want.mean(), 0.95)
        assert_close(density(padded, padded >= 0), want)

    @pytest.mark.slow
    def test_fifty_lengths_cost_a_handful_of_compiles(self):
        model = Llama.from_pretrained(
            support.DATA / "mistral",
            attention=None,
            config_overrides={"max_position_embeddings": 2048},
        )
        with support.compiles() as compiles:
            for length in np.random.default_rng(0).choice(np.arange(65, 2049), 50, replace=False):
                model.prefill(np.ones((1, length), np.int32))
        self.assertEqual(compiles.count("jit(prefill_step)"), 5)
        self.assertLessEqual(len(compiles), 10, compiles)  # And one for each size of empty cache.

    def test_cuts_fall_on_each_sequences_own_multiples(self):
        cuts = chunks.cut(np.int32([300, 0]), np.int32([600, 300]), 600, size=256, rows=256)
        self.assertEqual([x.firsts.tolist() for x in cuts], [[0, 0], [212, 256], [468, 512]])
        self.assertEqual([x.counts.tolist() for x in cuts], [[212, 256], [256, 44], [132, 0]])

    @parameterized.parameters((None, 64), (32, 32), (16, 64))
    def test_a_width_that_is_enough_takes_the_place_of_the_bucket(self, width, rows):
        given = prompts.aligned(tiny(None).config, TOKENS[:, :20], None)
        schedule, _ = Prefill(width=width).schedule(tiny(None), *given, None)
        self.assertEqual([chunk.rows for chunk in schedule.chunks], [rows])

    @pytest.mark.slow
    def test_a_call_that_was_compiled_ahead_compiles_no_pass(self):
        _, prefix = tiny(None).prefill(TOKENS[:, :640])
        given = (tiny(None), *prompts.aligned(tiny(None).config, TOKENS[:, 640:650], None), prefix)
        with support.compiles() as ahead:
            Prefill(width=11).compile(*given)
        with support.compiles() as later:
            logits, _ = Prefill(width=11)(*given)
        self.assertIn("jit(prefill_step)", ahead)
        self.assertEmpty(later)
        assert_close(logits, plain(None)[:, 649])

    def test_a_refused_call_keeps_its_cache(self):
        _, prefix = tiny(None).prefill(TOKENS)
        for tokens, options, message in (
            (
                np.ones((1, 3200), int),
                {},
                "4,100 tokens are more than the model's context of 4,096",
            ),
            (TOKENS, {"max_length": 1000}, "more than max_length"),
            (np.ones((2, 4), int), {}, "with 2 sequences"),
            ([[260]], {}, "from 0 to 259, got 260"),
            ([[1.0]], {}, "must be integers"),
            ([1, 2], {}, r"\[batch, length\]"),
            ([[1], [1, 2]], {}, "rows of one length"),
            ([[1]], {"mask": [[0]]}, "no token"),
            ([[1]], {"mask": [[-np.inf]]}, "mask must be 1"),
            ([[1]], {"chunk_size": 0}, "chunk_size must be"),
        ):
            with self.subTest(message), self.assertRaisesRegex((ValueError, TypeError), message):
                tiny(None).prefill(tokens, cache=prefix, **options)
        self.assertEqual(prefix.copy().lengths.tolist(), [900])


class CompiledTest(parameterized.TestCase):
    def lowered(self, tokens, capacity, attention=SPARSE, **changes):
        config = LlamaConfig.from_dict(support.TINY | {"intermediate_size": 1024} | changes)
        model = Llama(config, checkpoint.abstract(config, jnp.float32), attention)
        empty = jax.eval_shape(lambda: cache.empty(config, 1, capacity, jnp.float32, None))
        ids = jax.ShapeDtypeStruct((1, tokens), jnp.int32)
        mode = "start" if tokens == capacity else "decode" if tokens == 1 else "continue"
        return prefill_step.lower(model, ids, empty.lengths, empty, mode)

    def temporaries(self, *arguments, **changes):
        return self.lowered(*arguments, **changes).compile().memory_analysis().temp_size_in_bytes

    def test_the_program_does_not_grow_with_depth(self):
        shallow, deep = (self.lowered(256, 256, num_hidden_layers=n).as_text() for n in (2, 64))
        self.assertEqual(deep.count("\n"), shallow.count("\n"))

    @both
    @pytest.mark.slow
    def test_memory_grows_no_faster_than_the_length(self, attention):
        short, long = (self.temporaries(n, n, attention) for n in (8192, 81920))
        self.assertLessEqual(long, 10 * short)

    def test_a_decoding_step_copies_no_layer_of_the_cache(self):
        keys_of_one_layer = 262144 * 32 * 4
        self.assertLess(self.temporaries(1, 262144, num_hidden_layers=4), keys_of_one_layer / 4)

    @pytest.mark.slow
    def test_a_chunk_updates_the_cache_in_place(self):
        whole_cache = 2 * 32 * 65536 * 32 * 4
        self.assertLess(self.temporaries(512, 65536, num_hidden_layers=32), whole_cache / 8)


if __name__ == "__main__":
    absltest.main()
