"""No row that predicts the next token depends on a later one, by a single bit. All is synthetic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

from anchor_jax import AnchorAttention, AnchorConfig, anchor_attention, select_stripes
from anchor_jax.models import Llama, score
from anchor_jax.models.runtime.scoring import Scorer
from anchor_jax.testing.synthetic import striped_inputs
from anchor_jax.testing.verify import verify
from anchor_jax.tuning import data, objective
from tests import support

CONFIG = AnchorConfig(budget=0.9, step=1)
KEYS, QUERIES = 1100, 800


def ids_from(edges):
    return (np.arange(KEYS)[:, None] >= np.array(edges)).sum(1, dtype=np.int32)[None]


@functools.partial(jax.jit, static_argnames="lookahead")
def differentiated(query, key, value, where, lookahead=None):
    op = functools.partial(anchor_attention, config=CONFIG, lookahead=lookahead, **where)
    return jax.vjp(op, query, key, value)[0]


def two_futures(seed):
    """The op's arguments twice, alike before a position; and how many query rows lie before it."""
    random = np.random.default_rng(seed)
    offset = random.choice([0, 256, random.integers(KEYS - QUERIES)])
    stop = offset + random.integers(QUERIES - 200, QUERIES + 1)
    position = random.integers(offset + 400, stop)
    edges = list(random.integers(position, size=seed % 3) // (1 + seed % 2 * 3))

    first, other = (striped_inputs(seed + x, (1, KEYS, 2, 16), 1, step=1) for x in (0, 100))
    is_later = np.arange(KEYS)[None, :, None, None] >= position
    second = [np.where(is_later, 3 * new, old) for old, new in zip(first, other, strict=True)]
    calls = []
    for query, key, value in (first, second):
        ids = ids_from([*edges, *random.integers(position, KEYS, seed % 2)])
        where = {"q_offset": offset, "key_value_seq_lengths": np.array([stop]), "segment_ids": ids}
        calls.append((np.array(query)[:, offset : offset + QUERIES], key, value, where))
    return calls, position - offset


def with_another_end(tokens, position, seed):
    changed = np.array(tokens)
    changed[..., position:] = support.random_tokens(*changed.shape, seed=seed)[..., position:]
    return changed


@functools.cache
def tiny():
    return Llama.from_pretrained(support.tiny_folder(), "float32", CONFIG)


@pytest.mark.slow
class OpTest(parameterized.TestCase):
    def test_under_differentiation_over_offsets_padding_and_segments(self):
        leaks = 0
        for seed in range(24):
            calls, rows = two_futures(seed)
            first, second = (np.asarray(differentiated(*x)) for x in calls)
            np.testing.assert_array_equal(first[:, :rows], second[:, :rows], f"seed {seed}")
            self.assertTrue((first[:, rows] != second[:, rows]).any())
            first, second = (np.asarray(differentiated(*x, lookahead=True)) for x in calls)
            leaks += (first[:, :rows] != second[:, :rows]).any()
        self.assertGreater(leaks, 12)  # The same inputs do show a lookahead.

    @parameterized.parameters(CONFIG, AnchorConfig(theta=5.0, step=2))
    def test_it_matches_the_reference(self, config):
        densities = []
        for seed in range(6):
            (*arrays, where), _ = two_futures(seed)[0]
            found = verify(*arrays, config, None, lookahead=False, fused=True, **where)
            densities.append(found.density.mean())
        self.assertLess(min(densities), 0.9)

    def test_none_looks_ahead_in_a_plain_call_and_not_under_differentiation(self):
        query, key, value = striped_inputs(0, (1, 640, 1, 16), 1, step=1)
        op = functools.partial(anchor_attention, key=key, value=value, config=CONFIG)
        ahead, strict = op(query, lookahead=True), op(query, lookahead=False)
        self.assertGreater(np.abs(ahead - strict).max(), 1e-3)

        def in_two_steps(query):
            stripes = select_stripes(query, key, config=CONFIG)
            return anchor_attention(query, key, value, stripes=stripes)

        ways = {
            "direct": op,
            "in a jit": jax.jit(op),
            "in two steps": jax.jit(in_two_steps),
            "with no tangent": lambda x: op(query) + 0 * x,
        }
        for name, function in ways.items():
            with self.subTest(name):
                np.testing.assert_allclose(function(query), ahead, atol=1e-5)
                np.testing.assert_allclose(jax.vjp(function, query)[0], strict, atol=1e-5)

    def test_the_module_passes_it_on(self):
        layer = AnchorAttention(1, 16, config=CONFIG, rngs=nnx.Rngs(0))
        x = 3 * jax.random.normal(jax.random.key(0), (1, 640, 16))
        other = x.at[:, 600:].multiply(-2)
        for lookahead in (False, True):
            first, second = (layer(y, lookahead=lookahead)[:, :600] for y in (x, other))
            self.assertEqual(np.array_equal(first, second), not lookahead)

    def test_refusals(self):
        arrays = striped_inputs(0, (1, 640, 1, 16), 1, step=1)
        with self.assertRaisesRegex(TypeError, "lookahead must be True, False or None"):
            anchor_attention(*arrays, lookahead=128)
        stripes = select_stripes(*arrays[:2], config=CONFIG)
        with self.assertRaisesRegex(ValueError, "lookahead selects stripes"):
            anchor_attention(*arrays, stripes=stripes, lookahead=False)


@pytest.mark.slow
class ModelTest(parameterized.TestCase):
    @parameterized.parameters(("llama", 700), ("qwen3_moe", 450))
    def test_logits(self, kind, length):
        model = tiny()
        if kind != "llama":
            overrides = {"max_position_embeddings": 4096}
            model = Llama.from_pretrained(support.DATA / kind, "float32", CONFIG, None, overrides)
        for seed in range(6):
            position = np.random.default_rng(seed).integers(385, length)
            tokens = support.random_tokens(2, length, seed=seed)
            futures = (tokens, with_another_end(tokens, position, seed + 100))
            first, second = (np.asarray(model(x % model.config.vocab_size)) for x in futures)
            np.testing.assert_array_equal(first[:, :position], second[:, :position])
            self.assertTrue((first[:, position:] != second[:, position:]).any())

    def test_logits_with_lookahead_are_those_of_a_prefill(self):
        model = tiny().with_attention(AnchorConfig(theta=2.0, step=1))  # With no dense end.
        tokens = support.random_tokens(1, 600)
        want, _ = model.prefill(tokens)
        np.testing.assert_allclose(model(tokens, lookahead=True)[:, -1], want, atol=1e-4)

    @parameterized.parameters((None, (0, 2)), (256, (1, 3)))
    def test_scores(self, chunk_size, cut_quarters):
        """The future changes in each quarter in turn. The lengths are those of one compile."""
        for seed in range(4):
            random = np.random.default_rng(seed)
            before, length = random.integers(450, 500, size=2)
            position = random.integers(length * seed // 4, length * (seed + 1) // 4) + 1
            tokens = support.random_tokens(before + length, seed=seed)
            prompt, first = tokens[:before], tokens[before:]
            futures = [first, with_another_end(first, position, seed + 100)]
            futures += [first[:position]] * (seed in cut_quarters)
            first, second, *cuts = score(tiny(), prompt, futures, chunk_size=chunk_size)
            np.testing.assert_array_equal(first.logprobs[:position], second.logprobs[:position])
            # A shorter one runs in other shapes, so it rounds otherwise; but on the same stripes.
            for cut in cuts:
                np.testing.assert_allclose(cut.logprobs, first.logprobs[:position], atol=1e-4)

    def test_past_long_ropes_switch_a_longer_continuation_keeps_the_stripes(self):
        rope = {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}
        rope |= {"factor": 8, "original_max_position_embeddings": 512}
        overrides = {"rope_scaling": rope}
        model = Llama.from_pretrained(support.tiny_folder(), "float32", CONFIG, None, overrides)
        tokens = support.random_tokens(630)
        short, long = score(model, tokens[:500], [tokens[500:-1], tokens[500:]])
        np.testing.assert_allclose(short.logprobs, long.logprobs[:-1], atol=1e-4)

    def test_a_texts_scores_are_those_of_its_logits(self):
        tokens = support.random_tokens(2, 700)
        logprobs = jax.nn.log_softmax(tiny()(tokens)[0, :-1])
        want = logprobs[np.arange(699), tokens[0, 1:]]
        (got,) = score(tiny(), tokens[0, :1], [tokens[0, 1:]])
        np.testing.assert_allclose(got.logprobs, want, atol=1e-4)
        (dense,) = score(tiny().with_attention(None), tokens[0, :1], [tokens[0, 1:]])
        self.assertGreater(np.abs(dense.logprobs - want).max(), 1e-2)

    def test_a_score_does_not_depend_on_the_requests_before_it(self):
        text = support.random_tokens(900)
        requests = [
            (text[:800], text[800:805]),
            (text[:800], text[810:811]),
            (with_another_end(text, 600, 1)[:790], text[:3]),
            (text[:650], text[650:660]),
            (text[:420], text[420:900]),
            (text[:420], text[:9]),
            (text[:800], text[800:805]),
        ]
        scorer = Scorer(tiny())
        for request in requests:
            alone = Scorer(tiny()).score(*request)
            np.testing.assert_array_equal(scorer.score(*request).logprobs, alone.logprobs)

    def test_the_tuning_loss(self):
        def losses(tokens):
            batch = data.stacked([data.Example(list(tokens[:500]), list(tokens[500:]))], 1)
            is_early = np.arange(batch.targets.shape[1]) < 549
            batch = batch._replace(targets=jnp.where(is_early, batch.targets, -1))
            held, _ = jax.jit(objective.holding_loss)({}, None, tiny(), batch)
            return float(held), float(objective.completion_losses(tiny(), batch)[0])

        tokens = support.random_tokens(640)
        self.assertEqual(losses(tokens), losses(with_another_end(tokens, 550, 1)))


if __name__ == "__main__":
    absltest.main()
