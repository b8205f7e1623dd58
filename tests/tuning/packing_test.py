"""Cutting texts, and packing examples into rows."""

import itertools
import json

import numpy as np
import tokenizers
from absl.testing import absltest, parameterized

from anchor_jax.models import Tokenizer
from anchor_jax.tuning import packing
from anchor_jax.tuning.data import Example
from tests import support


def text(length, first=0):
    return Example([first], list(range(first + 1, first + length)), is_text=True)


def pair(length):
    return Example([1] * (length - 1), [2])


class PackingTest(parameterized.TestCase):
    @parameterized.product(length=(2, 15, 16, 17, 31, 32, 100), opening=([], [999]))
    def test_pieces_have_each_target_once_after_its_own_token(self, length, opening):
        first, *later = pieces = packing.cut([text(length)], 16, opening)
        self.assertEqual([token for x in pieces for token in x.completion], list(range(1, length)))
        self.assertEqual(first.prompt, [0])
        for piece in later:
            self.assertEqual(piece.prompt, [*opening, piece.completion[0] - 1])
        self.assertEqual([packing.tokens_in(x) for x in pieces[:-1]], [16] * len(later))
        self.assertLessEqual(packing.tokens_in(pieces[-1]), 16)

    def test_a_completion_is_never_cut(self):
        example = Example([1], [2] * 40)
        self.assertEqual(packing.cut([example], 16, []), [example])

    def test_the_opening_is_what_the_tokenizer_puts_first(self):
        folder = support.tiny_folder()
        self.assertEqual(packing.opening_of(Tokenizer.from_pretrained(folder)), [])
        marking = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
        marking.post_processor = tokenizers.processors.TemplateProcessing(
            "<|start|> $A <|end|>", special_tokens=[("<|start|>", 256), ("<|end|>", 257)]
        )
        self.assertEqual(packing.opening_of(Tokenizer(marking.to_str(), None, {})), [256])

    @parameterized.parameters(
        ([pair(9), text(30)], 131072, 256),
        ([pair(9), text(3000)], 131072, 3072),
        ([text(50000)], 131072, 8192),
        ([text(50000), pair(9000)], 131072, 12288),
        ([text(50000)], 2000, 2000),
    )
    def test_the_usual_length_suits_the_data(self, examples, context, length):
        self.assertEqual(packing.usual_length(examples, context), length)

    def test_rows_are_nearly_full_and_hold_each_example_once(self):
        lengths = np.random.default_rng(0).integers(2, 200, 500)
        examples = [text(int(x), 1000 * number) for number, x in enumerate(lengths)]
        rows = packing.packed(examples, 256, seed=0)
        self.assertEqual(sorted(itertools.chain(*rows)), examples)
        self.assertLessEqual(max(sum(map(packing.tokens_in, row)) for row in rows), 256)
        self.assertGreater(lengths.sum() / (256 * len(rows)), 0.9)
        self.assertEqual(rows, packing.packed(examples, 256, seed=0))
        self.assertNotEqual(rows, packing.packed(examples, 256, seed=1))

    def test_the_order_goes_on_from_any_place(self):
        rows = [[text(2, number)] for number in range(7)]
        whole = list(itertools.islice(packing.shuffled(rows, 3, 0), 21))
        epochs = list(itertools.batched(whole, 7))
        self.assertEqual([sorted(x) for x in epochs], [rows] * 3)
        self.assertLen(set(map(json.dumps, epochs)), 3)
        for start in range(21):
            rest = itertools.islice(packing.shuffled(rows, 3, start), 21 - start)
            self.assertEqual(list(rest), whole[start:])

    def test_only_completions_have_weight(self):
        batch = packing.stacked([[Example([5, 6], [7]), Example([8], [9, 3])]], 2, 7)
        self.assertEqual(batch.tokens[0].tolist(), [5, 6, 7, 8, 9, 3, 0])
        self.assertEqual(batch.segment_ids[0].tolist(), [1, 1, 1, 2, 2, 2, 0])
        self.assertEqual(batch.weights.tolist(), [[0, 0, 1, 0, 1, 1, 0], [0] * 7])
        self.assertEqual(batch.mask.sum(1).tolist(), [6, 1])


if __name__ == "__main__":
    absltest.main()
