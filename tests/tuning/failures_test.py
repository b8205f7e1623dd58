"""What stops a run says why, and leaves a checkpoint from which the same command goes on."""

import errno
import itertools
import json
import os
import resource
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax.models import Llama
from anchor_jax.models.weights import tuned
from anchor_jax.tuning import backprop, folder
from tests import support
from tests.tuning.backprop_test import arguments, finished, tensors_of


def failing(function, number, fail):
    """`function`, but its call of that `number`, from 1, goes through `fail`."""
    calls = itertools.count(1)

    def call(*arguments):
        result = function(*arguments)
        return fail(result) if next(calls) == number else result

    return call


def no_space(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class FailuresTest(parameterized.TestCase):
    def assert_stops(self, message, *words):
        status, out, err = support.command(*words)
        self.assertEqual((status, out), (1, ""))
        self.assertRegex(err, message)

    def assert_goes_on(self, out, step):
        self.assertEqual(support.command_json(*arguments(out))["resumed_from"], step)
        np.testing.assert_equal(tensors_of(out), tensors_of(finished()[0]))
        self.assertCountEqual(os.listdir(out), os.listdir(finished()[0]))

    @parameterized.parameters(
        ('{"text": ""}', "line 2: the text is empty"),
        ('{"text": ["a"]}', "line 2 needs a string 'text'"),
        ('{"text": "\\ud800"}', "line 2: text is not valid Unicode"),
        ('{"text": "a", "prompt": "b"}', "line 2 has both 'text' and 'prompt'"),
        ('{"content": "a"}', "line 2 needs 'prompt' and 'completion', or 'text'"),
        ('{"text": "a', "line 2 is not valid JSON"),
        (json.dumps({"prompt": "a" * 64, "completion": "b"}), "line 2: it has 65 .* --row-length"),
    )
    def test_a_bad_record_is_named_before_anything_is_written(self, line, message):
        home = support.scratch(self)
        (home / "bad.jsonl").write_text(f'{{"text": "good"}}\n{line}')
        for method in ("backprop", "quzo"):
            words = arguments(home / "out", "--method", method, train=home / "bad.jsonl")
            self.assert_stops(f"bad.jsonl, {message}", *words)
        self.assertFalse((home / "out").exists())

    @parameterized.parameters("backprop", "quzo")
    @pytest.mark.slow
    def test_a_full_disk_at_each_write(self, method):
        """Each try gets one write further, in the folder that the try before it left."""
        out, unbroken = support.scratch(self), support.scratch(self)
        flags = ("--method", method, "--steps=3", "--save-every=1")
        # Until the first checkpoint a try starts over, and then it goes on from the last.
        tries = [*((number, None) for number in range(1, 8)), (8, 0), (2, 1), (2, 2)]
        for number, step in tries:
            left = "has no checkpoint yet" if step is None else f"keeps step {step}"
            with mock.patch.object(os, "fsync", failing(os.fsync, number, no_space)):
                message = rf"error: {out}/\S+: No space left on device. {out} {left}"
                self.assert_stops(message, *arguments(out, *flags))
            self.assertEqual((folder.last_notes(out) or {}).get("steps_done"), step)
        self.assertEqual(support.command_json(*arguments(out, *flags))["resumed_from"], 2)
        support.command_json(*arguments(unbroken, *flags))
        np.testing.assert_equal(tensors_of(out), tensors_of(unbroken))
        self.assertCountEqual(os.listdir(out), os.listdir(unbroken))

    @pytest.mark.slow
    def test_a_real_limit_on_a_files_size(self):
        """The write stops halfway, inside safetensors."""
        out = support.scratch(self)
        with mock.patch.object(backprop, "_update", side_effect=KeyboardInterrupt):
            support.command(*arguments(out))
        whole = (out / tuned.TUNED).read_bytes()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        finished()  # So that nothing is compiled under the limit.
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, limits[1]))
            self.assert_stops("tuned.safetensors.*File too large.* keeps step 0", *arguments(out))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        self.assertEqual((out / tuned.TUNED).read_bytes(), whole)
        self.assert_goes_on(out, 0)

    @parameterized.parameters((0, "loss"), (1, "gradient"))
    @pytest.mark.slow
    def test_a_step_that_is_not_finite_changes_nothing(self, part, name):
        def spoilt(result):
            result = list(result)
            result[part] = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), result[part])
            return tuple(result)

        out = support.scratch(self)
        # The first call is the trial before tuning.
        with mock.patch.object(backprop, "_gradient", failing(backprop._gradient, 31, spoilt)):
            message = f"the {name} is nan in step 30. .* keeps the weights of step 25"
            self.assert_stops(message, *arguments(out))
        self.assert_goes_on(out, 25)

    @pytest.mark.slow
    def test_a_checkpoint_without_its_state_does_not_resume(self):
        out = shutil.copytree(finished()[0], support.scratch(self) / "out")
        tuned.write(out / tuned.TUNED, tensors_of(out), {"steps": 40, "steps_done": 25}, {})
        self.assert_stops("lacks tensor optimizer.mean.* cannot resume", *arguments(out))

    @pytest.mark.slow
    def test_weights_that_diverge_are_not_saved(self):
        out = support.scratch(self)
        words = arguments(out, "--lr=1e30", "--save-every=1")
        self.assert_stops("loss is nan after step 1.* keeps the weights of step 0.* --lr", *words)
        with self.assertWarnsRegex(UserWarning, "only 0 of its run's 40 steps"):
            self.assertFalse(Llama.from_pretrained(out).layers.self_attn.query.lora_b[...].any())

    @pytest.mark.slow
    def test_a_model_that_is_not_finite_leaves_the_folder_free(self):
        base = shutil.copytree(support.tiny_folder(), support.scratch(self) / "base")
        with (base / "model.safetensors").open("r+b") as file:
            file.seek(-4, os.SEEK_END)  # The last norm's last weight.
            file.write(np.float32(np.nan).tobytes())
        out = support.scratch(self)
        for method in ("backprop", "quzo"):
            words = arguments(out, "--model", base, "--method", method)
            self.assert_stops("loss is nan before tuning", *words)
        self.assertEqual(os.listdir(out), [".lock"])


if __name__ == "__main__":
    absltest.main()
