import json
from unittest import mock

import pytest
from absl.testing import absltest

from anchor_jax.bench import prompts
from anchor_jax.models import generate
from tests import support
from tests.models import batching_test, generation_test


class PromptsTest(absltest.TestCase):
    def python_that(self, does):
        python = support.scratch(self) / "python"
        python.write_text(f"#!/bin/sh\ncat > /dev/null\n{does}\n")
        python.chmod(0o755)
        return str(python)

    def run_on(self, given, python):
        model, tokenizer = generation_test.tiny(), batching_test.tokenizer()
        with mock.patch.object(prompts, "prompts_for", lambda *_: given):
            return prompts.run(model, tokenizer, "tiny", len(given), 1, python)

    def test_the_prompts_differ_and_are_ragged(self):
        found = prompts.prompts_for(batching_test.tokenizer(), 64)
        self.assertLen({*map(tuple, found)}, 64)
        self.assertGreater(len({*map(len, found)}), 20)

    @pytest.mark.slow
    def test_it_counts_the_equal_answers(self):
        given = batching_test.prompts_of(3, 7, 5)
        answers = generate(generation_test.tiny(), given, max_new_tokens=prompts.NEW_TOKENS)
        theirs = {"seconds": 2.0, "batch_size": 16, "answers": [*answers[:2], [-1]]}
        result = self.run_on(given, self.python_that(f"echo '{json.dumps(theirs)}'"))
        self.assertEqual((result["equal_one_by_one"], result["equal_transformers"]), (3, 2))
        cell = dict(prompts.table(result))["transformers, in batches of 16"]
        self.assertRegex(cell, "2.0 s, .*; 2 of 3 answers equal")

    def test_a_python_with_no_transformers(self):
        with self.assertRaisesRegex(ValueError, "could not run transformers: No module"):
            self.run_on([[1], [2]], self.python_that("echo No module >&2; exit 1"))


if __name__ == "__main__":
    absltest.main()
