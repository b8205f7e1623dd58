"""A float32 model whose prefill multiplies in bfloat16, on a CPU that is made to say it can."""

from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import absltest

from anchor_jax.models import Llama
from anchor_jax.system import hardware
from tests import support

TOKENS = support.random_tokens(4, 256) % 48


def tiny(dtype=None, is_native=True, bits=None):
    """Its checkpoint is stored in bfloat16."""
    with mock.patch.object(hardware, "is_faster_in_bfloat16", lambda: is_native):
        return Llama.from_pretrained(support.DATA / "granite", dtype, None, bits=bits)


@absltest.skipUnless(jax.default_backend() == "cpu", "a GPU's default dtype is bfloat16")
class ProductsTest(absltest.TestCase):
    def test_only_with_no_dtype_and_no_bits_on_such_a_cpu(self):
        self.assertEqual((tiny().dtype, tiny().product_dtype), ("float32", "bfloat16"))
        self.assertEqual(tiny().with_attention(None).product_dtype, "bfloat16")
        for other in (tiny("float32"), tiny(is_native=False), tiny(bits=8)):
            self.assertEqual(other.product_dtype, "float32")

    @pytest.mark.slow
    def test_it_loses_less_than_a_bfloat16_model(self):
        exact, (logits, cache) = tiny("float32").prefill(TOKENS)[0], tiny().prefill(TOKENS)
        self.assertEqual(cache.keys.dtype, "float32")
        in_bfloat16 = np.linalg.norm(tiny("bfloat16").prefill(TOKENS)[0] - exact)
        self.assertBetween(np.linalg.norm(logits - exact), in_bfloat16 / 100, in_bfloat16)

    def test_all_the_logits_stay_in_float32(self):
        np.testing.assert_allclose(tiny()(TOKENS), tiny("float32")(TOKENS), atol=1e-5)

    def test_a_step_too_small_for_bfloat16_is_not_rounded_away(self):
        models = tiny(), tiny("float32")
        self.assertEqual(models[0].product_dtype, "bfloat16")
        for model in models:
            model.layers.mlp.up_proj.weight[...] *= 1 + 2**-10
        self.assertEqual(models[0].product_dtype, "float32")
        np.testing.assert_allclose(*(x.prefill(TOKENS)[0] for x in models), atol=1e-5)


if __name__ == "__main__":
    absltest.main()
