"""The examples that tuning reads, and its loss."""

import dataclasses
import itertools
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.calibration import made_for
from anchor_jax.models.runtime.llama import with_weights
from anchor_jax.tuning import data, loop, merge, objective, split
from anchor_jax.tuning.data import Example
from anchor_jax.tuning.settings import PAPER
from studies import sentiment, stripe_flips
from tests import support


def example(prompt, completion, seed=0):
    tokens = support.random_tokens(prompt + completion, seed=seed).tolist()
    return Example(tokens[:prompt], tokens[prompt:])


def from_all_logits(model, one):
    (logits,) = model([(one.prompt + one.completion)[:-1]])
    tail = np.asarray(jax.nn.log_softmax(logits))[len(one.prompt) - 1 :]
    return -tail[np.arange(len(tail)), one.completion].sum()


class DataTest(absltest.TestCase):
    def test_an_epoch_has_each_example_once_in_batches_of_like_length(self):
        examples = [Example([n] * (3 if n % 2 else 100), [1]) for n in range(11)]
        batches = list(itertools.islice(data.shuffled(examples, 5, seed=0), 6))
        orders = [
            [int(x) for b in epoch for x in b.tokens[(b.targets >= 0).any(1), 0]]
            for epoch in (batches[:3], batches[3:])
        ]
        for order in orders:
            self.assertCountEqual(order, range(11))
        self.assertNotEqual(*orders)
        self.assertCountEqual([b.tokens.shape for b in batches[:3]], [(5, 8), (5, 128), (5, 128)])
        resumed = itertools.islice(data.shuffled(examples, 5, seed=0, start=2), 4)
        np.testing.assert_equal(list(resumed), batches[2:])

    def test_the_completion_is_tokenized_as_it_follows_the_prompt(self):
        pieces = {"▁": 0, "a": 1, "b": 2, "c": 3, "ac": 4, "\n": 5}
        spaced = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [("a", "c")]))
        spaced.normalizer = tokenizers.normalizers.Prepend("▁")  # As Llama 2 does.
        tokenizer = Tokenizer(spaced.to_str(), None, {})
        self.assertEqual(data.encode(tokenizer, "a", "b"), Example([0, 1], [2]))
        self.assertEqual(data.encode(tokenizer, "a", "c"), Example([0, 1], [3]))

    def test_a_chat_ends_its_turn_and_text_stays_text(self):
        tokenizer = Tokenizer.from_pretrained(support.tiny_folder())
        prompt, completion, *_ = data.encode(tokenizer, "Hi", "<|end|>", chat=True)
        self.assertEqual(prompt, tokenizer.encode_prompt("Hi"))
        self.assertEqual((len(completion), completion[-1]), (8, 257))

    def test_choices_are_tokens_with_or_without_a_chat(self):
        tokenizer = Tokenizer.from_pretrained(support.tiny_folder())
        for chat in (False, True):
            _, completion, choices, _ = data.encode(tokenizer, "Hi", "b", ["a", "b"], chat=chat)
            self.assertEqual([*map(tokenizer.decode, (completion, *choices))], ["b", "a", "b"])

    def test_a_chat_does_not_depend_on_the_day(self):
        definition = (Path(support.tiny_folder()) / "tokenizer.json").read_text("utf-8")
        tokenizer = Tokenizer(definition, "{{ strftime_now('%F') }}", {"eos_token": "<|end|>"})
        prompt, *_ = data.encode(tokenizer, "Hi", "Hello", chat=True)
        self.assertEqual(tokenizer.decode(prompt), "2025-01-01")


class LossTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.model = Llama.from_pretrained(support.tiny_folder(), attention=None, bits=4)

    def test_it_is_over_the_completions_alone(self):
        examples = [example(1, 20), example(19, 2, seed=1)]
        wanted = [from_all_logits(self.model, one) for one in examples]
        found = objective.completion_losses(self.model, data.stacked(examples, 3))
        np.testing.assert_allclose(found, [*wanted, 0], rtol=1e-5)
        self.assertAlmostEqual(objective.mean_loss(self.model, examples, 8), sum(wanted) / 22, 4)

    def test_a_completion_with_choices_competes_with_those_alone(self):
        free, prompt = example(19, 2, seed=1), example(20, 1).prompt
        examples = [
            Example(prompt, [7], ((5,), (7,))),
            free,
            Example(prompt, [5], ((9,), (5,), (7,))),
        ]
        logits = self.model([prompt])[0, -1]
        wanted = [
            -jax.nn.log_softmax(logits[np.array([5, 7])])[1],
            from_all_logits(self.model, free),
            -jax.nn.log_softmax(logits[np.array([9, 5, 7])])[1],
        ]
        found = objective.completion_losses(self.model, data.stacked(examples, 3))
        np.testing.assert_allclose(found, wanted, rtol=1e-4)

    def test_an_adapter_adds_its_product_to_the_weight(self):
        adapted = merge(*split(self.model, rank=3))
        down, up = (
            adapted.layers.self_attn.value.lora_a[...],
            jax.random.normal(jax.random.key(1), (2, 32, 3)),
        )
        merged = {"v_proj.weight": self.model.layers.self_attn.value.weight.widen() + up @ down / 8}
        self.assertAlmostEqual(
            from_all_logits(with_weights(adapted, {"v_proj.lora_b": up}), example(19, 2)),
            from_all_logits(with_weights(self.model, merged), example(19, 2)),
            places=3,
        )

    @pytest.mark.slow
    def test_held_stripes_are_the_ones_used_and_those_that_flip_change_the_slope(self):
        """In three groups, the middle one is folded onto itself."""
        model = self.model.with_attention(AnchorConfig(budget=0.9))
        tuned, frozen = split(model)
        long = example(1484, 32)  # Of the shape that the study makes, so that it compiles nothing.
        batch = data.stacked([long], 1)
        loss = jax.jit(objective.holding_loss)
        own, words = loss(tuned, None, frozen, batch)
        self.assertAlmostEqual(float(loss(tuned, words, frozen, batch)[0]), float(own), places=5)
        self.assertGreater(abs(loss(tuned, 0 * words, frozen, batch)[0] - own), 1e-3)

        (row,) = stripe_flips.slopes(model, long.prompt + long.completion, 1)
        self.assertBetween(row["flipped"], 1e-5, 0.1)
        self.assertNotEqual(row["free"], row["held"])

    @pytest.mark.slow
    def test_a_calibration_selects_the_stripes_that_are_held(self):
        budgets = np.geomspace(0.01, 4, 16).reshape(2, 8)
        plan = made_for(self.model.config, budgets, AnchorConfig(), 1024)
        tuned, frozen = split(self.model.with_attention(plan))
        batch = data.stacked([example(1000, 16)], 1)
        held, _ = jax.jit(objective.holding_loss)(tuned, None, frozen, batch)
        self.assertAlmostEqual(float(held), float(objective.loss(tuned, frozen, batch)), places=5)

    @pytest.mark.slow
    def test_a_step_runs_at_8k_tokens_through_sparse_attention(self):
        narrow = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
        folder = support.write_checkpoint(support.scratch(self), **narrow)
        dense = Llama.from_pretrained(folder, attention=None, bits=4)
        sparse = dense.with_attention(AnchorConfig(theta=3.0))
        long = example(8177, 16)
        tuned, frozen = split(sparse)
        (done,) = loop.steps(tuned, frozen, [long], dataclasses.replace(PAPER, steps=1, eps=1e-5))
        self.assertEqual(done.batch.tokens.shape, (1, 8192))
        self.assertGreater(np.abs(done.tuned["q_proj.lora_b"]).max(), 0)
        sparse_loss, dense_loss = (objective.mean_loss(x, [long], 1) for x in (sparse, dense))
        self.assertLess(abs(done.loss - sparse_loss), 0.1 * abs(done.loss - dense_loss))


class BenchmarksTest(parameterized.TestCase):
    @parameterized.parameters(*sentiment.METHODS)
    @pytest.mark.slow
    def test_the_baselines_learn(self, method):
        model = Llama.from_pretrained(support.tiny_folder(), attention=None)
        examples = [Example([1, 2, 3], [10]), Example([4, 5, 6], [11])]
        settings = dataclasses.replace(PAPER, steps=100)
        tuned, _ = sentiment.tuned_by(method, model, examples, settings)
        untuned = merge(*split(model))  # New adapters change nothing, and it shares the compile.
        self.assertLess(*(objective.mean_loss(x, examples, 2) for x in (tuned, untuned)))


if __name__ == "__main__":
    absltest.main()
