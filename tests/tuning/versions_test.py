"""Runs that began in each version of the folder.

A release of that version wrote each `tuned_v*_unfinished`: `run` is its folder halfway, and
`finished.safetensors` its last checkpoint. Both have the base and the data of the first.
"""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from absl.testing import absltest, parameterized

from anchor_jax.models import Llama
from anchor_jax.models.weights import tuned
from tests import support

STORED = support.DATA / "tuned_v1_unfinished"
FINISHED = STORED / "finished.safetensors"


def assert_ends_alike(stored, out):
    files = (stored / "run" / tuned.TUNED, out / tuned.TUNED, stored / "finished.safetensors")
    before, found, wanted = map(safetensors.numpy.load_file, files)
    assert found.keys() == wanted.keys()
    for name, x in wanted.items():
        assert np.linalg.norm(found[name] - x) < 0.02 * np.linalg.norm(x - before[name]), name


class Version1Test(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.out = shutil.copytree(STORED / "run", support.scratch(self) / "run")
        files = ("--model", STORED / "base", "--train", STORED / "train.jsonl", "--out", self.out)
        self.words = ("tune", *files, "--steps", 6)

    @pytest.mark.slow
    def test_an_unfinished_run_ends_where_its_own_release_did(self):
        """Its completions are two labels, which that release did not look for."""
        with self.assertWarnsRegex(tuned.UnfinishedWarning, "only 3 of its run's 6 steps"):
            Llama.from_pretrained(self.out)
        result = support.command_json(*self.words)
        self.assertEqual(result["resumed_from"], 3)
        self.assertAlmostEqual(result["train_loss"], tuned.notes(FINISHED)["train_loss"], places=4)
        assert_ends_alike(STORED, self.out)
        self.assertEqual(json.loads((self.out / "run.json").read_text())["format"], 1)
        self.assertEqual(support.command_json(*self.words)["resumed_from"], 6)

    def test_a_finished_run_is_reported_and_left_as_it_is(self):
        shutil.copy(FINISHED, self.out / tuned.TUNED)
        result = support.command_json(*self.words)
        self.assertEqual((result["resumed_from"], result["eval_accuracy_after"]), (6, None))
        self.assertEqual(result["train_loss"], tuned.notes(FINISHED)["train_loss"])
        self.assertEqual((self.out / tuned.TUNED).read_bytes(), FINISHED.read_bytes())

    @parameterized.parameters(
        ("--method=backprop", "which has method quzo, not backprop. Repeat"),
        ("--lr=0.5", "which has lr 0.01, not 0.5. Repeat"),
    )
    def test_it_goes_on_under_no_other_settings(self, flag, message):
        status, _, err = support.command(*self.words, flag)
        self.assertEqual(status, 1)
        self.assertIn(message, err)


class Version2Test(absltest.TestCase):
    @pytest.mark.slow
    def test_a_run_resumes_with_its_optimizer_s_state_and_its_labels(self):
        stored = support.DATA / "tuned_v2_unfinished"
        out = shutil.copytree(stored / "run", support.scratch(self) / "run")
        files = ("--model", STORED / "base", "--train", STORED / "train.jsonl", "--out", out)
        result = support.command_json("tune", *files, "--method", "backprop", "--steps", 8)
        self.assertEqual((result["resumed_from"], result["labels"]), (4, ["a", "b"]))
        assert_ends_alike(stored, out)
        self.assertEqual(support.command_json("generate", "--model", out, "1")["reason"], "label")


if __name__ == "__main__":
    absltest.main()
