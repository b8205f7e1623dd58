"""`anchor-jax tune`, and the folder that it writes."""

import functools
import json
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import filelock
import numpy as np
import pytest
import safetensors.numpy
from absl.testing import absltest, parameterized

from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.weights import tuned
from anchor_jax.tuning import data, objective
from tests import support

RECORDS = [{"prompt": f"é {n} is", "completion": "aa"} for n in range(10)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
FLAGS = {
    "lora": ("--steps", 200, "--batch-size", 4),
    "full": ("--steps", 200, "--batch-size", 4, "--full", "--bits", 8, "--lr", 1e-4),
    "briefly_full": ("--steps", 8, "--batch-size", 4, "--full", "--bits", 8, "--lr", 1e-4),
}
HOME = tempfile.TemporaryDirectory()
TRAIN = Path(HOME.name) / "train.jsonl"
TRAIN.write_text("\n".join(LINES), "utf-8")


def arguments(out, *more, train=TRAIN):
    files = ("--train", train, "--eval", TRAIN, "--out", out)
    return [str(x) for x in ("tune", "--model", support.tiny_folder(), *files, *more)]


@functools.cache
def finished(kind):
    out = Path(HOME.name) / kind
    return out, support.command_json(*arguments(out, *FLAGS[kind]))


def stopped_while_saving_step_5(stop, *words):
    """With the new checkpoint staged, and the old one not yet replaced."""
    replace = Path.replace

    def replace_or_stop(staged, path):
        if path.name == tuned.TUNED and tuned.notes(staged)["steps_done"] == 5:
            stop()
        return replace(staged, path)

    with mock.patch.object(Path, "replace", replace_or_stop):
        return support.command(*words, "--save-every", 1)


def killed_while_saving_step_5(*words):
    stopped_while_saving_step_5(lambda: signal.raise_signal(signal.SIGKILL), *words)


def contents(folder):
    return {x.name: x.read_bytes() for x in folder.iterdir() if x.name != ".lock"}


class TuneTest(parameterized.TestCase):
    def assert_refused(self, message, *words):
        status, out, err = support.command(*words)
        self.assertEqual((status, out), (1, ""))
        self.assertRegex(err, message)

    @parameterized.parameters("lora", "full")
    def test_the_loss_falls_and_the_folder_holds_that_model(self, kind):
        out, result = finished(kind)
        self.assertLess(result["eval_loss_after"], 0.95 * result["eval_loss_before"])
        base = Llama.from_pretrained(support.tiny_folder(), bits=4 if kind == "lora" else 8)
        examples = data.read(TRAIN, Tokenizer.from_pretrained(out), base.config, chat=False)
        for model, name in ((base, "before"), (Llama.from_pretrained(out), "after")):
            loss = objective.mean_loss(model, examples, 4)
            self.assertAlmostEqual(loss, result[f"eval_loss_{name}"], places=4)

    def test_other_commands_take_the_folder(self):
        words = (
            "generate",
            "é 3 is",
            "--raw",
            "--max-new-tokens",
            1,
            "--model",
            finished("lora")[0],
        )
        self.assertEqual(support.command_json(*words)["text"], "a")
        self.assert_refused("tuned at 4 bits, not 8", *words, "--bits", 8)

    @pytest.mark.slow
    def test_a_killed_run_resumes_to_the_same_weights(self):
        out = support.scratch(self)
        process = support.start(killed_while_saving_step_5, *arguments(out, *FLAGS["lora"]))
        self.addCleanup(process.kill)
        process.communicate()
        self.assertEqual(process.returncode, -signal.SIGKILL)
        self.check_it_resumes(out, "lora")

    @pytest.mark.slow
    def test_a_run_on_the_integers_resumes_to_the_same_weights(self):
        out = support.scratch(self)
        full_disk = mock.Mock(side_effect=OSError("no space left"))
        words = arguments(out, *FLAGS["briefly_full"])
        status, _, _ = stopped_while_saving_step_5(full_disk, *words)
        self.assertEqual(status, 1)
        self.check_it_resumes(out, "briefly_full")

    def check_it_resumes(self, out, kind):
        result = support.command_json(*arguments(out, *FLAGS[kind]))
        unbroken, wanted = finished(kind)
        self.assertEqual(result["resumed_from"], 4)
        for name in ("steps_done", "train_loss", "eval_loss_before", "eval_loss_after"):
            self.assertEqual(result[name], wanted[name])
        np.testing.assert_equal(
            *(safetensors.numpy.load_file(x / tuned.TUNED) for x in (out, unbroken))
        )

    def test_a_finished_run_is_reported_again_whatever_the_encoding(self):
        (out, result), file = finished("lora"), support.scratch(self) / "windows.jsonl"
        before = contents(out)
        for encoding in ("utf-8-sig", "utf-16"):
            file.write_bytes("\r\n\r\n".join(LINES).encode(encoding))
            again = support.command_json(*arguments(out, *FLAGS["lora"], train=file))
            self.assertEqual(again["eval_loss_after"], result["eval_loss_after"])
        self.assertEqual(contents(out), before)

    def test_it_overwrites_nothing(self):
        out, other = finished("lora")[0], support.scratch(self)
        before = contents(out)
        (other / "fewer.jsonl").write_text(LINES[0], "utf-8")
        self.assert_refused(
            "another run.* seed 0, not 1", *arguments(out, *FLAGS["lora"], "--seed", 1)
        )
        self.assert_refused(
            "another run.* train 10 ex",
            *arguments(out, *FLAGS["lora"], train=other / "fewer.jsonl"),
        )
        base = support.write_checkpoint(support.scratch(self), np.float16)
        self.assert_refused(
            "another run.* model ", *arguments(out, *FLAGS["lora"], "--model", base)
        )
        with filelock.FileLock(out / ".lock"):
            self.assert_refused("another process", *arguments(out, *FLAGS["lora"]))
        self.assertEqual(contents(out), before)
        self.assert_refused("not empty", *arguments(other))
        self.assertEqual([x.name for x in other.iterdir()], ["fewer.jsonl"])

    @pytest.mark.slow
    def test_a_finished_folder_is_checked_against_its_base_and_for_damage(self):
        out = shutil.copytree(finished("lora")[0], support.scratch(self) / "out")
        base = shutil.copytree(support.tiny_folder(), support.scratch(self) / "base")
        again, before = arguments(out, *FLAGS["lora"], "--model", base), contents(out)
        (base / "config.json").write_text(json.dumps(support.TINY | {"rope_theta": 5}))
        self.assert_refused("another run.* rope_theta 10000.0, not 5", *again)
        self.assertEqual(contents(out), before)
        (out / tuned.FROZEN).write_bytes(before[tuned.FROZEN][:-9])
        self.assert_refused("frozen.safetensors is truncated", *arguments(out, *FLAGS["lora"]))

    def test_export(self):
        out = support.scratch(self)
        status, said, _ = support.command("export", "--model", finished("lora")[0], "--out", out)
        self.assertEqual((status, "4-bit weights" in said), (0, True))
        self.assertTrue(
            (out / "adapter_config.json").exists() and (out / "base/tokenizer.json").exists()
        )

    def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(self):
        out = support.scratch(self)
        words = arguments(out, "--lr", 1e30, "--batch-size", 4, "--save-every", 1)
        self.assert_refused("loss is nan after step 1.* keeps the weights of step 0", *words)
        self.assertEqual(tuned.notes(out / tuned.TUNED)["steps_done"], 0)
        with self.assertWarnsRegex(UserWarning, "only 0 of its run's 300 steps"):
            model = Llama.from_pretrained(out)
        self.assertFalse(model.layers.self_attn.query.lora_b[...].any())

    @pytest.mark.slow
    def test_a_tuned_model_is_tuned_further_and_keeps_its_overrides(self):
        (first, result), out = finished("full"), support.scratch(self)
        more = ("--model", first, "--steps", 1, "--batch-size", 4)
        overrides = ("--config-overrides", '{"max_position_embeddings": 9000}')
        further = support.command_json(*arguments(out, *more, *overrides))
        self.assertAlmostEqual(further["eval_loss_before"], result["eval_loss_after"], places=4)
        self.assertEqual(Llama.from_pretrained(out).config.max_position_embeddings, 9000)

    @parameterized.parameters(
        ('{"prompt": "a"}', "line 2 needs a string 'completion'"),
        ('{"prompt": null, "completion": "a"}', "needs a string 'prompt'; it has null"),
        ('{"prompt": "a", "completion": ""}', "line 2: the completion is empty"),
        ('{"prompt": "", "completion": "a"}', "line 2: the prompt is empty"),
        ('{"prompt": "a", "completion": "a", "choices": "ab"}', "line 2: choices must be a list"),
        ('{"prompt": "a", "completion": "a", "choices": ["b", "c"]}', "'a' is not among"),
        ('{"prompt": "a", "completion": "a", "choices": ["a", "a"]}', "two or more different"),
        (json.dumps({"prompt": "a" * 5000, "completion": "a"}), "line 2: 5,000 tokens are more"),
    )
    def test_a_bad_record_is_named_before_anything_is_written(self, line, message):
        folder = support.scratch(self)
        (folder / "bad.jsonl").write_text(f"{LINES[0]}\n{line}", "utf-8")
        self.assert_refused(message, *arguments(folder / "out", train=folder / "bad.jsonl"))
        self.assertFalse((folder / "out").exists())


class FormatTest(absltest.TestCase):
    def test_a_folder_of_version_1_gives_its_logits(self):
        folder = support.DATA / "tuned_v1"
        (logits,) = Llama.from_pretrained(folder, attention=None)([[3, 1, 4, 1, 5]])
        wanted = json.loads((folder / "logits.json").read_text())
        np.testing.assert_allclose(logits[-1], wanted, atol=1e-4)

    def test_damage_and_later_versions_are_refused(self):
        folder = shutil.copytree(support.DATA / "tuned_v1", support.scratch(self) / "copy")
        file, version = folder / tuned.TUNED, {"anchor_jax_format": "1", "notes": "{}"}
        tensors = safetensors.numpy.load_file(file)
        lacking = {name: x for name, x in tensors.items() if name != "q_proj.lora_b"}
        for stored, metadata, message in (
            (tensors, {"anchor_jax_format": "3"}, "format version 3"),
            (lacking, version, "lacks tensor q_proj.lora_b"),
            (tensors | {"extra": np.ones(1)}, version, "unexpected tensors: .'extra"),
            (tensors | {"q_proj.lora_b": np.ones(1)}, version, "config.json needs"),
        ):
            safetensors.numpy.save_file(stored, file, metadata)
            with self.assertRaisesRegex(ValueError, message):
                Llama.from_pretrained(folder)
        file.write_bytes(file.read_bytes()[:-1])
        with self.assertRaisesRegex(ValueError, "truncated"):
            Llama.from_pretrained(folder)


if __name__ == "__main__":
    absltest.main()
