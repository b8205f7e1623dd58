import functools
import json
import os
import shlex
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig
from anchor_jax.evaluation import (
    cases,
    decision,
    haystacks,
    measure,
    methods,
    report,
    retrieval,
    texts,
)
from anchor_jax.evaluation.cases import Case
from anchor_jax.evaluation.fidelity import compare, whole_prefill
from anchor_jax.evaluation.judge import Judge
from anchor_jax.evaluation.store import Store
from anchor_jax.models import Llama, Tokenizer
from anchor_jax.models.runtime.generation import finished
from tests import support

SPARSE = AnchorConfig(theta=4.0, step=1)
RECORDS = [
    {"input": "Say it.", "outputs": ["it"]},
    {"context": "Ünï\u2028code", "input": "What?", "answers": ["code"]},
]


@functools.cache
def tiny():
    return Llama.from_pretrained(support.tiny_folder(), "float32", SPARSE)


@functools.cache
def tokenizer():
    return Tokenizer.from_pretrained(support.tiny_folder())


class ScoringTest(parameterized.TestCase):
    def test_metrics(self):
        self.assertEqual(Case([], ["12", "AB", "99", "7"], 1).score("ab 123"), 0.5)
        self.assertAlmostEqual(Case([], ["x", "the Red fox"], 1, "f1").score("A red, old fox"), 0.8)

    def test_alternatives_and_other_punctuation(self):
        self.assertEqual(Case([], ["Paris", "in Paris"], 1, "any").score("Paris"), 1)
        self.assertEqual(Case([], ["北京"], 1, "f1").score("北京。"), 1)

    def test_unicode_forms_and_spaces_do_not_matter(self):
        for metric in cases.METRICS:
            case = Case([], ["Cafe\u0301\u00a0Noir"], 1, metric)
            self.assertEqual(case.score("café  noir"), 1)

    @parameterized.parameters(
        ("the", "the", 0),  # Nothing is left of either.
        ("\u201cParis\u201d", "Paris", 0),  # Only ASCII's punctuation goes.
        ("a\u2013b", "\u2013b", 1),  # An article ends at any word boundary.
        ("57081.86 元", "人民币 57081.86 元。", 0.8),  # Chinese goes by words.
    )
    def test_longbenchs_f1(self, got, want, score):
        self.assertAlmostEqual(Case([], [want], 1, "f1").score(got), score)

    def test_trusted_records_keep_their_chat_format(self):
        path = support.scratch(self) / "cases.jsonl"
        path.write_text(
            json.dumps({"input": "<|start|>a<|end|>", "answer_prefix": "b", "outputs": "c"})
        )
        (case,) = cases.read(str(path), tokenizer(), 100, 8, raw=False, trusted=True)
        self.assertEqual(case.prompt, [256, 64, 257, 65])

    def test_wilson_interval(self):
        result = cases.summary([1] * 8 + [0] * 2)
        np.testing.assert_allclose(result["interval"], [0.4902, 0.9433], atol=1e-4)

    def read(self, data):
        path = support.scratch(self) / "cases.jsonl"
        path.write_bytes(data)
        return cases.read(str(path), tokenizer(), 100, 8, raw=True)

    def test_a_bom_crlf_and_blank_lines_make_no_difference(self):
        lines = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
        clean = self.read("\n".join(lines).encode())
        self.assertEqual([case.metric for case in clean], ["all", "f1"])
        self.assertEqual(tokenizer().decode(clean[1].prompt), "Ünï\u2028code\n\nWhat?")
        self.assertEqual(self.read("\r\n \r\n".join([*lines, ""]).encode("utf-8-sig")), clean)

    @parameterized.parameters(
        ('{"input": ', "is not valid JSON"),
        ("[{}]", "starts a JSON array"),
        ("1", "must be a JSON object"),
        ('{"a":' * 101 + "1" + "}" * 101, "nested over 100 deep"),
        ('{"input": "x"}', "needs 'input' and 'outputs'"),
        ('{"input": "x", "outputs": []}', "one or more strings"),
        ('{"input": "x", "outputs": [""]}', "one or more strings"),
        ('{"input": "x", "answers": ["y"]}', "needs a string 'context'"),
        (json.dumps({"input": "x" * 93, "outputs": ["y"]}), "more than the model's context"),
    )
    def test_a_bad_record_is_named_by_its_line(self, line, message):
        with self.assertRaisesRegex(ValueError, f"line 3.*{message}"):
            self.read(f"{json.dumps(RECORDS[0])}\n\n{line}\n".encode())


