"""A folder that records labels answers with one, by every route."""

import collections
import functools
import io
import itertools
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax.models import Conversation, Llama, Tokenizer, generate, labels, stream, warm_up
from anchor_jax.models.hub import Source
from anchor_jax.tuning import data, merge, objective, split
from tests import support

# They share their first tokens, and one is the start of another. A token is a byte.
TEXTS = ("a", "a b", "no", "nod", "c", "the longest of them all")
QUESTIONS = [f"{n * 7919 % 1000} is {chr(97 + n)}" for n in range(16)]
HOME = tempfile.TemporaryDirectory()


@functools.cache
def folder():
    """It has had one step, so nothing but its labels makes it answer with one."""
    home = Path(HOME.name)
    records = [{"prompt": f"{n} is", "completion": x} for n, x in enumerate(TEXTS * 4)]
    (home / "train.jsonl").write_text("\n".join(map(json.dumps, records)))
    files = ("--train", home / "train.jsonl", "--out", home / "tuned")
    support.command_json("tune", "--model", support.tiny_folder(), *files, "--steps", 1)
    return home / "tuned"


@functools.cache
def loaded():
    return Llama.from_pretrained(folder(), attention=None), Tokenizer.from_pretrained(folder())


class AnswerTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.model, self.tokenizer = loaded()
        self.prompts = [self.tokenizer.encode(x) for x in QUESTIONS]

    def answers(self, prompts, **settings):
        return generate(self.model, prompts, tokenizer=self.tokenizer, details=True, **settings)

    def example(self, question, text):
        return data.encode(self.tokenizer, question, text, list(TEXTS))

    @pytest.mark.slow
    def test_greedy_answers_are_those_that_the_accuracy_counts(self):
        done = self.answers(self.prompts)
        self.assertEqual(set(done.reasons), {"label"})
        self.assertGreater(len(set(done.texts)), 1)
        examples = list(map(self.example, QUESTIONS, done.texts))
        self.assertEqual(objective.evaluate(self.model, examples, 16).accuracy, 1)
        self.assertEqual([self.answers([x]).texts[0] for x in self.prompts], done.texts)

    @pytest.mark.slow
    def test_samples_follow_the_distribution_that_was_trained(self):
        batch = data.stacked([self.example("7 is", text) for text in TEXTS], len(TEXTS))
        wanted = np.exp(-np.asarray(objective.completion_losses(self.model, batch)))
        # Of two lengths, so that they go in batches that shrink as the short labels end.
        done = self.answers([self.tokenizer.encode("7 is")] * 639 + [[1]], temperature=1.0)
        counts = collections.Counter(done.texts[:-1])
        self.assertCountEqual(counts, TEXTS)
        np.testing.assert_allclose([counts[text] / 639 for text in TEXTS], wanted, atol=0.06)
        for text in ("a b", "nod", TEXTS[-1]):  # The others end with a choice that is no token.
            found = np.exp(sum(done.logprobs[done.texts.index(text)]))
            self.assertAlmostEqual(found, wanted[TEXTS.index(text)], places=4)

    def test_every_setting_gives_a_label(self):
        for settings in (
            {"temperature": 1e9, "top_k": 200},
            {"temperature": 2.0, "top_p": 0.9, "repetition_penalty": 5.0},
            {"stop_tokens": (), "max_new_tokens": len(TEXTS[-1]), "temperature": 1e9},
        ):
            for seed in range(8):
                steps = stream(self.model, self.prompts[:1], seed=seed, **settings)
                self.assertIn(self.tokenizer.decode(token for (token,) in steps), TEXTS)
                self.assertEqual(steps.reasons, ["label"])

    @pytest.mark.slow
    def test_a_conversation(self):
        chat = Conversation(self.model, self.tokenizer)
        self.assertContainsSubset(chat.ask_each(QUESTIONS[:3]), TEXTS)
        self.assertContainsSubset([chat.ask(x) for x in QUESTIONS[:3]], TEXTS)
        chat.ask("And?", labels=False, max_new_tokens=2)
        self.assertEqual(chat.last.reasons, ["max_new_tokens"])

    def test_without_its_labels_it_writes_its_likeliest_tokens(self):
        (prompt,) = self.prompts[:1]
        (tokens,) = generate(self.model, [prompt], labels=False, max_new_tokens=30, stop_tokens=())
        (logits,) = self.model([prompt + tokens[:-1]])
        self.assertEqual(tokens, logits[len(prompt) - 1 :].argmax(-1).tolist())

    def test_a_label_is_never_cut_short(self):
        with self.assertRaisesRegex(ValueError, "max_new_tokens is 22, .* up to 23 tokens"):
            self.answers(self.prompts, max_new_tokens=22)
        with self.assertRaisesRegex(TypeError, "labels must be True or False"):
            self.answers(self.prompts, labels=["a"])

    @pytest.mark.slow
    def test_a_warm_up_serves_with_labels_and_without(self):
        model = Llama.from_pretrained(folder(), attention=None)
        jax.clear_caches()
        warm_up(model, 32, 32, progress=False)
        with support.compiles() as names:
            for has_labels in (True, False):
                for prompt in self.prompts:
                    generate(model, [prompt], max_new_tokens=32, labels=has_labels)
        self.assertEqual(names, [])


