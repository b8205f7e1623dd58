"""`HarnessModel` in the real lm-evaluation-harness.

`data/harness.json` has what the harness's own transformers model gives: see `make_golden.py`.
"""

import functools
import json
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import lm_eval.tasks
import numpy as np
import pytest
import transformers
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig
from anchor_jax.evaluation.harness import HarnessModel
from anchor_jax.models import Llama, Tokenizer, hub
from tests import support
from tests.data import harness_cases, local_tasks
from tests.data.harness_cases import CASES, SHORT, requests

GOLDEN = json.loads((support.DATA / "harness.json").read_text())
HARNESS_TASKS = Path(lm_eval.tasks.__file__).parent
OLD, NEW = "a" * 40, "b" * 40  # Commits.
# It makes its examples as RULER's tasks do, and three at each length.
RULER_SOURCE = """
import datasets
from lm_eval.tasks.ruler.common_utils import get_tokenizer, resolve_tokenizer_name

def load(max_seq_lengths=(4096,), **metadata):
    tokenizer = get_tokenizer(resolve_tokenizer_name(metadata))
    text = "a" * len(tokenizer("a bird").input_ids)
    rows = [{"input": text, "outputs": ["b"], "max_length": n} for n in max_seq_lengths]
    return {"test": datasets.Dataset.from_list([row for row in rows for _ in range(3)])}
"""
RULER_TASK = local_tasks.GENERATE | {
    "custom_dataset": "!function lengths.load",
    "process_results": "!function common_utils.process_results",
    "doc_to_text": "input",
    "doc_to_target": "{{outputs}}",
    "metric_list": [{"metric": "4096", "aggregation": "mean", "higher_is_better": True}],
}


