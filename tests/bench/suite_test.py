"""`bench --suite` on a mock H100, whose child processes are made up, and once for real on a CPU."""

import json
import re
from unittest import mock

import jax
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import backends
from anchor_jax.bench import op, suite, summary
from anchor_jax.cli import bench
from anchor_jax.system import processes, progress
from tests import support

HEADLINE = "--tokens=131072 --density=0.11 --heads=32 --kv-heads=8 --head-dim=128 --fit-inputs"
CHECKED = {"worst_error": 0.003, "checked": [["bfloat16", 128]]}
DECODED = {"seconds": 0.0132, "read_seconds": 0.011, "bytes_per_second": 2.9e12}
TIMED = {"seconds": 0.03, "density": 0.11, "inputs": "synthetic", "speedup": 7.5}
TIMED |= {"baseline": "cudnn", "baseline_seconds": {"cudnn": 0.225}}
MOSAIC_HEADLINE = f"=mosaic {HEADLINE} --only=op"
MOSAIC_CHECK = '"only".*"backend": "mosaic"'


class SuiteTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.target, self.folder = support.mock_gpu(self), support.scratch(self) / "results"
        self.calls, self.tables, self.faults = [], [], {}
        self.now, self.seconds_a_step = 0, 1
        self.enter_context(mock.patch.object(processes, "run_json", self.child))
        cuda = self.enter_context(mock.patch.object(summary, "lib")).cuda_versions
        cuda.cuda_driver_get_version.return_value = 13000
        cuda.cudnn_get_version.return_value = 91900
        self.enter_context(
            mock.patch.object(
                bench, "checked_dtype", lambda _: jax.dtypes.canonicalize_dtype("bfloat16")
            )
        )
        self.enter_context(
            mock.patch.object(progress, "time", mock.Mock(perf_counter=lambda: self.now))
        )

    def child(self, arguments, timeout, *_):
        self.calls.append(call := " ".join(arguments))
        self.tables.append((self.folder / "results.md").read_text())
        self.now += min(self.seconds_a_step, timeout)
        if self.seconds_a_step > timeout:
            return {"error": f"no result in {timeout:.0f} s"}
        for pattern, fault in self.faults.items():
            if re.search(pattern, call):
                return fault
        if "selftest" in call:
            return CHECKED
        return {"results": [DECODED if "--decode" in call else TIMED]}

    def run_suite(self, *flags):
        self.calls.clear()
        status, out, _ = support.command("bench", "--suite", self.folder, *flags)
        self.assertEqual(out, (self.folder / "results.md").read_text())
        return status, re.sub(" +", " ", out)

    def test_the_headline_is_on_disk_before_anything_else_starts(self):
        status, table = self.run_suite()
        self.assertEqual(status, 0)
        wanted = (
            MOSAIC_HEADLINE,
            MOSAIC_CHECK,
            "--tokens=131072 --density=0.22 ",
            "--tokens=8192 --density=0.35 ",
            "random-llama-3.1-8b --decode --tokens=131072",
            "random-llama-3.1-8b --tokens=131072 --density=0.11 --fit-inputs",
        )
        for call, pattern in zip(self.calls, wanted, strict=False):
            self.assertRegex(call, pattern)
        self.assertEqual([x.count("7.50x") for x in self.tables[:5]], [0, 1, 1, 2, 3])
        for line in (
            "| The op, 131,072 tokens, density 0.11 | mosaic | 0.110 | 30.00 ms | 225.00 ms, cudnn "
            "| 7.50x | 7x |",
            "| 13.20 ms | 11.00 ms at 2,900 GB/s | 1.20x | 1.3x or less |",
            f"jax {jax.__version__}",
            "- CUDA driver: 13000\n- ptxas: 13.0.88\n- cuDNN: 91900",
            "random weights",
        ):
            self.assertIn(line, table)
        self.assertNotRegex(table, "not run|mosaic_mma")
        # Its tilings are only timed: the figures stay those that any user gets.
        shape = backends.Shape("bfloat16", 128, 4, 8192)
        self.assertIsNone(backends.records.Records(self.target.gpu, "mosaic").tiling(shape))

    def test_the_command_takes_every_steps_flags(self):
        self.run_suite()
        commands = [call for call in self.calls if call.startswith("anchor_jax bench")]
        self.assertGreater(len(commands), 10)
        for call in commands:
            with (
                mock.patch.object(bench.options, "checked_dtype", bench.checked_dtype),
                mock.patch.object(op, "run", side_effect=ValueError("reached")),
                mock.patch.object(bench.random_weights, "model", side_effect=ValueError("reached")),
            ):
                _, _, err = support.command(*re.split(" (?=--|bench)", call)[1:])
            self.assertIn("error: reached", err, call)

    @parameterized.parameters(
        (MOSAIC_HEADLINE, {"error": "exit status 1: a kernel hung for 30 s"}, 1),
        (MOSAIC_HEADLINE, {"error": "exit status -11: "}, 1),
        (MOSAIC_CHECK, {"error": "the output is off by 0.4", "failed": "running"}, 2),
    )
    def test_it_records_why_mosaic_failed_and_goes_on_with_mma(self, pattern, fault, steps):
        self.faults = {pattern: fault}
        status, table = self.run_suite()
        self.assertEqual(status, 1)
        self.assertIn(f"=mosaic_mma {HEADLINE} --only=op", self.calls[steps])
        self.assertTrue(all("mosaic_mma" in call for call in self.calls[steps:]))
        self.assertIn(f"(mosaic): {fault['error']}", table)
        self.assertRegex(table, r"A decoded token.*\| mosaic_mma \|.*1.20x")

    def test_a_check_with_no_verdict_changes_nothing(self):
        self.faults = {MOSAIC_CHECK: {"error": "no result in 240 s"}}
        self.assertNotIn("mosaic_mma", self.run_suite()[1])

    def test_if_every_check_fails_the_figures_that_check_themselves_are_still_taken(self):
        self.faults = {"selftest": {"error": "off by 0.4", "failed": "running"}}
        self.assertRegex(self.run_suite()[1], r"density 0.22 \| mosaic \|.*7.50x")

    def test_if_no_headline_is_right_only_the_self_tests_follow(self):
        self.faults = {"--only=op": {"error": "off\x1b[2J by\n| 0.4"}}
        _, table = self.run_suite()
        self.assertEqual(["selftest" in call for call in self.calls], [False, False, True, True])
        self.assertIn("off\\u001b[2J by\n | 0.4", table)

    def test_a_named_backend_is_the_only_one(self):
        self.faults = {"--only=op": {"error": "off by 0.4"}}
        self.assertNotIn("mosaic_mma", self.run_suite("--implementation=mosaic")[1])

    def test_another_run_goes_on_and_retries_a_failure_last(self):
        self.seconds_a_step, self.faults = 100, {"0.22": {"error": "out of memory"}}
        _, table = self.run_suite()
        self.assertEqual((self.now, len(self.calls)), (suite.SECONDS, 6))
        self.assertRegex(table, "A prefill.*not run")  # It was cut short, which is no failure.
        with (self.folder / "results.jsonl").open("a") as log:
            log.write('{"step": "A pref')  # As a kill would leave it.

        self.seconds_a_step, self.faults, cut_short = 1, {}, self.calls[-1]
        status, table = self.run_suite()
        self.assertEqual((status, self.calls[0]), (0, cut_short))
        self.assertIn("--density=0.22", self.calls[-1])
        self.assertNotRegex(table, "not run|FAILED")
        self.assertEqual((self.run_suite(), self.calls), ((0, table), []))

    def test_other_code_starts_again_and_keeps_the_log(self):
        self.run_suite()
        calls, before = list(self.calls), (self.folder / "results.jsonl").read_text()
        with mock.patch.object(summary, "_source_digest", lambda: "changed"):
            self.run_suite()
        self.assertEqual(self.calls, calls)
        self.assertStartsWith((self.folder / "results.jsonl").read_text(), before)


class OnCpuTest(absltest.TestCase):
    @absltest.skipUnless(jax.default_backend() == "cpu", "a GPU's suite takes ten minutes")
    @pytest.mark.slow
    def test_a_real_step(self):
        folder = support.scratch(self)
        with mock.patch.object(op, "CPU_CASES", (op.Case(2048, 0.6, 2, 1, 64),)):
            found = support.command_json("bench", "--suite", folder)
        (row,) = found["results"]
        self.assertEqual((found["backend"], found["failed"], found["not_run"]), ("xla", [], []))
        self.assertIn(f"{row['speedup']:.2f}x", (folder / "results.md").read_text())
        saved = json.loads((folder / "results.jsonl").read_text())
        self.assertEqual(saved["result"]["results"][0]["seconds"], row["seconds"])


if __name__ == "__main__":
    absltest.main()
