import json

import numpy as np
import pytest
from absl.testing import absltest

from anchor_jax.bench import adapters
from anchor_jax.evaluation import texts
from anchor_jax.models import Llama, Tokenizer
from tests import support

TOKENS = np.arange(5)


class AdaptersTest(absltest.TestCase):
    def python_that_prints(self, by_setting):
        """A stand-in for transformers. It takes `seconds`, or does not fit for None."""
        lines = ["#!/bin/sh", 'case "$(cat)" in']
        for every, seconds in by_setting.items():
            found = seconds and {"seconds": seconds, "loss": 2.5, "process_bytes": 3 * 10**9}
            lines.append(f"""*'"recomputes_every": {every}'*) echo '{json.dumps(found)}';;""")
        python = support.scratch(self) / "python"
        python.write_text("\n".join([*lines, "*) echo No such setting >&2; exit 1;;", "esac\n"]))
        python.chmod(0o755)
        return str(python)

    def test_half_of_the_layers_are_checkpointed_only_if_none_does_not_fit(self):
        for given in ({0: 4, 1: 6}, {0: None, 2: 5, 1: 6}, {0: None, 2: None, 1: None}):
            python = self.python_that_prints(given)
            found = adapters.by_transformers(python, "tiny", "float32", TOKENS, 1)
            self.assertEqual([x and x["seconds"] for x in found.values()], [*given.values()])

    def test_a_failure_is_not_taken_for_a_lack_of_memory(self):
        with self.assertRaisesRegex(ValueError, "could not run transformers: No such setting"):
            adapters.by_transformers(self.python_that_prints({}), "tiny", "float32", TOKENS, 1)

    @pytest.mark.slow
    def test_the_command(self):
        folder = support.tiny_folder()
        python = self.python_that_prints({0: None, 2: 5, 1: 6})
        flags = ("--model", folder, "--tokens", 40, "--repeats", 1, "--torch-python", python)
        (row,) = support.command_json("bench", "--adapters", *flags)["results"]

        model, tokenizer = (
            Llama.from_pretrained(folder, "float32"),
            Tokenizer.from_pretrained(folder),
        )
        tokens = texts.first_tokens(texts.read(None), tokenizer, model.config, 40)
        np.testing.assert_allclose(row["loss"], model.loss(tokens[None]), 1e-5)
        self.assertEqual(row["speedup_over_transformers"], 5 / row["seconds"])
        cells = {name: rest for name, *rest in adapters.table(row | {"seconds": 2})}
        self.assertEqual(cells["transformers, no checkpointing"][0], "does not fit")
        wanted = ["6.0 s", "3.00x", "2.5000", "3.0 GB", ""]
        self.assertEqual(cells["transformers, all checkpointed"], wanted)

    def test_flags_that_it_would_not_read(self):
        for flags in (["--decode"], ["--backward"], ["--prompts", 2], ["--density", 0.5]):
            status, _, error = support.command("bench", "--adapters", *flags)
            self.assertNotEqual(status, 0)
            self.assertIn(f"{flags[0]} does not go with --adapters", error)


if __name__ == "__main__":
    absltest.main()
