"""Through the real lm-evaluation-harness, on local tasks.

`data/harness.json` has what the harness's own transformers model gives: see `make_golden.py`.
"""

import json

import numpy as np
from absl.testing import absltest

from tests import support
from tests.data import local_tasks


class HarnessTest(absltest.TestCase):
    def test_dense_results_are_those_of_the_transformers_model(self):
        import anchor_jax.evaluation.harness  # noqa: F401 (registers the model; slow to import)

        support.smollm2()
        arguments = f"pretrained={support.SMOLLM2},dense=True,dtype=float32"
        got = local_tasks.responses("anchor-jax", arguments, support.scratch(self))
        want = json.loads((support.DATA / "harness.json").read_text())
        self.assertEqual(got["local_generate"], want["local_generate"])
        for name in ("local_choice", "local_rolling"):
            np.testing.assert_allclose(got[name], want[name], atol=1e-3, rtol=0)

    def test_the_command(self):
        folder = local_tasks.write(support.scratch(self))
        flags = ("lm-eval", "--model", support.tiny_folder(), "--include-path", folder, "--tasks")
        found = support.command_json(*flags, "local_choice", "local_generate", "--limit=1")
        self.assertEqual(found["n-samples"]["local_choice"], {"original": 2, "effective": 1})
        self.assertIn("exact_match,none", found["results"]["local_generate"])


if __name__ == "__main__":
    absltest.main()
