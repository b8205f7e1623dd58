"""Which files have labels, and the loss over those."""

import contextlib
import functools
import io
import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.tuning import data, labels, merge, objective, split
from tests import support

END = 257
# They share their first tokens, and one is the start of another. A token is a byte.
TEXTS = ["good", "good enough", "very good", "very bad", "bad"]
BY_LETTER = {"x": "no", "y": "no way", "z": "yes"}  # The label after a prompt's last letter.


@functools.cache
def tokenizer():
    return Tokenizer.from_pretrained(support.tiny_folder())


def examples(counts, chat=False, choices=None):
    """Each has a prompt of its own."""
    answers = [text for text, count in counts.items() for _ in range(count)]
    return [data.encode(tokenizer(), f"{n}?", x, choices, chat=chat) for n, x in enumerate(answers)]


def applied(train, held_out=(), chat=False):
    """Also returns what was said."""
    with contextlib.redirect_stderr(io.StringIO()) as err:
        found = labels.applied(train, list(held_out), tokenizer(), END if chat else None)
    return *found, err.getvalue()


def from_all_logits(model, prompt, text):
    """The loss of one of `TEXTS`, with every byte of it and its end."""
    spelt = [[*tokenizer().encode(x), END] for x in TEXTS]
    own = spelt[TEXTS.index(text)]
    (logits,) = model(np.pad([prompt + own], [(0, 0), (0, 48 - len(prompt + own))]))
    total = 0
    for index, token in enumerate(own):
        rivals = np.unique([x[index] for x in spelt if x[:index] == own[:index]])
        row = logits[len(prompt) - 1 + index]
        total += jax.nn.logsumexp(row[rivals]) - row[token]
    return total


def tuned_and_asked(words, *flags):
    result = support.command_json(*words, *flags)
    answer = support.command_json("generate", "0 x", "--model", result["out"], *flags)
    return result["eval_loss_after"], answer["text"]


class FindingTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("two", {"no": 3, "yes": 5}, ["yes", "no"]),
        ("a_rare_class", {"a": 10, "b": 9, "c": 1}, ["a", "b", "c"]),
        ("rare_classes", {"a": 60, "b": 38, "c": 1, "d": 1}, ["a", "b", "c", "d"]),
        ("space", {" great": 5, "great": 4, "great\n": 1, " bad": 6}, [" great", " bad"]),
        ("a_slip", {" great": 20, "Great ": 2, " bad": 8, " BAD": 1}, [" great", " bad"]),
        ("capitals_that_matter", {"M": 6, "m": 4}, ["M", "m"]),
    )
    def test_labels(self, counts, wanted):
        found, after, _, said = applied(examples(counts))
        self.assertEqual(list(found.texts), wanted)
        self.assertIn(f"The completions are {len(wanted)} labels", said)
        self.assertLen({tuple(x.completion) for x in after}, len(wanted))

    @parameterized.named_parameters(
        ("one_constant", {"yes": 20}, "^$"),
        ("one_constant_in_two_spellings", {"yes": 10, " yes": 10}, "^$"),
        ("one_constant_and_a_stray", {"yes": 20, "no": 1}, "^$"),
        ("free_answers", dict.fromkeys("abcdefghij", 1), "^$"),
        ("a_few_recur", dict.fromkeys("abcdefghij", 1) | {"no": 2, "yes": 3}, "^$"),
        ("too_few_records", {"no": 3, "yes": 4}, "2 labels need 8 different records, .* 7"),
        ("most_recur", {"no": 40, "n/a": 40, "a": 1, "b": 1}, '2 of 82 occur only once: "a", "b"'),
        ("too_many", dict.fromkeys(map(str, range(101)), 4), "101 different ones, more than 100"),
        ("sentences", {"I am not able to help with that.": 9, "yes": 9}, '5 words .* unlike "I am'),
        ("long", {"a" * 65: 9, "yes": 9}, '64 characters, unlike "aaa'),
        ("blank", {" ": 9, "yes": 9}, 'unlike " "'),
    )
    def test_free_text_stays_so_and_a_near_miss_is_explained(self, counts, message):
        train = examples(counts)
        found, after, _, said = applied(train)
        self.assertEqual((found, after), (None, train))
        self.assertRegex(said, message)

    @parameterized.parameters(
        ({"positive": 20, "negative": 20, "postive": 1}, ['"postive" looks like "positive"']),
        ({"yes": 30, "no": 20, "yse": 2}, ['"yse" looks like "yes"']),
        ({"yes": 9, "Yes": 8, "no": 9}, ['"Yes" looks like "yes"']),
        ({"class 1": 9, "class 2": 8, "other": 1}, []),
    )
    def test_a_likely_typo_is_named(self, counts, wanted):
        found, _, _, said = applied(examples(counts))
        self.assertCountEqual(found.texts, counts)
        self.assertEqual(re.findall(r'"\w+" looks like "\w+"', said), wanted)

    def test_repeated_records_and_texts_are_not_labels(self):
        self.assertIsNone(applied(examples({"a": 1, "b": 1}) * 20)[0])
        text = data.Example([1], [2, 3], is_text=True)
        self.assertIsNone(applied([*examples({"a": 9, "b": 9}), text])[0])

    @parameterized.parameters(False, True)
    def test_plain_records_become_those_that_name_their_choices(self, chat):
        counts = dict(zip(TEXTS, (8, 7, 6, 5, 4), strict=True))
        named = examples(counts, chat, TEXTS)
        found, train, _, _ = applied(examples(counts, chat), chat=chat)
        self.assertEqual((list(found.texts), train), (TEXTS, named))
        self.assertEqual(applied(named, chat=chat)[:2], (found, named))

    def test_choices_are_labels_if_they_never_vary(self):
        first, reordered, other = (
            examples({"a": 1}, choices=list(x)) for x in ("abc", "cba", "abd")
        )
        found, train, _, _ = applied(first + reordered + examples({" b": 1}))
        self.assertEqual((found.texts, train[2].completion), (("a", "b", "c"), [65]))
        self.assertIsNone(applied(first + other)[0])
        self.assertIsNone(applied(first + examples({"e": 1}))[0])

    def test_held_out_completions_are_read_as_labels_or_named(self):
        train = examples({"a": 4, "b": 4})
        _, _, held_out, said = applied(train, examples({" B": 1, "c": 2}))
        self.assertEqual([x.completion for x in held_out], [[65], [], []])
        self.assertIn('Reading " B" as "b"', said)
        self.assertIn('2 of 3 held-out completions are not among the labels: "c"', said)
        with self.assertRaisesRegex(ValueError, "no completion of --eval is one of the labels"):
            applied(train, examples({"c": 1}))


class LossTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.model = Llama.from_pretrained(support.tiny_folder(), attention=None, bits=4)
        self.examples = [data.encode(tokenizer(), "It was ", x, TEXTS) for x in TEXTS]
        self.prompt = self.examples[0].prompt
        self.batch = data.stacked(self.examples, 6)

    def test_it_is_a_distribution_over_the_labels_and_each_example_weighs_the_same(self):
        wanted = [from_all_logits(self.model, self.prompt, text) for text in TEXTS]
        found = objective.completion_losses(self.model, self.batch)
        np.testing.assert_allclose(found, [*wanted, 0], rtol=1e-4)
        self.assertAlmostEqual(np.exp(-np.asarray(found[:5])).sum(), 1, places=5)
        np.testing.assert_array_equal(objective.terms(self.batch), [1, 1, 1, 1, 1, 0])

        stray = data.Example(self.prompt, [], self.examples[0].choices)
        loss, accuracy = objective.evaluate(self.model, [*self.examples * 2, stray], 6)
        self.assertAlmostEqual(loss, np.mean(wanted), places=4)
        self.assertEqual(accuracy, 2 / 11)  # One prompt has one answer.

    @pytest.mark.slow
    def test_its_gradient_is_that_of_all_the_logits(self):
        def plain(tuned, frozen):
            model = merge(tuned, frozen)
            return jnp.array([from_all_logits(model, self.prompt, x) for x in TEXTS]).mean()

        tuned, frozen = split(self.model)
        found = jax.jit(jax.grad(objective.loss))(tuned, frozen, self.batch)
        wanted = jax.grad(plain)(tuned, frozen)
        self.assertGreater(np.abs(wanted["v_proj.lora_b"]).max(), 1e-3)
        for name in tuned:
            np.testing.assert_allclose(found[name], wanted[name], atol=1e-5)

    def test_it_makes_no_logits_of_the_whole_vocabulary(self):
        def has_whole_logits(batch):
            text = jax.jit(objective.completion_losses).lower(self.model, batch).as_text()
            return "x260xf32>" in text

        free = data.stacked([data.encode(tokenizer(), "It was ", "good")], 1)
        self.assertEqual([has_whole_logits(x) for x in (self.batch, free)], [False, True])

    @pytest.mark.slow
    def test_each_example_has_its_own_loss_on_held_stripes(self):
        model = self.model.with_attention(AnchorConfig(budget=0.9, step=1))
        long = [
            x._replace(prompt=support.random_tokens(500, seed=n).tolist())
            for n, x in enumerate(self.examples[:2])
        ]
        batch = data.stacked(long, 2)
        found, stripes = jax.jit(objective.holding_losses)(model, None, batch)
        self.assertIsNotNone(stripes)
        np.testing.assert_allclose(found, objective.completion_losses(model, batch), rtol=1e-4)


class CommandTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.home = support.scratch(self)
        self.records = [
            {"prompt": f"{n} {key}", "completion": text}
            for n in range(4)
            for key, text in BY_LETTER.items()
        ]

    def words(self, *more, held_out=None):
        for name, records in (("train", self.records), ("eval", held_out or self.records)):
            (self.home / name).write_text("\n".join(map(json.dumps, records)))
        files = [x for name in ("train", "eval", "out") for x in (f"--{name}", self.home / name)]
        return ("tune", "--model", support.tiny_folder(), *files, *more)

    def answer(self, prompt, *more):
        return support.command_json("generate", prompt, "--model", self.home / "out", *more)

    @parameterized.parameters(([],), (["--chat"],))
    @pytest.mark.slow
    def test_it_learns_them_says_so_and_answers_with_them(self, flags):
        held_out = [*self.records[:3], {"prompt": "0 w", "completion": "maybe"}]
        tuning = ("--method", "backprop", "--steps", 80, "--lr", 0.003, "--batch-size", 12)
        status, out, err = support.command(*self.words(*tuning, *flags, held_out=held_out))
        self.assertEqual(status, 0, err)
        self.assertIn('Trained over 3 labels: "no", "no way", "yes".', out)
        self.assertRegex(out, r"Held-out accuracy: \S+ -> 75.0%")
        self.assertIn('not among the labels: "maybe"', err)
        for key, text in BY_LETTER.items():
            self.assertEqual(self.answer(f"0 {key}")["text"], text)

    @pytest.mark.slow
    def test_a_mesh_gives_the_loss_and_the_answer_of_one_device(self):
        words = [str(x) for x in self.words("--steps", 1)]
        loss, text = tuned_and_asked(words)
        shutil.rmtree(self.home / "out")
        process = support.start(tuned_and_asked, words, "--mesh=model=2", JAX_NUM_CPU_DEVICES="2")
        (split_loss, split_text), _ = support.finish(process)
        self.assertAlmostEqual(split_loss, loss, places=3)
        self.assertEqual(split_text, text)

    @pytest.mark.slow
    def test_they_can_be_turned_off_but_not_in_the_middle_of_a_run(self):
        result = support.command_json(*self.words("--steps", 1, "--no-labels"))
        self.assertEqual((result["labels"], result["eval_accuracy_after"]), (None, None))
        self.assertGreater(result["eval_loss_before"], 2 * np.log(3))
        self.assertEqual(self.answer("0 x", "--max-new-tokens", 1)["reason"], "max_new_tokens")
        _, _, err = support.command(*self.words("--steps", 1))
        self.assertIn("another run, which has labels None, not ['no', 'no way', 'yes']", err)


if __name__ == "__main__":
    absltest.main()
