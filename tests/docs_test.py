"""Runs the Python examples of the manual, with a tiny checkpoint in place of the real one."""

import re

import chex
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

from anchor_jax.models import Llama
from anchor_jax.models.runtime.llama import weights_of
from tests import support

HOST_RECIPE = "## Measure and calibrate a MaxText model"  # host_test.py runs it.


class DocsTest(parameterized.TestCase):
    @parameterized.parameters(
        "README.md",
        "docs/attention.md",
        "docs/models.md",
        "docs/tuning.md",
        "docs/recipes.md",
        "docs/conversations.md",
        "docs/devices.md",
        "docs/calibration.md",
        "CHANGELOG.md",
    )
    @pytest.mark.slow
    def test_examples_run(self, page):
        text = (support.ROOT / page).read_text(encoding="utf-8").partition(HOST_RECIPE)[0]
        examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
        self.assertNotEmpty(examples)
        names = {}
        for example in examples:
            example = example.replace("[:27000]", "[:300]")  # Its tokens are bytes.
            exec(example.replace(support.SMOLLM2, support.tiny_folder()), names)
        if page == "README.md":
            self.check_layer(names["layer"], names["y"])
        if page == "docs/recipes.md":
            self.check_tokamax_scale(names["tokamax"], names["anchored"], names["query"])
        if page == "CHANGELOG.md":
            self.check_upgrade(names["upgraded"])

    def check_layer(self, layer, y):
        """It takes an input and nothing more, and is Flax's own causal layer on a short one."""
        chex.assert_tree_all_finite(y)
        x = np.random.default_rng(0).normal(size=(1, 16, 512)).astype(np.float32)
        stock = nnx.MultiHeadAttention(8, 512, decode=False, precision="highest", rngs=nnx.Rngs(0))
        chex.assert_trees_all_close(layer(x), stock(x, is_causal=True), atol=1e-2)

    def check_tokamax_scale(self, tokamax, anchored, x):
        """A scale that is not a Python number counts too."""
        ours, theirs = (
            tokamax.dot_product_attention(
                x, x, x, scale=scale, is_causal=True, implementation=implementation
            )
            for scale, implementation in ((np.float32(0.01), [anchored]), (0.01, "xla"))
        )
        chex.assert_trees_all_close(ours, theirs, atol=1e-2)

    def check_upgrade(self, upgraded):
        """Each part of a layer used to lie directly under `layers`, by its checkpoint's name."""
        model = Llama.from_pretrained(support.DATA / "qwen3", "float32")
        old = {"layers": {}}
        for name, x in weights_of(model).items():
            part, _, kind = name.partition(".")
            if part in ("embed_tokens", "lm_head"):
                old[part] = x
            else:
                (old if part == "norm" else old["layers"]).setdefault(part, {})[kind] = x
        chex.assert_trees_all_equal(upgraded(old), nnx.to_pure_dict(nnx.state(model)))


if __name__ == "__main__":
    absltest.main()