class RetrievalTest(parameterized.TestCase):
    @parameterized.parameters(*haystacks.TASKS)
    def test_a_length_includes_the_generated_tokens(self, name):
        built = haystacks.build(name, tokenizer(), texts.read(None).content, 2000, 11)
        self.assertLen(built, 11)
        for case in built:
            self.assertBetween(len(case.prompt) + case.max_new_tokens, 1970, 2000)
            self.assertEqual(case.score(tokenizer().decode(case.prompt)), 1)
            self.assertEqual(case.score(tokenizer().decode(case.prompt[-70:])), 0)

    @parameterized.parameters((4000, 4, 3456), (2060, 4, 1408), (1200, 1, 896))
    def test_needles_span_the_candidates_of_the_question(self, length, step, window):
        for case in haystacks.build("needle", tokenizer(), "hay\n", length, 3, step=step):
            text = tokenizer().decode(case.prompt)  # A character a token, but for the first.
            first, last = text.index("The secret") + 1, text.index(case.answers[0]) + 8
            self.assertTrue(first >= 128 and last <= window, (first, last))
            self.assertAlmostEqual((first - 128) / (window - 128), case.depth, delta=0.1)


class FidelityTest(absltest.TestCase):
    @pytest.mark.slow
    def test_against_whole_logits(self):
        tokens = support.random_tokens(900)
        scores = report.as_json(measure(tiny(), tokens))
        of_eval = Judge(tiny(), tokens, Store(support.scratch(self), tiny())).fully()
        self.assertEqual(report.as_json(of_eval), scores)
        logits = [
            np.float64(m(tokens[None], lookahead=True)[0, 225:])
            for m in (tiny(), tiny().with_attention(None))
        ]
        sparse, dense = (x - np.log(np.exp(x).sum(1, keepdims=True)) for x in logits)
        kl = (np.exp(dense) * (dense - sparse)).sum(1).mean()
        self.assertAlmostEqual(scores["kl"] / kl, 1, delta=1e-3)
        agreement = (sparse.argmax(1) == dense.argmax(1)).mean()
        self.assertAlmostEqual(scores["top1_agreement"], agreement)
        perplexity = np.exp(-sparse[np.arange(674), tokens[226:]].mean())
        self.assertAlmostEqual(scores["perplexity"] / perplexity, 1, delta=1e-4)
        recall = scores["recall"]
        self.assertTrue(recall["worst_1_percent"] < recall["worst_head"] < recall["mean"] < 1)
        by_block = (np.exp(dense) * (dense - sparse)).sum(1)[31:671].reshape(5, 128).mean(1)
        np.testing.assert_allclose(scores["kl_by_block"][2:7], by_block, rtol=0.01, atol=1e-7)

    def test_other_weights_share_no_saved_result(self):
        folder, other = support.scratch(self), tiny().with_attention(None)
        Store(folder, tiny()).array("x", lambda: np.array(1))
        self.assertEqual(Store(folder, other).array("x", lambda: np.array(2)), 1)
        other = jax.tree.map(jnp.copy, other)
        other.norm.weight[:2] *= -1
        self.assertEqual(Store(folder, other).array("x", lambda: np.array(2)), 2)


