"""A calibration's file, what a model does with one, and the dense end of a prompt."""

import dataclasses
import functools
import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig, KVCache, anchor_attention
from anchor_jax.evaluation import calibrate
from anchor_jax.evaluation.fidelity import whole_prefill
from anchor_jax.models import Calibration, Llama, generate
from anchor_jax.models.calibration import config_of
from anchor_jax.models.decoder.forward import forward, logits_of
from anchor_jax.models.decoder.strategy import Strategy
from anchor_jax.op.sparse import select
from anchor_jax.selection.config import by_budget
from tests import support

PATH = support.DATA / "calibration_v1.json"
PLAN, BUDGET = Calibration.load(PATH), AnchorConfig(budget=0.9, step=1, probes=0)
TOKENS = support.random_tokens(1, 800)
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-4)


@functools.cache
def tiny(attention=PLAN):
    return Llama.from_pretrained(support.tiny_folder(), "float32", attention)


@jax.jit
def with_rows_replaced(model, config, budgets, is_dense):
    def attend(query, key, value, mask, budgets):
        stripes = select(query, key, mask, config, budgets, lookahead=True)
        dense = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        sparse = anchor_attention(query, key, value, stripes=stripes)
        return jnp.where(is_dense[:, None, None], dense, sparse), stripes.mask().sum(-1)

    strategy = Strategy(attend, budgets[:, None])
    hidden, _, kept = forward(model, TOKENS, np.int32([TOKENS.size]), strategy=strategy)
    return logits_of(model, hidden), kept


@functools.cache
def by_hand(setting, dense_rows):
    """The logits, and each head's density, from the op with its last rows replaced."""
    length = TOKENS.shape[1]
    is_dense = np.arange(length) >= length - dense_rows
    budgets = setting.budgets if isinstance(setting, Calibration) else setting.budget
    config = by_budget(config_of(setting))
    logits, kept = with_rows_replaced(
        tiny(), config, np.full((2, 8), budgets, np.float32), is_dense
    )
    groups = np.arange(length) // 128
    dropped = np.maximum(128 * groups - 256, 0) - np.asarray(kept)[:, 0][..., groups]
    missing = dropped[..., ~is_dense].sum(-1)
    return np.asarray(logits), 1 - missing / (length * (length + 1) / 2)


def on_a_mesh():
    mesh = jax.make_mesh((2, 2), ("sequence", "model"))
    model = Llama.from_pretrained(support.tiny_folder(), "float32", PLAN, mesh=mesh)
    plan = calibrate(model, support.random_tokens(1024), density=0.95)
    done = whole_prefill(model, TOKENS[0])
    return np.asarray(done.logits).tolist(), np.asarray(done.density).tolist(), plan.budgets


class FileTest(parameterized.TestCase):
    def test_version_1_opens_whole_and_is_saved_as_version_2(self):
        old = json.loads(PATH.read_text())
        PLAN.save(path := support.scratch(self) / "plan.json")
        del old["summaries"]
        self.assertEqual(json.loads(path.read_text()), old | {"version": 2})
        self.assertEqual(Calibration.load(path), PLAN)

    def test_a_changed_plan_is_still_one_of_budgets(self):
        changed = dataclasses.replace(PLAN, config=AnchorConfig(theta=9, step=1))
        self.assertEqual(changed, PLAN)
        with self.assertRaisesRegex(ValueError, "budgets must be 2 x 8"):
            dataclasses.replace(PLAN, budgets=PLAN.budgets[0])

    @parameterized.parameters("utf-8-sig", "utf-16")
    def test_as_an_editor_saves_it(self, encoding):
        path = support.scratch(self) / "plan.json"
        path.write_text(PATH.read_text().replace("2.0,", "2,"), encoding, newline="\r\n")
        self.assertEqual(Calibration.load(path), PLAN)

    @parameterized.parameters(
        ({"format": "other"}, "is not a calibration"),
        ({"version": 3}, "version 3.*upgrade"),
        ({"tokens": "8k"}, "tokens must be a positive integer"),
        ({"model": []}, "num_hidden_layers must be"),
        ({"step": 0}, "step must be"),
        ({"version": 2}, "unknown fields.*summaries"),
        ({"budget": 0.1}, "unknown fields.*budget"),
        ({"budgets": [[1] * 8]}, "each of 2 layers"),
        ({"budgets": [[1] * 8, [1] * 7]}, "layer 1 of budgets"),
        ({"budgets": [[np.nan] * 8] * 2}, "layer 0 of budgets"),
        ({"budgets": [[0] * 8] * 2}, "above 0"),
        ({"budgets": [["1"] * 8] * 2}, "layer 0 of budgets"),
        (PATH.read_text()[:200], "not valid JSON"),
        ("[" * 20000, "nested over 100 deep"),
        (2**20, "over 1 MiB"),
    )
    def test_a_bad_file_is_named(self, change, message):
        path = support.scratch(self) / "plan.json"
        if isinstance(change, dict):
            change = json.dumps(json.loads(PATH.read_text()) | change)
        path.write_text(" " * (change + 1) if isinstance(change, int) else change)
        with self.assertRaisesRegex(ValueError, f"plan.json.*{message}"):
            Calibration.load(path)


class ModelTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_each_head_takes_its_own_budget(self):
        self.assertIs(tiny().attention, PLAN)
        assert_close(tiny()(TOKENS, lookahead=True), by_hand(PLAN, 0)[0])
        self.assertIsNone(tiny().with_attention(None).attention)
        self.assertEqual(tiny().with_attention(BUDGET).attention, BUDGET)

    @parameterized.named_parameters(("calibration", PLAN), ("budget", BUDGET))
    @pytest.mark.slow
    def test_a_prompts_last_block_is_dense_and_is_counted(self, setting):
        logits, density = by_hand(setting, 128)
        self.assertGreater(np.abs(logits - by_hand(setting, 0)[0])[0, -1].max(), 0.01)
        done = whole_prefill(tiny(setting), TOKENS[0])
        assert_close(done.logits, logits[0, -1])
        np.testing.assert_allclose(done.density, density, atol=1e-5)
        # The last block of 800 tokens lies in two of these chunks.
        assert_close(tiny(setting).prefill(TOKENS, chunk_size=256)[0], logits[:, -1])

    @pytest.mark.slow
    def test_a_short_continuation_is_dense_also_beside_a_long_one(self):
        tokens = TOKENS.repeat(2, 0)
        _, prefix = tiny(None).prefill(tokens[:, :600])
        want = tiny(None)(TOKENS)[0, 649]
        assert_close(tiny().prefill(tokens[:, 600:650], cache=prefix.copy())[0][0], want)
        mask = np.arange(200) < [[50], [200]]
        assert_close(tiny().prefill(tokens[:, 600:], mask, cache=prefix)[0][0], want)

    def test_a_cache_that_a_plan_of_version_1_made_opens_with_that_plan_alone(self):
        path = support.DATA / "cache_v1_calibrated.safetensors"
        got = tiny().prefill([[4]], cache=KVCache.load(path, tiny()))[0]
        assert_close(got, tiny().prefill([[1, 2, 3, 4]])[0])
        with self.assertRaisesRegex(ValueError, "differs in its attention"):
            KVCache.load(path, tiny(BUDGET))

    @pytest.mark.slow
    def test_on_a_mesh(self):
        process = support.start(on_a_mesh, JAX_NUM_CPU_DEVICES="4")
        (logits, density, budgets), _ = support.finish(process)
        assert_close(logits, by_hand(PLAN, 128)[0][0, -1])
        np.testing.assert_allclose(density, by_hand(PLAN, 128)[1], atol=1e-5)
        self.assertEqual(np.shape(budgets), (2, 8))

    def test_another_shape_is_refused(self):
        other = support.write_checkpoint(support.scratch(self), num_key_value_heads=2)
        with self.assertRaisesRegex(ValueError, "num_key_value_heads is 4, not 2"):
            Llama.from_pretrained(other, attention=PLAN)
        with self.assertRaisesRegex(ValueError, "another shape"):
            Llama.from_pretrained(other).with_attention(PLAN)

    def test_a_longer_prompt_gets_a_warning_and_a_longer_answer_does_not(self):
        model = tiny().with_attention(dataclasses.replace(PLAN, tokens=30))
        with warnings.catch_warnings(action="error"):
            generate(model, TOKENS[:, :30], max_new_tokens=3)
        with self.assertWarnsRegex(UserWarning, "longer than the 30 tokens"):
            model.prefill(TOKENS[:, :31])


if __name__ == "__main__":
    absltest.main()