class Base(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "some prompts lose their start|the system message is")

    def checkpoint(self, files=None):
        return harness_cases.write_checkpoint(support.scratch(self), files)

    def model(self, files=None, **arguments):
        return HarnessModel(self.checkpoint(files), **{"dtype": "float32"} | arguments)

    def assert_close(self, got, want):
        """Nested lists and dicts, whose floats are sums of up to 50 log-probabilities."""
        if isinstance(want, float):
            self.assertAlmostEqual(got, want, delta=2e-4)
        elif isinstance(want, dict):
            self.assertEqual(got.keys(), want.keys())
            self.assert_close([got[name] for name in want], list(want.values()))
        elif isinstance(want, list):
            for x, y in zip(got, want, strict=True):
                self.assert_close(x, y)
        else:
            self.assertEqual(got, want)

    def hub(self):
        """A model in the hub's cache, at two commits. Only the old one adds a start token."""
        cache = support.scratch(self)
        self.enter_context(mock.patch.object(huggingface_hub.constants, "HF_HUB_CACHE", str(cache)))
        self.enter_context(mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True))
        self.enter_context(mock.patch.dict(hub._in_use, clear=True))
        repository = cache / "models--own--tiny"
        (repository / "refs").mkdir(parents=True)
        for ref, commit, files in [("old", OLD, None), ("main", NEW, harness_cases.NO_START)]:
            (repository / "refs" / ref).write_text(commit)
            harness_cases.write_checkpoint(repository / "snapshots" / commit, files)
        harness_cases.write_checkpoint(repository / "snapshots" / NEW / "inner")
        return "own/tiny"

    def ruler(self):
        """A folder with a group of one task, which is scored by RULER's own module."""
        folder = support.scratch(self)
        (folder / "lengths.py").write_text(RULER_SOURCE)
        (folder / "common_utils.py").symlink_to(HARNESS_TASKS / "ruler" / "common_utils.py")
        average = [{"metric": "4096", "weight_by_size": False}]
        group = {"group": "ruler", "task": ["needle"], "aggregate_metric_list": average}
        return local_tasks.write(folder, {"needle": RULER_TASK, "ruler": group})

    def checkpoint_with_code(self):
        """Returns it, and the file that its code would write."""
        mark = support.scratch(self) / "ran"
        own_classes = {
            "config.json": {"auto_map": {"AutoConfig": "own.Config"}},
            "tokenizer_config.json": {"auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}},
        }
        folder = self.checkpoint(own_classes)
        (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()\n")
        return folder, mark


def generated(model, *questions):
    return model.generate_until(requests("generate_until", questions))


class MatchTest(Base):
    @parameterized.parameters(*CASES)
    def test_every_kind_of_request(self, name):
        want = dict(GOLDEN["cases"][name])
        want["rolling"] = want.pop("rolling_after_one")
        model = self.model(CASES[name].files, **CASES[name].arguments)
        self.assert_close(harness_cases.answers(model), want)

    def test_each_case_shows_its_effect(self):
        same = [name for name, x in GOLDEN["cases"].items() if x == GOLDEN["cases"]["plain"]]
        self.assertEqual(same, ["plain", "start_token_asked_for", "eos_of_the_config_alone"])

    def test_a_text_follows_one_start_token(self):
        model, text = self.model(), harness_cases.STORY
        tokens = model.tok_encode(text)
        self.assertEqual(tokens.count(1), 1)
        logits = np.float64(model.model([tokens])[0, :-1])
        logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        (got,) = model.loglikelihood_rolling(requests("loglikelihood_rolling", [text]))
        self.assert_close(got, float(logprobs[np.arange(len(logits)), tokens[1:]].sum()))

    @parameterized.parameters(*local_tasks.RUNS)
    def test_whole_runs(self, name):
        arguments, options = local_tasks.RUNS[name]
        arguments = f"pretrained={self.checkpoint()},dtype=float32,dense=True,{arguments}"
        tasks = local_tasks.write(support.scratch(self))
        results = local_tasks.run("anchor-jax", arguments, tasks, **options)
        self.assert_close(local_tasks.summary(results), GOLDEN["runs"][name])

    @pytest.mark.slow
    def test_a_loaded_model_and_tokenizer(self):
        folder = self.checkpoint(CASES["repetition_penalty"].files)
        model = Llama.from_pretrained(folder, "float32")
        want = GOLDEN["cases"]["repetition_penalty"]
        library = transformers.AutoTokenizer.from_pretrained(folder)
        for tokenizer in (Tokenizer.from_pretrained(folder), library, folder):
            got = harness_cases.answers(HarnessModel(model, tokenizer, batch_size=8))
            self.assertEqual(got["generated"], want["generated"])
        self.assertIsNone(library.pad_token)
        got = harness_cases.answers(HarnessModel(model, folder, generation_config={}))
        self.assertEqual(got["generated"], GOLDEN["cases"]["plain"]["generated"])


class ArgumentsTest(Base):
    def test_harmless_ones(self):
        model = self.model(
            **{"backend": "causal", "revision": "main", "device": "cuda:0", "batch_size": "auto:4"},
            **{"logits_cache": False, "softmax_dtype": "float32", "trust_remote_code": True},
            **{"use_fast_tokenizer": False, "parallelize": False, "peft": None, "autogptq": False},
            **{"attn_implementation": "sdpa", "offload_folder": "./offload", "max_length": 4096},
        )
        want = GOLDEN["cases"]["plain"]["generated"][:1]
        self.assertEqual(generated(model, harness_cases.QUESTIONS[0]), want)

    @parameterized.parameters(
        ("backend", "seq2seq"),
        ("softmax_dtype", "bfloat16"),
        ("mixed_precision_dtype", "float16"),
        ("peft", "own/adapter"),
        ("delta", "own/delta"),
        ("gguf_file", "model.gguf"),
        ("autogptq", True),
        ("gptqmodel", True),
        ("load_in_4bit", True),
        ("device", "cuda:1"),
        ("tp_plan", "rowwise"),
        ("max_length", 0),
        ("dtype", "float64"),
        ("enable_thinking", True),
    )
    def test_refused_by_name(self, name, value):
        with self.assertRaisesRegex(ValueError, f"^{name}.*{value}"):
            self.model(**{name: value})

    def test_other_mistakes(self):
        with self.assertRaisesRegex(TypeError, "^thetta is not an argument .* theta"):
            self.model(thetta=3)
        with self.assertRaisesRegex(ValueError, "^token is not supported; set HF_TOKEN$"):
            self.model(token="secret")
        with self.assertRaisesRegex(ValueError, r"\['dtype'\] load a model"):
            HarnessModel(self.model().model, self.checkpoint(), dtype="float32")

    @parameterized.parameters(
        ({"dtype": "float16"}, {}, "float16"),
        ({"dtype": None, "torch_dtype": "float32"}, {"dtype": "auto"}, "float32"),
        ({"dtype": None}, {}, "bfloat16"),  # As the weights are stored.
        ({}, {"dtype": "float"}, "float32"),
    )
    def test_dtype(self, config, arguments, want):
        model = HarnessModel(self.checkpoint({"config.json": config}), **arguments)
        self.assertEqual(model.get_model_info()["model_dtype"], want)

    def test_those_that_load(self):
        model = self.model(theta=3.0, bits=8, max_position_embeddings=512, parallelize=True)
        self.assertEqual(model.model.attention, AnchorConfig(theta=3.0))
        self.assertIn("theta=3.0", model.get_model_info()["model_attention"])
        self.assertEqual((model.model.bits, model.max_length), (8, 512))
        self.assertEqual(model.model.mesh.axis_names, ("model",))

    def test_revision_and_subfolder(self):
        name = self.hub()
        for arguments, commit, starts in [
            ({}, NEW, False),
            ({"revision": "old"}, OLD, True),
            ({"revision": "old", "tokenizer": name}, OLD, True),
            ({"subfolder": "inner"}, NEW, True),
        ]:
            model = HarnessModel(name, **arguments)
            self.assertEqual(model.get_model_info()["model_sha"], commit)
            self.assertEqual(model.tok_encode("a")[0] == 1, starts)
        folder = self.checkpoint()
        inner = HarnessModel(folder.parent, subfolder=folder.name)
        self.assertEqual(inner.tok_encode("a"), [1, harness_cases.VOCABULARY.index("▁a")])


class RequestsTest(Base):
    @parameterized.parameters(("she bake", "d"), ("she bakes", ""), ("", ""))
    def test_a_choice_that_adds_no_token_is_refused(self, *pair):
        with self.assertRaisesRegex(ValueError, f"{pair[1]!r} adds no token"):
            self.model().loglikelihood(requests("loglikelihood", [("she", " is"), pair]))

    def test_other_refusals(self):
        model = self.model({"generation_config.json": {"min_p": 0.1}}, max_length=1000)
        self.assertLen(generated(model, ("a", SHORT)), 1)  # Greedy decoding has no use for min_p.
        for question, message in [
            (("a", {"temperature": 1.0}), "sets min_p to 0.1"),
            (("a", {"num_beams": 4}), "sets num_beams to 4"),
            (("a", {"stop": ["x"]}), r"\['stop'\] are not supported"),
            (("a", SHORT | {"max_length": 2}), "counts the prompt"),
            (("a", {"max_gen_toks": 1000}), "fill max_length"),
            (("a " * 300, SHORT), "more than the model's context"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                generated(model, question)
        with self.assertRaisesRegex(ValueError, "only for tasks that generate"):
            self.model(enable_thinking=True, think_end_token="k").loglikelihood([])

    def test_the_checkpoints_sampling_and_stops(self):
        entries = {"do_sample": True, "top_k": 1, "stop_strings": ["kk"]}
        model = self.model({"generation_config.json": entries})
        context, greedy = harness_cases.QUESTIONS[0][0], GOLDEN["cases"]["plain"]["generated"][0]
        hot = SHORT | {"temperature": 9.0}
        with_top_k, without = generated(model, (context, hot), (context, hot | {"top_k": None}))
        self.assertEqual(with_top_k, greedy.partition("kk")[0])
        self.assertNotEqual(without, with_top_k)

    def test_draws_depend_on_the_request_and_the_seed_alone(self):
        model, hot = self.model(), SHORT | {"do_sample": True, "temperature": 2.0}
        first, second = requests("generate_until", [("a bird", hot), ("the sky", hot)])
        together = model.generate_until([first, second, second, second])
        self.assertLen(set(together), 4)  # The harness asks for repeats like this.
        self.assertEqual(
            model.generate_until([second, second, first]), [*together[1:3], together[0]]
        )
        self.assertEqual(generated(model, second.args), together[1:2])
        self.assertNotEqual(generated(self.model(seed=1), second.args), together[1:2])


class IndependenceTest(Base):
    @parameterized.parameters("loglikelihood", "loglikelihood_rolling", "generate_until")
    @pytest.mark.slow
    def test_a_request_gives_the_same_bits_alone_and_among_others(self, kind):
        model = HarnessModel(support.tiny_folder(), budget=0.9, step=1, probes=0)
        letters = np.random.default_rng(0).choice(list("abcdefgh"), (2, 760))
        first, other = map("".join, letters)  # A token a letter.
        # Those that part inside a chunk, or end where another goes on, tempt a wrong reuse.
        texts = [first, first[:600] + other[:150], first[:660], first[:300] + other[:400], "ab"]
        arguments = {
            "loglikelihood": [(text, choice) for text in texts for choice in ("a", "bcd")],
            "loglikelihood_rolling": texts[:3],
            "generate_until": [(text, {"max_gen_toks": 4, "temperature": 1.0}) for text in texts],
        }
        given, ask = requests(kind, arguments[kind]), getattr(model, kind)
        alone = [ask([request])[0] for request in given]
        self.assertLen(set(alone), len(given))
        self.assertEqual(ask(given), alone)
        self.assertEqual(ask(given[::-2]), alone[::-2])


class NamesTest(Base):
    def test_results_name_the_model(self):
        from lm_eval.loggers import EvaluationTracker

        name, tracker = self.hub(), EvaluationTracker()
        model = HarnessModel(name, revision="old", dtype="float32", dense=True)
        tasks = local_tasks.write(support.scratch(self))
        options = {"evaluation_tracker": tracker, "apply_chat_template": True}
        config = local_tasks.run(model, None, tasks, **options)["config"]
        about = [config[x] for x in ("model", "model_revision", "model_sha", "model_dtype")]
        self.assertEqual(about, [name, "old", OLD, "float32"])
        self.assertEqual(config["model_attention"], "dense")
        self.assertEqual(tracker.general_config_tracker.chat_template, harness_cases.TEMPLATE)

    def test_cached_requests_are_told_apart(self):
        folder = self.checkpoint()

        def name(**arguments):
            return HarnessModel(folder, **arguments).tokenizer_name

        names = [name(), name(enable_thinking=False), name(template_variables={"tone": "x"})]
        self.assertEqual(name(dense=True), names[0])
        harness_cases.write_checkpoint(folder, {"tokenizer_config.json": {"eos_token": "<unk>"}})
        self.assertLen({*names, name()}, 4)
        self.assertStartsWith(names[0], str(folder).replace("/", "__"))

    def test_results_are_cached_as_they_come(self):
        from lm_eval.api.model import CachingLM

        model = self.model()
        cached = CachingLM(model, str(support.scratch(self) / "results.db"))
        self.addCleanup(cached.dbdict.close)
        given = {
            "loglikelihood": harness_cases.PAIRS[:2],
            "loglikelihood_rolling": harness_cases.TEXTS[:2],
            "generate_until": harness_cases.QUESTIONS[:2],
        }
        want = [getattr(model, kind)(requests(kind, x)) for kind, x in given.items()]
        model.model = None
        self.assertEqual([getattr(cached, k)(requests(k, x)) for k, x in given.items()], want)


class RulerTest(Base):
    """The harness gives RULER the model's arguments, from which it loads a tokenizer."""

    def prompts(self, **arguments):
        manager = lm_eval.tasks.TaskManager(None, self.ruler(), False, metadata=arguments)
        results = lm_eval.simple_evaluate(
            "anchor-jax", arguments | {"dtype": "float32"}, ["ruler"], task_manager=manager
        )
        return {x["arguments"][0][0] for x in results["samples"]["needle"]}

    def setUp(self):
        super().setUp()
        for name in [x for x in sys.modules if x.startswith("lm_eval.tasks.ruler.")]:
            del sys.modules[name]  # As in a new process.

    def test_no_checkpoints_code_runs(self):
        folder, mark = self.checkpoint_with_code()
        self.assertEqual(self.prompts(pretrained=str(folder), trust_remote_code=True), {"a" * 6})
        self.assertFalse(mark.exists())

    def test_the_revision_reaches_it(self):
        name = self.hub()
        self.assertEqual(self.prompts(pretrained=name), {"a" * 5})
        self.assertEqual(self.prompts(pretrained=name, revision="old"), {"a" * 6})


class CommandTest(Base):
    def setUp(self):
        super().setUp()
        # The harness's own tasks take many seconds to list.
        local_only = functools.partial(lm_eval.tasks.TaskManager, include_defaults=False)
        self.enter_context(mock.patch.object(lm_eval.tasks, "TaskManager", local_only))
        self.asked = {}  # Each task's prompts, and the answers.
        generate_until = HarnessModel.generate_until

        def noting(model, given):
            answers = generate_until(model, given)
            for request, answer in zip(given, answers, strict=True):
                self.asked.setdefault(request.task_name, []).append((request.args[0], answer))
            return answers

        self.enter_context(mock.patch.object(HarnessModel, "generate_until", noting))

    def flags(self, model, tasks, *more):
        return ("lm-eval", "--model", model, "--dtype=float32", "--include-path", tasks, *more)

    def test_the_limit_is_of_each_length(self):
        tasks = local_tasks.write(self.ruler())
        more = ("--tasks", "ruler", "local_generate", "--tokens", 64, 128, "--limit")
        found = support.command_json(*self.flags(self.checkpoint(), tasks, *more, 2))
        self.assertLen(self.asked["needle"], 4)
        self.assertEqual(found["results"]["ruler"]["sample_count"].keys(), {"64,none", "128,none"})
        found = support.command_json(*self.flags(self.checkpoint(), tasks, *more, 1))
        self.assertEqual(found["n-samples"]["needle"], {"original": 6, "effective": 2})
        self.assertEqual(found["n-samples"]["local_generate"], {"original": 2, "effective": 1})

    def test_a_task_gets_the_revisions_tokenizer_and_no_code(self):
        tasks = self.ruler()
        (tasks / "lengths.py").write_text(
            RULER_SOURCE.replace(
                "get_tokenizer(resolve_tokenizer_name(metadata))",
                "AutoTokenizer.from_pretrained(metadata['pretrained'], trust_remote_code=True)",
            ).replace("import datasets", "import datasets; from transformers import AutoTokenizer")
        )
        (folder, mark), name = self.checkpoint_with_code(), self.hub()
        for model, *more in [(folder,), (name,), (name, "--revision=old")]:
            support.command_json(*self.flags(model, tasks, "--tasks=ruler", "--raw", *more))
        self.assertFalse(mark.exists())
        self.assertEqual([len(prompt) for prompt, _ in self.asked["needle"][::3]], [6, 5, 6])

    def test_longbench_leaves_the_template_out_where_its_authors_do(self):
        groups = [f"_longbench_{x}{e}.yaml" for x in ("fewshot", "code") for e in ("", "_e")]
        listed = "".join((HARNESS_TASKS / "longbench" / x).read_text() for x in groups)
        plain = re.findall(r"- (longbench_\S+)", listed)
        self.assertLen(plain, 11)
        tasks = dict.fromkeys([*plain, "longbench_qasper"], local_tasks.GENERATE)
        group = {"longbench": {"group": "longbench", "task": list(tasks)}}
        folder = local_tasks.write(support.scratch(self), tasks | group)
        support.command_json(*self.flags(self.checkpoint(), folder, "--tasks=longbench"))
        text = local_tasks.RECORDS[0]["text"]
        want = dict.fromkeys(plain, text) | {"longbench_qasper": f"<s><|user|>{text}\n<|bot|>"}
        self.assertEqual({name: x[0][0] for name, x in self.asked.items()}, want)

    def test_unsafe_code_needs_the_harnesss_flag(self):
        task = {"runs_code": local_tasks.GENERATE | {"unsafe_code": True}}
        folder = local_tasks.write(support.scratch(self), task)
        flags = self.flags(self.checkpoint(), folder, "--tasks=runs_code")
        status, _, error = support.command(*flags)
        self.assertEqual((status, self.asked), (1, {}))
        self.assertIn("--confirm-run-unsafe-code allows that", error)
        for flag in ("--confirm-run-unsafe-code", "--confirm_run_unsafe_code"):
            self.assertIn("runs_code", support.command_json(*flags, flag)["results"])

    def test_the_checkpoints_penalty_is_applied(self):
        context, options = harness_cases.QUESTIONS[0]
        task = {"doc_to_text": context, "generation_kwargs": options | {"until": []}}
        folder = local_tasks.write(support.scratch(self), {"sky": local_tasks.GENERATE | task})
        checkpoint = self.checkpoint(CASES["repetition_penalty"].files)
        status, out, _ = support.command(*self.flags(checkpoint, folder, "--tasks=sky", "--raw"))
        self.assertEqual(status, 0)
        self.assertRegex(out, r"\|sky *\|.*exact_match")
        want = GOLDEN["cases"]["repetition_penalty"]["generated"][0]
        self.assertEqual(self.asked["sky"][0], (context, want))


class HarnessTest(Base):
    @pytest.mark.slow
    def test_the_command(self):
        """With the harness's own tasks listed too."""
        folder = local_tasks.write(support.scratch(self))
        flags = ("lm-eval", "--model", self.checkpoint(), "--dtype=float32")
        flags += ("--include-path", folder, "--tasks")
        found = support.command_json(*flags, "local_choice", "local_generate", "--limit=1")
        self.assertEqual(found["n-samples"]["local_choice"], {"original": 2, "effective": 1})
        self.assertIn("exact_match,none", found["results"]["local_generate"])


if __name__ == "__main__":
    absltest.main()
