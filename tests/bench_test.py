"""That the benchmark measures and reports the right things. No test here judges a speed."""

import json
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest

from anchor_jax import AnchorConfig, backends, processes
from anchor_jax.bench import op, suite
from anchor_jax.verify import MismatchError
from tests import support

SMALL = ("--tokens=2048", "--heads=2", "--kv-heads=1", "--head-dim=64", "--repeats=1")


class BenchTest(absltest.TestCase):
    def test_op(self):
        plot = support.scratch(self) / "plot.png"
        (row,) = support.command_json("bench", *SMALL, "--density=0.6", "--plot", plot)["results"]
        self.assertEqual(row["inputs"], "synthetic")
        self.assertAlmostEqual(row["density"], 0.6, delta=0.006)
        speedup = min(row["baseline_seconds"].values()) / row["seconds"]
        self.assertAlmostEqual(row["share_of_limit"], speedup * row["density"])
        flops = 2 * 4 * 64 * row["density"] * 2048 * 2049 / 2
        self.assertAlmostEqual(row["tflops"] * 1e12 * row["seconds"] / flops, 1)
        self.assertSameElements(
            row["stage_seconds"], ["anchor", "anchor and selection", "attention"]
        )
        self.assertStartsWith(plot.read_bytes(), b"\x89PNG")

    def test_a_wrong_answer_gets_no_figure(self):
        right = op.anchor_attention
        with (
            mock.patch.object(op, "anchor_attention", lambda *a, **k: 1.1 * right(*a, **k)),
            self.assertRaisesRegex(MismatchError, "sampled rows are off"),
        ):
            op.run(op.Case(2048, None, 2, 1, 64), AnchorConfig(theta=6), np.dtype("f4"), None, 1)

    @absltest.skipUnless(jax.default_backend() == "cpu", "PyTorch is the CPU's baseline")
    def test_a_python_without_torch(self):
        python = support.scratch(self) / "python"
        python.write_text("#!/bin/sh\necho \"No module named 'torch'\" >&2; exit 1\n")
        python.chmod(0o755)
        with (
            self.assertRaisesRegex(ValueError, "could not run PyTorch: No module"),
            op._torch_timer(str(python), op.CPU_CASES[0], np.dtype("f4")) as timer,
        ):
            timer()

    def test_whole_model_reaches_the_density(self):
        flags = ("--model", support.tiny_folder(), "--tokens=1024", "--step=1", "--repeats=1")
        status, out, _ = support.command("bench", *flags, "--density=0.8")
        self.assertEqual(status, 0)
        self.assertRegex(out, r"density +0\.(79|80)")

    def test_the_suite_survives_a_hang_and_uses_the_fastest_candidate(self):
        folder, calls = support.scratch(self), []

        def child(arguments, _):
            calls.append(" ".join(arguments))
            if '"route": "signal"' in calls[-1]:
                return {"error": "no result in 45 s"}
            return {"results": [{"seconds": 1 if '"stages": 4' in calls[-1] else 2}]}

        with (
            mock.patch.object(processes, "run_json", child),
            mock.patch.object(backends.Target, "here", lambda: backends.Target("cuda", 9)),
        ):
            steps = suite.run(folder, "mosaic", seconds=600)
        saved = (folder / "results.jsonl").read_text().splitlines()
        self.assertEqual([json.loads(line) for line in saved], steps)
        self.assertLen(steps, 1 + 6 + len(op.GPU_CASES) + 1)
        self.assertIn("random-llama-3.1-8b", calls[-1])
        self.assertIn('"stages": 4, "route": "wait"', calls[-1])


if __name__ == "__main__":
    absltest.main()