class DecisionTest(parameterized.TestCase):
    @parameterized.parameters(
        (0.9, 1e-5, None, [], "dense", "0.90x as fast at this length"),
        (0.9, 1e-5, 0.01, [], "dense", "0.90x"),
        (2.0, 1e-5, None, ["facts at 8"], "dense", "fewer cases of facts at 8"),
        (2.0, 0.002, None, [], "sparse", "less than bytes"),
        (2.0, 0.004, None, [], "dense", "calibrate --max-kl 0.003"),
        (2.0, 0.004, 0.005, [], "sparse", "within your KL"),
    )
    def test_recommendation(self, speedup, kl, max_kl, failed, use, reason):
        got = decision.recommend(speedup, kl, max_kl, {"halves": 0.001, "bytes": 0.003}, failed)
        self.assertEqual(got[0], use)
        self.assertIn(reason, got[1])

    @pytest.mark.slow
    def test_the_yardsticks_are_those_of_the_models_that_a_user_would_load(self):
        tokens = support.random_tokens(900)
        got = decision.decide(tiny(), tokens, {}, None, Store(support.scratch(self), tiny()))
        load = functools.partial(Llama.from_pretrained, support.tiny_folder(), attention=None)
        dense = whole_prefill(load("float32"), tokens)[0]
        for name, other in (("16-bit floats", load("bfloat16")), ("8-bit weights", load(bits=8))):
            want = compare(tiny(), tokens, np.float32(whole_prefill(other, tokens)[0]), dense)["kl"]
            self.assertAlmostEqual(got["yardsticks"][name] / want, 1, delta=0.01)


class CommandTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = support.scratch(self)
        self.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=str(self.folder)))
        self.flags = ("eval", "--model", support.tiny_folder(), "--dtype=float32")

    @pytest.mark.slow
    def test_tasks_and_pictures(self):
        flags = ("--tokens=900", "--theta=4", "--step=1", "--cases=2", "--plots", self.folder)
        status, out, _ = support.command(*self.flags, *flags, "--tasks", "fidelity", "needle")
        self.assertEqual(status, 0)
        self.assertRegex(out, r"(?s)recall, worst head.*needle at 900 +2 ")
        self.assertRegex(out, r"(?s)measured speedup.*8-bit weights.*\nUse \w+ attention: .*\n$")
        self.assertLen(list(self.folder.glob("*.png")), 4)

    def test_an_interrupted_run_resumes(self):
        data = self.folder / "cases.jsonl"
        data.write_text("\n".join(map(json.dumps, RECORDS)))
        flags, calls = (*self.flags, "--data", data, "--max-new-tokens=3"), []

        def counted(*arguments, **options):
            calls.append(None)
            if len(calls) == 4:
                raise KeyboardInterrupt
            return finished(*arguments, **options)

        with mock.patch.object(retrieval, "finished", counted):
            self.assertEqual(support.command(*flags)[0], 130)
            resumed = support.command_json(*flags)
        self.assertLen(calls, 5)  # Three finished, one was interrupted, and one was left.
        self.assertEqual(resumed["scores"], support.command_json(*flags, "--fresh")["scores"])

    @pytest.mark.slow
    def test_max_kl_prints_the_sparsest_setting_that_meets_it(self):
        flags = (*self.flags, "--tokens=900")
        found = support.command_json(*flags, "--max-kl=0.001", "--theta=4", "--step=1")
        found = found["scores"]["search"]
        config = eval(found["python"])
        printed = support.command_json("prefill", *flags[1:], *shlex.split(found["flags"]))
        self.assertLessEqual(printed["kl"], 0.001)
        tokens = texts.first_tokens(texts.read(None), tokenizer(), tiny().config, 900)
        judge = Judge(tiny(), tokens, Store(self.folder, tiny()))
        self.assertAlmostEqual(judge.quickly(config)["kl"] / printed["kl"], 1, delta=1e-3)
        self.assertGreater(judge.quickly(AnchorConfig(theta=config.theta - 0.25))["kl"], 0.001)

    @pytest.mark.slow
    def test_compare_at_equal_density(self):
        flags = ("--tokens=1024", "--compare", "0.9", "1", "--plots", self.folder)
        some = {name: methods.METHODS[name] for name in ("variance rule", "best stripes")}
        with mock.patch.dict(methods.METHODS, some, clear=True):
            results = support.command_json(*self.flags, *flags)["scores"]["comparison"]["methods"]
        (ours, everything), (best, _) = (results[name]["points"] for name in some)
        for point in (ours, best):
            self.assertAlmostEqual(point["density"], 0.9, delta=0.002)
            self.assertAlmostEqual(point["model_density"], 0.9, delta=0.02)
        self.assertGreater(best["recall"], ours["recall"])
        self.assertGreater(ours["kl"], 100 * everything["kl"])
        self.assertLen(list(self.folder.glob("*.png")), 2)


if __name__ == "__main__":
    absltest.main()
