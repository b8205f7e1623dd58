"""The experts as a GPU runs them, here on any device, against the way that a CPU does."""

import functools
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax.models import Llama
from anchor_jax.models.decoder import experts
from anchor_jax.models.decoder.experts import Experts
from anchor_jax.tuning import quzo
from tests import support

LAYER = 1
FEW, MANY = 3, 301  # Tokens that go by pairs, and by tiles in two pieces.


@functools.cache
def mlp(bits=None, dtype="float32"):
    return Llama.from_pretrained(support.DATA / "qwen3_moe", dtype, None, bits=bits).layers.mlp


@functools.partial(jax.jit, static_argnums=0)
def mixed(way, module, rows):
    with mock.patch.multiple(experts, _TOKENS_AT_ONCE=256, _TILES_AT_ONCE=3):
        return way(module, module._route(rows, LAYER), LAYER)


def rows_of(count, seed=0, dtype="float32"):
    return np.random.default_rng(seed).normal(size=(count, 32)).astype(jnp.dtype(dtype))


def assert_close(got, want, share=1e-5):
    for x, y in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert np.abs(y).max() > 0
        np.testing.assert_allclose(x, y, atol=share * np.abs(y).max(), rtol=0)


class ExpertsTest(parameterized.TestCase):
    @parameterized.product(count=(FEW, MANY), kind=("float32", "bfloat16", "4 bits", "perturbed"))
    @pytest.mark.slow
    def test_both_ways_agree(self, count, kind):
        dtype = "bfloat16" if kind == "bfloat16" else "float32"
        module = mlp(None if kind == dtype else 4, dtype)
        if kind == "perturbed":
            module = quzo.perturbed(module, jax.random.key(0), 0.01, 8)
        got, want = (
            mixed(way, module, rows_of(count, dtype=dtype))
            for way in (Experts._branchless, Experts._skipping)
        )
        assert_close(got, want, 2e-2 if kind == "bfloat16" else 1e-5)

    def test_all_tokens_may_choose_the_same_experts(self):
        rows = np.repeat(rows_of(1), MANY, 0)
        assert_close(*(mixed(x, mlp(), rows) for x in (Experts._branchless, Experts._skipping)))

    @parameterized.parameters(FEW, MANY)
    @pytest.mark.slow
    def test_gradients_agree(self, count):
        def slopes(way):
            loss = jax.grad(lambda *x: jnp.square(mixed(way, *x)).sum(), (0, 1))
            return jax.jit(loss)(mlp(), rows_of(count))

        assert_close(slopes(Experts._branchless), slopes(Experts._skipping))

    @parameterized.parameters(FEW, MANY)
    def test_no_row_depends_on_another_by_a_bit(self, count):
        rows = rows_of(count)
        want = mixed(Experts._branchless, mlp(), rows)
        for others in (rows_of(count, seed=1), np.full_like(rows, np.nan)):
            others[1::2] = rows[1::2]
            chex.assert_trees_all_equal(mixed(Experts._branchless, mlp(), others)[1::2], want[1::2])

    @parameterized.parameters(1, 16, 700)
    def test_tiles_hold_each_pair_once_and_one_chosen_expert_each(self, height):
        random = np.random.default_rng(0)
        for chosen in (random.integers(16, size=999), np.full(500, 3), np.array([9, 2])):
            tiles = jax.jit(experts._tiles, static_argnums=(1, 2))(chosen, 16, height)
            owners, pairs = map(np.asarray, tiles)
            rows, columns = np.nonzero(pairs < len(chosen))
            np.testing.assert_array_equal(np.sort(pairs[rows, columns]), np.arange(len(chosen)))
            np.testing.assert_array_equal(chosen[pairs[rows, columns]], owners[rows])
            self.assertContainsSubset(owners, chosen)
            self.assertLessEqual(pairs.size, len(chosen) + 16 * height)


if __name__ == "__main__":
    absltest.main()
