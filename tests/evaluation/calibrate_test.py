"""Making a calibration, and using one in the commands. The model is tiny and random."""

import dataclasses
import functools
import json
import os
from unittest import mock

import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig
from anchor_jax.evaluation import calibrate, fidelity, texts
from anchor_jax.models import Calibration, Llama, Tokenizer
from tests import support

PLAN = support.DATA / "calibration_v1.json"
FIT, OTHER = support.random_tokens(2, 1024)


@functools.cache
def uneven():
    """Nothing that its first four heads attend to reaches the predictions."""
    model = Llama.from_pretrained(support.tiny_folder(), "float32", AnchorConfig(step=1))
    out = model.layers.self_attn.out.weight
    out[...] = out[...].at[..., :32].set(0)
    return model


def measured(plan, tokens, budget=None):
    """The density and the KL. The budgets are traced, as in `calibrate`, to share its compile."""
    budgets = np.full(np.shape(plan.budgets), budget or plan.budgets, np.float32)
    hidden, density = fidelity.whole_prefill(uneven().with_attention(plan.config), tokens, budgets)[
        :2
    ]
    dense = fidelity.whole_prefill(uneven().with_attention(None), tokens)[0]
    return float(density.mean()), fidelity.compare(uneven(), tokens, hidden, dense)["kl"]


class CalibrateTest(absltest.TestCase):
    @pytest.mark.slow
    def test_the_keys_go_to_the_heads_that_matter(self):
        plan = calibrate(uneven(), FIT, density=0.96)
        budgets = np.array(plan.budgets)
        self.assertGreater(np.log(budgets[:, :4]).mean(), np.log(budgets[:, 4:]).mean())
        self.assertAlmostEqual(measured(plan, FIT)[0], 0.96, delta=0.01)
        density, kl = measured(plan, OTHER)
        # Not even the sparsest single budget that keeps more does as well.
        tries = (measured(plan, OTHER, x) for x in np.geomspace(4, 1e-3, 40))
        self.assertLess(kl, next(kl for found, kl in tries if found >= density))

    @pytest.mark.slow
    def test_a_kl_is_met_on_both_texts(self):
        plan = calibrate(uneven(), FIT, max_kl=1e-4, held_out=OTHER)
        kls = [measured(plan, tokens)[1] for tokens in (FIT, OTHER)]
        self.assertBetween(max(kls), 3e-5, 1e-4)


class CommandTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = support.scratch(self)
        self.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=str(self.folder)))
        self.model = ("--model", support.tiny_folder(), "--dtype=float32")

    @pytest.mark.slow
    def test_a_plan_gives_prefill_what_calibrate_reported(self):
        out, text = self.folder / "plan.json", self.folder / "text.txt"
        text.write_text(texts.read(None).content[:3000])
        flags = ("--file", text, "--tokens=1024", "--step=1", "--density=0.95", "--out", out)
        found = support.command_json("calibrate", *self.model, *flags)
        self.assertEqual(Calibration.load(out).tokens, 1024)
        self.assertNotEqual(found["fitted"]["kl"], found["held_out"]["kl"])
        got = support.command_json(
            "prefill", text, "--tokens=1024", *self.model, "--calibration", out
        )
        self.assertAlmostEqual(got["density"], found["fitted"]["density"], delta=1e-5)
        self.assertAlmostEqual(got["kl"] / found["fitted"]["kl"], 1, delta=0.01)

    def test_held_out_text_is_never_the_fitted(self):
        tokenizer, content = Tokenizer.from_pretrained(support.tiny_folder()), "a" * 50 + "b" * 60
        parts = functools.partial(
            texts.two_parts, texts.Text(content, "x"), tokenizer, uneven().config
        )
        self.assertEqual([tokenizer.decode(x) for x in parts(50)[:2]], ["a" * 50, "b" * 50])
        self.assertEndsWith(texts.read(None).content, tokenizer.decode(parts(None)[1]))

    def plan_of_100_tokens(self, name, budgets=slice(None)):
        plan = Calibration.load(PLAN)
        dataclasses.replace(plan, budgets=plan.budgets[budgets], tokens=100).save(
            self.folder / name
        )
        return self.folder / name

    def warned(self, *command):
        status, _, err = support.command(*command, *self.model)
        self.assertEqual(status, 0, err)
        self.assertIn("Warning: this prompt is longer than the 100 tokens", err)
        return err

    @parameterized.parameters(
        ("generate", "--raw", "--max-new-tokens=2", "x" * 128),
        ("eval", "--tasks=fidelity", "--tokens=128"),
        ("bench", "--tokens=128", "--repeats=1"),
    )
    @pytest.mark.slow
    def test_the_commands_take_a_plan_and_warn_past_its_length(self, *command):
        self.warned(*command, "--calibration", self.plan_of_100_tokens("plan.json"))

    @pytest.mark.slow
    def test_plans_share_no_saved_answers(self):
        flags = ("eval", "--tasks=needle", "--cases=1", "--tokens=250", "--calibration")
        self.warned(*flags, self.plan_of_100_tokens("plan.json"))
        other = self.plan_of_100_tokens("other.json", slice(None, None, -1))
        self.assertIn("Reused 1 saved", self.warned(*flags, other))  # The dense one.

    @parameterized.parameters(
        (("calibrate", "--density=0.1"), r"must be above 0\.\d+"),
        (("calibrate", "--density=1.5"), "at most 1"),
        (("calibrate", "--density=0.9", "--tokens=600"), "at least 1,024 tokens"),
        (("calibrate", "--density=0.9", "--out=/no/such/plan.json"), "folder that can be written"),
        (("prefill", "--calibration", PLAN, "--step=4"), "--step does not go with --calibration"),
        (("prefill", "--calibration", "missing.json"), "missing.json: No such file"),
        (("eval", "--calibration", PLAN, "--max-kl=0.1"), "calibrate --max-kl"),
        (("bench", "--calibration", PLAN, "--density=0.5"), "no --density"),
    )
    def test_a_mistake_is_named_before_the_weights_load(self, command, message):
        out = ("--out", self.folder / "plan.json") * (command[0] == "calibrate")
        status, _, err = support.command(command[0], *out, *command[1:], *self.model)
        self.assertEqual(status, 1)
        self.assertRegex(err, message)
        self.assertNotIn("Loading the weights", err)

    def test_tune_knows_a_plan_by_its_content(self):
        plan, path, data = Calibration.load(PLAN), self.folder / "p.json", self.folder / "d.jsonl"
        data.write_text('{"prompt": "a", "completion": "b"}')
        flags = ("tune", *self.model, "--train", data, "--out", self.folder / "out", "--steps=1")
        support.command_json(*flags, "--calibration", PLAN)
        plan.save(path)
        self.assertEqual(support.command_json(*flags, "--calibration", path)["resumed_from"], 1)
        dataclasses.replace(plan, budgets=plan.budgets[::-1]).save(path)
        status, _, err = support.command(*flags, "--calibration", path)
        self.assertEqual(status, 1)
        self.assertIn("attention", err)

    @pytest.mark.slow
    def test_a_run_that_version_1_started_with_summaries_resumes(self):
        data = self.folder / "d.jsonl"
        data.write_text('{"prompt": "a", "completion": "b"}')
        for name, flags, recorded in (
            ("plan", ("--calibration", PLAN), "calibration 036d9df88ab69b6f"),
            ("theta", ("--theta=9",), "--rule variance --theta 9 --step 4 --summaries"),
        ):
            out = self.folder / name
            command = ("tune", *self.model, "--train", data, "--out", out, "--steps=1", *flags)
            support.command_json(*command)
            record = json.loads((out / "run.json").read_text())
            record["format"] = 1
            record["run"]["attention"] = recorded
            (out / "run.json").write_text(json.dumps(record))
            self.assertEqual(support.command_json(*command)["resumed_from"], 1)


if __name__ == "__main__":
    absltest.main()
