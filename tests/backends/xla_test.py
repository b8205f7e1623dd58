import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig, anchor_attention
from anchor_jax.testing.synthetic import striped_inputs
from anchor_jax.testing.verify import verify
from tests.backends import suite


class Float32Test(suite.BackendSuite, absltest.TestCase):
    head_dim = 40


@pytest.mark.slow
class Bfloat16Test(suite.BackendSuite, absltest.TestCase):
    dtype = jnp.bfloat16


@pytest.mark.slow
class Float16Test(suite.BackendSuite, absltest.TestCase):
    dtype = jnp.float16


@pytest.mark.slow
class LongerTest(parameterized.TestCase):
    @parameterized.parameters(
        (4092, AnchorConfig(theta=7.0)),
        (4096, AnchorConfig(budget=0.05)),
        (4500, AnchorConfig(rule="mean", theta=9.0, step=16)),
    )
    def test_whole_prompt(self, length, config):
        arrays = striped_inputs(0, (1, length, 2, 16), 1, jnp.float32, config.step)
        result = verify(*arrays, config, "xla", fused=True)
        self.assertGreater(result.stripes.sum(-1).max(), 512 + 256)  # Wide and narrow tiles.
        self.assertLess(result.density.max(), 0.95)

    def test_a_dropped_value_is_never_read(self):
        query, key, value = striped_inputs(0, (1, 2048, 1, 16), 1, jnp.float32)
        config, query = AnchorConfig(theta=5.0), query[:, 1536:]
        result = verify(query, key, value, config, "xla", q_offset=1536)
        dropped = 128 + np.flatnonzero(~result.stripes[0, 0, 0, 128:1408])
        self.assertGreater(len(dropped), 500)
        poisoned = value.at[:, dropped].set(jnp.nan)
        out = anchor_attention(query, key, poisoned, config=config, q_offset=1536)
        np.testing.assert_allclose(out, result.out, atol=1e-5)

    def test_memory_grows_with_the_length_and_not_its_square(self):
        def temporaries(length):
            x = jax.ShapeDtypeStruct((1, length, 2, 64), jnp.float32)
            op = jax.jit(lambda *x: anchor_attention(*x, implementation="xla"))
            return op.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

        self.assertLess(temporaries(131072), 16 * temporaries(8192))


if __name__ == "__main__":
    absltest.main()
