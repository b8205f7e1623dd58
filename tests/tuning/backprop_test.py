"""`anchor-jax tune --method backprop`."""

import dataclasses
import functools
import json
import math
import signal
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from absl.testing import absltest, parameterized

from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.weights import tuned
from anchor_jax.tuning import backprop, data, objective, packing, split
from anchor_jax.tuning.data import Example
from anchor_jax.tuning.settings import BACKPROP
from studies import long_tuning
from tests import support
from tests.tuning.tune_test import killed_while_saving_step_5

RECORDS = [
    *({"prompt": f"é {n} is", "completion": f" the {n}th"} for n in range(10)),
    *({"text": "round and " * n} for n in (1, 3, 20)),
]
HOME = tempfile.TemporaryDirectory()


def records_file(name, records):
    path = Path(HOME.name) / f"{name}.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    return path


TRAIN = records_file("train", RECORDS)


def arguments(out, *more, train=TRAIN):
    files = ("--model", support.tiny_folder(), "--train", train, "--eval", train, "--out", out)
    flags = ("--method=backprop", "--row-length=64", "--batch-size=2", "--steps=40", "--lr=0.01")
    return [str(x) for x in ("tune", *files, *flags, *more)]


@functools.cache
def finished():
    out = Path(HOME.name) / "finished"
    jax.clear_caches()  # Or an earlier test's run would have done the compiling.
    with support.compiles() as compiled:
        result = support.command_json(*arguments(out))
    return out, result, compiled


def tensors_of(folder):
    return safetensors.numpy.load_file(folder / tuned.TUNED)


def result_and_rows_in_passes(*words):
    with mock.patch.object(packing, "stacked", wraps=packing.stacked) as stacked:
        return support.command_json(*words), [call.args[1] for call in stacked.call_args_list]


class CommandTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_the_loss_falls_and_is_that_of_the_records_one_by_one(self):
        out, result, compiled = finished()
        self.assertLess(result["eval_loss_after"], 0.6 * result["eval_loss_before"])
        self.assertLessEqual(compiled.count("jit(_gradient)"), 1)
        self.assertIn("jit(_update)", compiled)
        model = Llama.from_pretrained(out)
        whole = data.read(TRAIN, Tokenizer.from_pretrained(out), model.config, chat=False)
        pieces = packing.cut(whole, 64, [])
        self.assertGreater(len(pieces), len(whole))
        loss = objective.mean_loss(model, pieces, len(pieces))
        self.assertAlmostEqual(loss, result["eval_loss_after"], places=4)

    @pytest.mark.slow
    def test_a_finished_folder_exports_and_keeps_no_state(self):
        out, adapter = finished()[0], support.scratch(self)
        self.assertTrue(all(".lora_" in x and "optimizer" not in x for x in tensors_of(out)))
        self.assertEqual(support.command("export", "--model", out, "--out", adapter)[0], 0)
        self.assertTrue((adapter / "adapter_config.json").exists())

    @pytest.mark.slow
    def test_a_killed_run_resumes_to_the_same_bits(self):
        out = support.scratch(self)
        process = support.start(killed_while_saving_step_5, *arguments(out))
        self.addCleanup(process.kill)
        process.communicate()
        self.assertEqual(process.returncode, -signal.SIGKILL)
        result = support.command_json(*arguments(out))
        unbroken, wanted, _ = finished()
        self.assertEqual((result["resumed_from"], result["train_loss"]), (4, wanted["train_loss"]))
        np.testing.assert_equal(tensors_of(out), tensors_of(unbroken))

    @pytest.mark.slow
    def test_a_mesh_splits_the_batch_and_reaches_the_same_loss(self):
        words = arguments(support.scratch(self), "--mesh", "data=4,model=2")
        process = support.start(result_and_rows_in_passes, *words, JAX_NUM_CPU_DEVICES="8")
        (result, rows), _ = support.finish(process)
        self.assertEqual(set(rows), {4})  # A step's two, and two empty ones.
        self.assertAlmostEqual(result["eval_loss_after"], finished()[1]["eval_loss_after"], 3)

    @pytest.mark.slow
    def test_labels_are_all_that_compete_and_each_record_counts_once(self):
        """The labels fork twice, and every step takes all the records."""
        answers = ("yes", "yet", "no")
        records = [{"prompt": f"{n // 3} {n % 3}", "completion": answers[n % 3]} for n in range(12)]
        words = functools.partial(arguments, train=records_file("labels", records))
        result = support.command_json(*words(support.scratch(self), "--batch-size=12"))
        self.assertCountEqual(result["labels"], answers)
        self.assertLess(result["eval_loss_before"], 2)  # Over the vocabulary it is about 5.6.
        self.assertEqual(result["eval_accuracy_after"], 1)
        first = support.command_json(*words(support.scratch(self), "--batch-size=12", "--steps=1"))
        self.assertAlmostEqual(first["train_loss"], result["eval_loss_before"], places=4)

    @pytest.mark.slow
    def test_quzo_learns_from_the_same_pieces(self):
        result = support.command_json(*arguments(support.scratch(self), "--method=quzo"))
        self.assertAlmostEqual(result["eval_loss_before"], finished()[1]["eval_loss_before"], 4)
        self.assertLess(result["eval_loss_after"], result["eval_loss_before"] - 0.02)

    @parameterized.parameters(
        ("--full", "--full does not go with --method backprop"),
        ("--eps=0.1", "--eps does not go with --method backprop"),
        ("--queries=2", "--queries does not go with"),
        ("--perturbation-bits=4", "--perturbation-bits does not go with"),
        ("--free-stripes", "--free-stripes does not go with"),
        ("--row-length=5000", "--row-length 5000 is more than the model's context of 4,096"),
    )
    def test_flags_that_cannot_be_honoured_are_refused(self, flag, message):
        status, _, err = support.command(*arguments(support.scratch(self), flag))
        self.assertEqual(status, 1)
        self.assertIn(message, err)


class StepTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_steps_are_those_of_plain_adam_on_pefts_matrices(self):
        """Over one batch, which is neither packed nor cut into passes there."""
        tokens = support.random_tokens(7, 60).tolist()
        shapes = ((1, 60), (30, 55), (50, 52), (3, 9), (1, 20), (10, 40), (20, 58))
        examples = [Example(x[:a], x[a:b]) for x, (a, b) in zip(tokens, shapes, strict=True)]
        settings = dataclasses.replace(BACKPROP, row_length=64, steps=3, lr=0.01, clip=0.5)
        first, frozen = split(Llama.from_pretrained(support.tiny_folder(), bits=4))
        method = backprop.Backprop(settings, examples)
        with mock.patch.object(backprop, "_TOKENS_IN_PASS", 128):
            *_, last = method.steps(first, method.first_state(first), frozen, 0)

        units = {k: math.sqrt(x.shape[-1]) if "lora_a" in k else 1 for k, x in first.items()}
        batch = data.stacked(examples, len(examples))
        adam = optax.chain(
            optax.clip_by_global_norm(0.5), optax.adam(optax.linear_schedule(0.01, 0, 3))
        )

        def loss(peft):
            return objective.loss({k: x * units[k] for k, x in peft.items()}, frozen, batch)

        @jax.jit
        def step(peft, state):
            value, gradient = jax.value_and_grad(loss)(peft)
            changes, state = adam.update(gradient, state)
            return optax.apply_updates(peft, changes), state, value

        peft = {name: np.asarray(x) / units[name] for name, x in first.items()}
        state = adam.init(peft)
        for _ in range(3):
            peft, state, value = step(peft, state)
        self.assertAlmostEqual(last.loss, float(value), places=4)
        for name, x in peft.items():
            wanted = np.asarray(x) * units[name] - first[name]
            error = np.linalg.norm(last.tuned[name] - first[name] - wanted)
            self.assertLess(error, 0.01 * np.linalg.norm(wanted), name)

    @pytest.mark.slow
    def test_rows_that_are_never_shared_have_no_segments(self):
        model = Llama.from_pretrained(support.tiny_folder())
        tokens = support.random_tokens(2, 30).tolist()
        examples = [Example(x[:5], x[5:stop]) for x, stop in zip(tokens, (30, 20), strict=True)]
        totals = []
        for length, has_segments in ((32, False), (64, True)):
            rows = backprop._Rows(examples, length, seed=0)
            (batch,) = rows.passes(rows.all, 3, model)
            self.assertEqual(batch.segment_ids is not None, has_segments)
            totals.append(backprop._total(model, batch))
        np.testing.assert_allclose(*totals, 1e-5)

    def test_the_rate_rises_and_then_falls(self):
        settings = dataclasses.replace(BACKPROP, steps=100, lr=1.0)
        rates = [backprop.learning_rate(settings, step) for step in range(100)]
        np.testing.assert_allclose(rates[:5], [0.2, 0.4, 0.6, 0.8, 1])
        np.testing.assert_allclose(rates[4:], np.linspace(1, 0, 97)[:-1])

    @parameterized.parameters(
        (400, 256, {}, (8, 150)),
        (50, 8192, {}, (1, 150)),
        (50, 8192, {"batch_size": 5}, (5, 30)),
        (2, 256, {}, (8, 20)),
        (500, 1024, {}, (2, 300)),
        (2, 256, {"steps": 999}, (8, 999)),
    )
    def test_the_defaults_suit_the_data(self, rows, length, given, wanted):
        settings = dataclasses.replace(BACKPROP, row_length=length, **given)
        suited = backprop.suited(settings, [Example([1], [2] * (length - 1))] * rows, given)
        self.assertEqual((suited.batch_size, suited.steps), wanted)


class StudyTest(absltest.TestCase):
    def test_no_paragraph_is_both_learnt_and_held_out(self):
        tokenizer = Tokenizer.from_pretrained(support.tiny_folder())
        once = "\n\n".join(f"Paragraph {number:03}" for number in range(10))
        rows = long_tuning.full_rows(f"{once}\n\n{once}", tokenizer, 16)
        train, held_out = long_tuning.two_sets(rows, 2)
        numbers = [
            [int(tokenizer.decode(x.completion)[9:12]) for x in y] for y in (train, held_out)
        ]
        self.assertEqual(numbers, [[0, 1, 3, 4, 5, 6, 8], [2, 7]])


if __name__ == "__main__":
    absltest.main()
