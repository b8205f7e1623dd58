"""The guided estimator: its taps, its guide and its step."""

import dataclasses
import functools
import json
import math
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors.numpy
from absl.testing import absltest, parameterized
from jax.sharding import AxisType

from anchor_jax import AnchorConfig
from anchor_jax.bench.measure import memory_of
from anchor_jax.models import Llama
from anchor_jax.models.calibration import made_for
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder import taps
from anchor_jax.models.decoder.forward import forward
from anchor_jax.models.decoder.taps import NO_ROW, tapped_pass
from anchor_jax.models.weights.checkpoint import projections
from anchor_jax.models.weights.tuned import TUNED
from anchor_jax.tuning import data, guide, guided, loop, merge, objective, split
from anchor_jax.tuning.settings import GUIDED, with_defaults
from tests import support
from tests.models.recompute_test import SMOLLM2_135M, abstract_parts
from tests.tuning.tune_test import stopped_while_saving_step_5

Array = jax.ShapeDtypeStruct
LABELS = ((10,), (11,))
FORKING_TWICE = ((7, 8, 1), (7, 8, 2), (9,))
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 32}


def started(folder=None, mesh=None, dtype="float32"):
    model = Llama.from_pretrained(folder or support.tiny_folder(), dtype, None, mesh=mesh)
    tuned, frozen = split(model)
    return guided.started(tuned, frozen, jax.random.key(0)), frozen


def labelled(labels=LABELS):
    """Eight random prompts, whose labels can only be learnt by heart."""
    prompts = support.random_tokens(8, 6).tolist()
    return [data.choosing(x, labels[n % len(labels)], labels) for n, x in enumerate(prompts)]


def after(steps, examples, tuned, frozen):
    *_, last = loop.steps(tuned, frozen, examples, dataclasses.replace(GUIDED, steps=steps))
    return last.tuned


def programs(config, dtype, rows, length):
    """A forward pass and a step, at 4 bits and for two labels, each with its abstract arguments."""
    frozen, tuned = abstract_parts(config, dtype, bits=4)
    batch = data.stacked([data.choosing([1] * length, LABELS[0], LABELS)] * rows, rows)
    tapped = guided.with_rows(batch, 1, np.random.RandomState(0))
    layers = config.num_hidden_layers - guided.first_tuned(frozen)
    bases = {
        guided.input_of(x): Array((layers, 256, tuned[f"{x}.lora_a"].shape[2]), np.float16)
        for x in projections(config)
    }
    step = jax.jit(functools.partial(guided.step, eps=GUIDED.eps, bits=4), donate_argnums=0)
    key, rate = Array((2,), np.uint32), Array((), np.float32)
    batch, tapped = jax.tree.map(lambda x: Array(x.shape, x.dtype), (batch, tapped))
    return {
        "forward": (jax.jit(objective.loss), tuned, frozen, batch),
        "step": (step, tuned, key, rate, frozen, bases, tapped),
    }


def moves_on_a_mesh():
    """The largest difference from one device's change of each adapter, over that change's size."""
    examples = labelled(FORKING_TWICE)
    wanted = jax.device_get(after(2, examples, *started()))
    kinds = (AxisType.Auto, AxisType.Auto, AxisType.Explicit)
    mesh = jax.make_mesh((2, 2, 2), ("data", "sequence", "model"), kinds)
    found = jax.device_get(after(2, examples, *started(mesh=mesh)))
    moved = [name for name in wanted if name.endswith("lora_a")]
    return float(max(abs(found[x] - wanted[x]).max() / abs(wanted[x][1]).max() for x in moved))


class TapsTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    @pytest.mark.slow
    def test_a_nudge_is_a_change_of_lora_a_at_its_row_alone(self, is_long):
        """A sequence of one token has only that row, so there the two are the same."""
        tuned, frozen = started()
        model = merge(tuned, frozen)
        tokens, counts = support.random_tokens(2, 8), np.array([1, 8], np.int32)
        rows = np.array([[0, NO_ROW], [NO_ROW, 5]], np.int32)
        random = np.random.default_rng(0)
        nudges = {
            x: random.normal(size=(2, 2, 2, 8)).astype("f") for x in projections(model.config)
        }
        with mock.patch.object(taps, "is_long", return_value=is_long):
            hidden, readings = jax.jit(lambda: tapped_pass(model, tokens, counts, rows, nudges))()

        for module, nudge in nudges.items():
            inputs = readings.inputs[guided.input_of(module)][:, 0, 0]  # [L, inputs]
            low = nudge[:, 0, 0] * readings.sizes[module][:, 0, :1]  # [L, rank]
            dual = inputs / (inputs**2).sum(1, keepdims=True) * math.sqrt(inputs.shape[1])
            tuned[f"{module}.lora_a"] += low[:, :, None] * dual[:, None]
        run = jax.jit(lambda model: forward(model, tokens, counts).hidden)
        plain, changed = run(model), run(merge(tuned, frozen))

        np.testing.assert_allclose(hidden[0, 0], changed[0, 0], atol=1e-4)
        np.testing.assert_allclose(hidden[1, :5], plain[1, :5], atol=1e-5)
        for place in ((0, 0), (1, 5), (1, 6)):
            self.assertGreater(abs(hidden[place] - plain[place]).max(), 0.01)

    @pytest.mark.slow
    def test_with_no_nudge_it_is_the_strictly_causal_sparse_pass(self):
        model = merge(*started())
        budgets = np.geomspace(4, 100, 16).reshape(2, 8)
        model.attention = made_for(model.config, budgets, AnchorConfig(step=1), 1024)
        tokens, counts = support.random_tokens(1, 1024), np.array([1000], np.int32)
        nudges = dict.fromkeys(projections(model.config), np.zeros((2, 1, 1, 8), np.float32))
        hidden, _ = jax.jit(tapped_pass)(model, tokens, counts, np.array([[999]]), nudges)
        run = jax.jit(lambda model: forward(model, tokens, counts).hidden[:, :1000])
        np.testing.assert_allclose(hidden[:, :1000], run(model), atol=1e-4)
        self.assertGreater(abs(hidden[:, :1000] - run(model.with_attention(None))).max(), 0.01)

    def test_only_forks_are_tapped(self):
        examples = [data.choosing([1, 2], x, FORKING_TWICE) for x in FORKING_TWICE[1:]]
        rows = guided.with_rows(data.stacked(examples, 3), 3, np.random.RandomState(0)).rows
        wanted = [[NO_ROW, 1, 3], [NO_ROW, NO_ROW, 1], [NO_ROW] * 3]
        np.testing.assert_array_equal(np.sort(rows), wanted)
        self.assertEqual(guided.rows_to_tap(examples), 2)


class GuideTest(absltest.TestCase):
    def test_a_novelty_is_the_change_that_moves_its_row_by_1_and_the_sample_least(self):
        random = np.random.default_rng(0)
        common = random.normal(size=(4, 256))
        rows = random.normal(size=(72, 4)) @ common + 0.3 * random.normal(size=(72, 256))
        sample, own = np.split(rows.astype("f"), [64])
        (basis,) = guide.guide_of([{"x": sample[None, :32]}, {"x": sample[None, 32:]}])["x"]

        ridge = 0.3 * np.median((sample**2).sum(1))
        wanted = np.linalg.solve(sample.T @ sample + ridge * np.eye(256), own.T).T
        wanted /= (wanted * own).sum(1, keepdims=True)
        np.testing.assert_allclose(guide.novelties(basis, own), wanted, atol=0.02 * wanted.std())
        np.testing.assert_array_equal(guide.novelties(basis, 0 * own), 0)


