from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import KVCache, backends
from anchor_jax.backends import xla_few_rows
from anchor_jax.core.mask import Mask
from anchor_jax.core.scoring import Scoring
from anchor_jax.op.decoding import attend_to_cache
from anchor_jax.op.dense import dense_attention, has_cudnn
from anchor_jax.testing.few_rows import Problem
from anchor_jax.testing.synthetic import striped_inputs
from tests.backends.suite import dense_float64


def as_on_a_gpu():
    return mock.patch.object(jax.lax, "platform_dependent", lambda *x, default, **_: default(*x))


class DenseTest(parameterized.TestCase):
    @parameterized.parameters((1, [1299, 3]), (40, [1000, 0]), (700, [555, 100]), (1300, [0, 0]))
    def test_offsets_and_lengths(self, length, offsets):
        query, key, value = map(np.array, striped_inputs(0, (2, 1300, 4, 8), 2, jnp.float32))
        query, stops = query[:, :length], np.add(offsets, [length, length // 3 + 1])
        for b, stop in enumerate(stops):
            key[b, stop:] = value[b, stop:] = np.nan
        mask = Mask(np.array(offsets), stops)
        cache = KVCache(*(np.stack([x * np.nan, x]) for x in (key, value)), stops)
        out, decoded = (
            jax.jit(dense_attention)(query, key, value, mask),
            jax.jit(attend_to_cache)(query, cache, 1, mask, Scoring.usual(query.shape[3])),
        )
        chex.assert_equal_shape([query, out, decoded])
        for b, (offset, stop) in enumerate(zip(offsets, stops, strict=True)):
            rows = stop - offset
            want = dense_float64(query[b, :rows, 2], key[b, :stop, 1], value[b, :stop, 1], offset)
            np.testing.assert_allclose(out[b, :rows, 2], want, atol=2e-5)
            np.testing.assert_allclose(decoded[b, :rows, 2], want, atol=2e-5)

    @parameterized.parameters(
        (8, 128, True), (8, 72, True), (8, 256, False), (9, 256, True), (10, 192, True),
        (9, 264, False), (9, 100, False), (7, 64, False),
    )  # fmt: skip
    def test_cudnn_takes_every_head_size_that_it_can(self, major, head_dim, want):
        with mock.patch.object(backends.Target, "here", lambda: backends.Target("cuda", major)):
            self.assertEqual(has_cudnn(jnp.bfloat16, head_dim), want)

    @parameterized.parameters(None, 550)
    def test_a_gpus_loop_over_the_cache(self, window):
        spans = ((1290, 1299), (3, 7), (700, 709))
        problem = Problem(jnp.float32, 8, 9, spans, capacity=1300, cuts=(5, 1294), window=window)
        with as_on_a_gpu(), mock.patch.object(xla_few_rows, "_TILE", 500):
            problem.verify("xla")

    def test_a_gpus_loop_over_dense_tiles(self):
        problem = Problem(jnp.float32, 8, 600, ((500, 1100), (3, 7)), capacity=1300)
        query, cache, layer, mask, _ = problem.arguments
        with as_on_a_gpu():
            out = dense_attention(query, cache.keys, cache.values, mask, layer=layer)
        problem.verify_output(out)

    def test_builds_no_square_array(self):
        x = jax.ShapeDtypeStruct((1, 32768, 1, 16), jnp.float32)
        compiled = jax.jit(dense_attention).lower(x, x, x, Mask.causal(np.array([32768]))).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 32768**2 / 16)

    @parameterized.parameters((700, [555, 100], None), (250, [1050, 0], 1))
    @pytest.mark.slow
    def test_the_gradient_of_several_tiles_is_jaxs(self, length, offsets, layer):
        query, key, value = striped_inputs(0, (2, 1300, 4, 8), 2, jnp.float32)
        stops = np.add(offsets, [length, length // 3])
        mask = Mask(np.array(offsets), stops)
        positions = np.asarray(mask.positions(length))
        is_real = (positions < stops[:, None])[..., None, None]

        def ours(query, key, value):
            is_key = (np.arange(1300) < stops[:, None])[..., None, None]
            padded = [jnp.where(is_key, x, np.nan) for x in (key, value)]
            if layer is not None:
                padded = [jnp.stack([-x, x]) for x in padded]
            return dense_attention(query, *padded, mask, layer=layer)

        def theirs(*arrays):
            sees = np.arange(1300) <= positions[:, None, :, None]
            return jax.nn.dot_product_attention(*arrays, mask=sees)

        def slopes(attend):
            loss = jax.grad(lambda *x: jnp.sin(jnp.where(is_real, attend(*x), 0)).sum(), (0, 1, 2))
            return jax.jit(loss)(query[:, :length], key, value)

        chex.assert_trees_all_close(slopes(ours), slopes(theirs), atol=1e-4, rtol=1e-4)

    @parameterized.named_parameters(
        ("whole", None, {}),
        ("whole_in_16_bits", None, {}, jnp.bfloat16),
        ("few_rows", 256, {}),
        ("continuation", 4096, {}),
        ("sliding_window", None, {"sliding_window": 4096}),
        ("segments", None, {"segments": np.zeros((1, 2**20), np.int32)}),
    )
    @pytest.mark.slow
    def test_a_gradient_keeps_no_scores(self, rows, features, dtype=jnp.float32):
        keys = 2**20
        rows = rows or keys
        query, key = (jax.ShapeDtypeStruct((1, n, 1, 16), dtype) for n in (rows, keys))
        mask = Mask(np.int32([keys - rows]), np.int32([keys]), **features)
        slopes = jax.grad(lambda *x: jnp.square(dense_attention(*x)).sum(), (0, 1, 2))
        compiled = jax.jit(slopes).lower(query, key, key, mask).compile()
        like_keys = 6 if rows < keys else 12
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, like_keys * keys * 16 * 4)


if __name__ == "__main__":
    absltest.main()
