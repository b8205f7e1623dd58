import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig, anchor_attention
from anchor_jax.testing import assert_matches_reference, reference_attention, striped_inputs

CONFIG = AnchorConfig(theta=4.0, step=1)
op = functools.partial(anchor_attention, config=CONFIG)


def inputs(dtype=jnp.float32):
    return striped_inputs(0, (1, 900, 2, 16), 1, dtype, step=1)


class AssertionTest(parameterized.TestCase):
    def test_with_nothing_dropped_the_reference_is_causal_attention(self):
        got = reference_attention(*inputs(), config=AnchorConfig(theta=np.inf), scale=0.1)
        with jax.default_matmul_precision("highest"):
            want = jax.nn.dot_product_attention(*inputs(), scale=0.1, is_causal=True)
        chex.assert_trees_all_close(got, want, atol=2e-5)

    @parameterized.parameters(jnp.float32, jnp.bfloat16)
    @pytest.mark.slow
    def test_the_op_passes_and_near_misses_do_not(self, dtype):
        assert_matches_reference(op, *inputs(dtype), config=CONFIG)
        for wrong in (
            functools.partial(jax.nn.dot_product_attention, is_causal=True),
            functools.partial(anchor_attention, config=AnchorConfig(theta=3.0, step=1)),
            lambda *x: 1.03 * op(*x),
            lambda *x: op(*x).at[0, 5, 1, 0].set(jnp.nan),
            lambda *x: op(*x)[0],
        ):
            with self.assertRaisesRegex(AssertionError, "the output"):
                assert_matches_reference(wrong, *inputs(dtype), config=CONFIG)

    def test_an_offset_and_a_length(self):
        query, key, value = inputs()
        where = {"q_offset": 500, "key_value_seq_lengths": [800]}
        arrays = query[:, 500:], key, value
        assert_matches_reference(functools.partial(op, **where), *arrays, config=CONFIG, **where)
        self.assertFalse(reference_attention(*arrays, **where)[0, 300:].any())
        with self.assertRaisesRegex(ValueError, "q_offset must give"):
            reference_attention(*arrays)


if __name__ == "__main__":
    absltest.main()