class CommandTest(parameterized.TestCase):
    def words(self, command, *more):
        return (command, "--model", folder(), "--dense", *more)

    def test_generate_and_chat(self):
        answer = support.command_json(*self.words("generate", "7 is"))
        self.assertEqual((answer["text"] in TEXTS, answer["reason"]), (True, "label"))
        with mock.patch.object(sys, "stdin", io.StringIO("7 is\n")):
            self.assertEqual(support.command(*self.words("chat"))[:2], (0, answer["text"] + "\n"))
        free = self.words("generate", "7 is", "--no-labels", "--max-new-tokens", 2)
        self.assertEqual(support.command_json(*free)["reason"], "max_new_tokens")

    @pytest.mark.slow
    def test_a_file_of_records(self):
        home = support.scratch(self)
        (home / "in").write_text("\n".join(json.dumps({"prompt": x}) for x in QUESTIONS[:3]))
        words = self.words("generate", "--data", home / "in", "--out", home / "out")
        support.command_json(*words)
        answers = [json.loads(x)["generated"] for x in (home / "out").read_text().splitlines()]
        self.assertEqual(
            [(x["text"] in TEXTS, x["reason"]) for x in answers], [(True, "label")] * 3
        )
        self.assertIn("another run, which has labels", support.command(*words, "--no-labels")[2])


class FileTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"format": 2},),
        ({"end": "a"},),
        ({"labels": [{"text": "a", "tokens": [1]}]},),
        ({"labels": [{"text": "a", "tokens": [1]}, {"text": "b", "tokens": []}]},),
        ({"labels": [{"text": "a", "tokens": [1]}, {"text": "b", "tokens": [1, 2]}]},),
    )
    def test_damage_and_later_versions_are_refused(self, changes):
        home = support.scratch(self)
        good = labels.Labels(("a", "b"), ((1,), (2, 3)), None)
        labels.write(home, good)
        self.assertEqual(labels.read(Source.of(home)), good)
        (home / labels.FILE).write_text(json.dumps(Source.of(home).json(labels.FILE) | changes))
        with self.assertRaisesRegex(ValueError, "labels.json of .* must have format 1"):
            labels.read(Source.of(home))


def answers_under(fields, prompt):
    """All that transformers could write with `fields`, whatever the logits."""

    def endings(written):
        if written[-1:] == [fields["eos_token_id"]] or len(written) == fields["max_new_tokens"]:
            return [tuple(written)]
        tokens = prompt + written
        biases = collections.Counter()
        for (*start, token), bias in fields["sequence_bias"]:
            is_suppressed = not written and token in fields["begin_suppress_tokens"]
            if tokens[len(tokens) - len(start) :] == start and not is_suppressed:
                biases[token] += bias
        best = [token for token, bias in biases.items() if bias == max(biases.values())]
        return [ending for token in best for ending in endings([*written, token])]

    return endings([])


class ExportTest(absltest.TestCase):
    def test_the_fields_for_transformers_allow_the_labels_alone_after_any_prompt(self):
        choices = labels.as_choices([(1,), (1, 3), (2, 3, 3), (2, 4)], 0)
        fields = labels.for_transformers(labels.Labels(tuple("abcd"), choices, 0))
        for prompt in itertools.product(range(6), repeat=3):
            self.assertCountEqual(
                answers_under(fields, list(prompt)), [(1, 0), (1, 3, 0), (2, 3, 3, 0), (2, 4, 0)]
            )
        self.assertIsNone(labels.for_transformers(labels.Labels(("a", "b"), ((1,), (2, 1)), 0)))

    def test_a_model_keeps_its_labels_when_it_is_split_merged_and_saved(self):
        model = merge(*split(loaded()[0]))
        model.save_pretrained(home := support.scratch(self))
        self.assertEqual(Llama.from_pretrained(home)._generation.labels.texts, tuple(sorted(TEXTS)))

    def test_export_passes_them_on_or_says_that_it_cannot(self):
        home = support.scratch(self)
        _, said, _ = support.command("export", "--model", folder(), "--out", home / "first")
        self.assertIn("prefix_allowed_tokens_fn", said)  # An "a" starts one label, and is in "all".
        stored = labels.read(Source.of(home / "first"))
        self.assertCountEqual(stored.texts, TEXTS)

        simple = labels.Labels(("a", "b"), ((64,), (65,)), stored.end)
        labels.write(other := shutil.copytree(folder(), home / "tuned"), simple)
        support.command("export", "--model", other, "--out", home / "second")
        fields = Source.of(home / "second" / "base").json("generation_config.json")
        self.assertCountEqual(answers_under(fields, [64]), [(64, stored.end), (65, stored.end)])


if __name__ == "__main__":
    absltest.main()
