"""That Bazel runs every test, and the wheel holds every package."""

import re
import tomllib

from absl.testing import absltest

from tests import support

ROOT = (support.ROOT / "BUILD").resolve().parent  # The checkout, even from Bazel's runfiles.


class BuildTest(absltest.TestCase):
    def test_each_test_file_has_a_target(self):
        targets = re.findall(r'"(\w+_test)",', (ROOT / "BUILD").read_text())
        self.assertCountEqual(targets, [path.stem for path in ROOT.glob("tests/*_test.py")])

    def test_each_package_is_listed(self):
        folders = [x.parent for x in (ROOT / "anchor_jax").glob("**/__init__.py")]
        names = {".".join(x.relative_to(ROOT).parts) for x in folders}
        for linked in ("models", "pallas_kernels"):
            folders = [x.parent for x in (ROOT / linked).glob("**/__init__.py")]
            names |= {".".join(("anchor_jax", *x.relative_to(ROOT).parts)) for x in folders}
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())
        self.assertCountEqual(project["tool"]["setuptools"]["packages"], names)


if __name__ == "__main__":
    absltest.main()