class StepTest(parameterized.TestCase):
    def test_starting_changes_no_output_and_keeps_what_was_learnt(self):
        tuned, frozen = started()
        self.assertFalse(tuned["q_proj.lora_a"][1].any() or tuned["q_proj.lora_b"][0].any())
        self.assertTrue(tuned["q_proj.lora_a"][0].all() and tuned["q_proj.lora_b"][1].all())
        learnt = jax.tree.map(lambda x: x + 1, tuned)
        again = guided.started(learnt, frozen, jax.random.key(1))
        np.testing.assert_equal(*jax.device_get((again, learnt)))

    @parameterized.named_parameters(
        ("experts", EXPERTS, "float32", LABELS),
        ("long_labels_in_16_bits", {}, "bfloat16", FORKING_TWICE),
    )
    @pytest.mark.slow
    def test_it_learns(self, changes, dtype, labels):
        folder = support.write_checkpoint(support.scratch(self), **changes)
        tuned, frozen = started(folder, dtype=dtype)
        examples = labelled(labels)
        self.assertLess(objective.evaluate(merge(tuned, frozen), examples, 8).accuracy, 0.8)
        tuned = after(300, examples, tuned, frozen)
        self.assertEqual(objective.evaluate(merge(tuned, frozen), examples, 8).accuracy, 1)

    @pytest.mark.slow
    def test_it_takes_about_the_memory_of_a_forward_pass(self):
        """At the shape of a batch of SST-2, whose few activations leave the least room."""
        both = programs(LlamaConfig.from_dict(SMOLLM2_135M), np.float32, 8, 16).values()
        forward_pass, step = (memory_of(f.lower(*x).compile())["peak_bytes"] for f, *x in both)
        self.assertLessEqual(step, 1.2 * forward_pass)

    @pytest.mark.slow
    def test_a_mesh_takes_the_steps_of_one_device(self):
        error, _ = support.finish(support.start(moves_on_a_mesh, JAX_NUM_CPU_DEVICES="8"))
        self.assertLess(error, 0.01)


class CommandTest(parameterized.TestCase):
    @parameterized.parameters(
        ({}, True, "guided", 0.05),
        ({"full": False, "free_stripes": False}, True, "guided", 0.05),
        ({}, False, "paper", 0.002),
        ({"estimator": "paper"}, True, "paper", 0.002),
        ({"queries": 2}, True, "paper", 0.002),
        ({"full": True}, True, "paper", 0.001),
    )
    def test_the_default_suits_the_records_and_the_flags(self, given, has_choices, estimator, eps):
        settings = with_defaults(given, 2, has_choices)
        self.assertEqual((settings.estimator, settings.eps), (estimator, eps))

    def words(self, *more):
        home = support.scratch(self)
        lines = [
            json.dumps({"prompt": f"{n} is", "completion": "ab"[n % 2]}) for n in range(10, 26)
        ]
        (home / "train").write_text("\n".join(lines))
        files = ("--model", support.tiny_folder(), "--train", home / "train", "--out", home / "out")
        return home / "out" / TUNED, [str(x) for x in ("tune", *files, "--steps", 8, *more)]

    @parameterized.parameters(
        ("--no-labels", "needs completions that are labels"),
        ("--queries=2", "--queries does not go with --estimator guided"),
        ("--method=backprop", "--estimator does not go with --method backprop"),
    )
    def test_it_is_refused_where_it_cannot_run(self, flag, message):
        status, _, err = support.command(*self.words("--estimator=guided", flag)[1])
        self.assertEqual(status, 1)
        self.assertIn(message, err)

    @pytest.mark.slow
    def test_a_stopped_run_resumes_to_the_same_weights(self):
        (unbroken, words), (stopped, same) = self.words(), self.words()
        self.assertEqual(support.command_json(*words)["settings"]["estimator"], "guided")
        stopped_while_saving_step_5(mock.Mock(side_effect=OSError("no space left")), *same)
        self.assertEqual(support.command_json(*same)["resumed_from"], 4)
        np.testing.assert_equal(*map(safetensors.numpy.load_file, (stopped, unbroken)))

    @pytest.mark.slow
    def test_a_loss_that_is_not_finite_keeps_the_last_checkpoint(self):
        _, words = self.words("--lr", 1e37, "--save-every", 1)
        self.assertRegex(support.command(*words)[2], "is nan after step 1.* weights of step 0")


if __name__ == "__main__":
    absltest.main()
