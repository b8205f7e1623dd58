"""The API reference is that of the code."""

from absl.testing import absltest

from docs import make_api


class ApiTest(absltest.TestCase):
    def test_the_page_is_up_to_date(self):
        self.assertMultiLineEqual(
            make_api.PAGE.read_text(encoding="utf-8"),
            make_api.page(),
            "run: python -m docs.make_api",
        )

    def test_every_public_name_has_a_docstring(self):
        entries = [x for module in make_api.MODULES for x in make_api.entries_of(module)]
        self.assertContainsSubset({"anchor_attention", "Llama.prefill"}, {x.name for x in entries})
        self.assertEmpty([x.name for x in entries if not x.docstring])

    def test_a_docstring_becomes_markdown(self):
        docstring = (
            "Adds.\n\n    add(1, 2)\n\n    add(3, 4)\n\nIt is exact,\nalways.\n\n"
            "Args:\n    x, y: An `int | float`,\n        or [B]: any.\n    z: Unused.\n\n"
            "Returns:\n    The sum."
        )
        self.assertMultiLineEqual(
            make_api.markdown(docstring),
            "Adds.\n\n```py\nadd(1, 2)\n\nadd(3, 4)\n```\n\nIt is exact,\nalways.\n\n"
            "| Argument | |\n|---|---|\n| `x`, `y` | An `int \\| float`, or [B]: any. |\n"
            "| `z` | Unused. |\n\n**Returns:** The sum.",
        )


if __name__ == "__main__":
    absltest.main()
