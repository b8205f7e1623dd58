"""Runs that began in version 1 of the folder.

The last release of that version wrote `tuned_v1_unfinished`, with `--steps 6 --save-every 3`: `run`
is its folder after step 3, and `finished.safetensors` its last checkpoint.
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

        files = (STORED / "run" / tuned.TUNED, self.out / tuned.TUNED, FINISHED)
        before, found, wanted = map(safetensors.numpy.load_file, files)
        self.assertCountEqual(found, wanted)
        for name, x in wanted.items():
            moved = np.linalg.norm(x - before[name])
            self.assertLess(np.linalg.norm(found[name] - x), 0.02 * moved, name)
        self.assertEqual(json.loads((self.out / "run.json").read_text())["format"], 1)
        self.assertEqual(support.command_json(*self.words)["resumed_from"], 6)

    def test_a_finished_run_is_reported_and_left_as_it_is(self):
        shutil.copy(FINISHED, self.out / tuned.TUNED)
        result = support.command_json(*self.words)
        self.assertEqual(result["resumed_from"], 6)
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


if __name__ == "__main__":
    absltest.main()
