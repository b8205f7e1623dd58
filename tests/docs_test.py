"""Runs the Python examples of the manual, with a tiny checkpoint in place of the real one."""

import re

from absl.testing import absltest, parameterized

from tests import support


class DocsTest(parameterized.TestCase):
    @parameterized.parameters("README.md", "docs/attention.md", "docs/models.md", "docs/tuning.md")
    def test_examples_run(self, page):
        examples = re.findall(r"```python\n(.*?)```", (support.ROOT / page).read_text(), re.DOTALL)
        self.assertNotEmpty(examples)
        names = {}
        for example in examples:
            exec(example.replace(support.SMOLLM2, support.tiny_folder()), names)


if __name__ == "__main__":
    absltest.main()
