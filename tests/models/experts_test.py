"""The experts as a GPU runs them, here on any device, against the way that a CPU does.

The gradients of both are held to those of a plain sum over all the experts.
"""

import functools
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax.models import Llama
from anchor_jax.models.decoder import grouped, grouped_gradient
from anchor_jax.models.decoder.grouped import Matrices, Stack
from anchor_jax.tuning import quzo
from tests import support

LAYER = 1
FEW, MANY = 3, 301  # Tokens that go by pairs, and by tiles in two pieces.


@functools.cache
def mlp(bits=None, dtype="float32"):
    return Llama.from_pretrained(support.DATA / "qwen3_moe", dtype, None, bits=bits).layers.mlp


def sliced(module):
    return jax.tree.map(lambda x: x[LAYER], module)


@functools.partial(jax.jit, static_argnums=0)
def mixed(way, module, rows):
    with mock.patch.multiple(grouped, _TOKENS_AT_ONCE=256, TILES_AT_ONCE=3):
        return way(Stack(module, LAYER), sliced(module).route(rows))


def as_on(platform):
    """Whatever is traced under it takes that platform's way through the experts."""

    def chosen(*arguments, **ways):
        return ways[platform](*arguments)

    lax = mock.Mock(wraps=jax.lax, platform_dependent=chosen)
    return mock.patch.multiple(grouped_gradient, lax=lax, _FEW_TOKENS=100, _EXPERTS_FOR_A_TILE=2)


def plainly_mixed(layer, rows):
    """Every row through every expert of a sliced layer, and then the chosen ones are added."""
    _, experts, gates = layer.route(rows)

    def one_expert(matrices):
        return matrices.down(layer.activated(matrices.gate(rows)) * matrices.up(rows))

    outs = jax.vmap(one_expert, out_axes=1)(Matrices.of(layer))  # [rows, experts, hidden]
    return (jnp.take_along_axis(outs, experts[..., None], 1) * gates[..., None]).sum(1)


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
            for way in (grouped.branchless, grouped.skipping)
        )
        assert_close(got, want, 2e-2 if kind == "bfloat16" else 1e-5)

    def test_all_tokens_may_choose_the_same_experts(self):
        rows = np.repeat(rows_of(1), MANY, 0)
        assert_close(*(mixed(x, mlp(), rows) for x in (grouped.branchless, grouped.skipping)))

    @parameterized.product(
        (
            {"platform": "cpu", "count": MANY},
            {"platform": "default", "count": FEW},
            {"platform": "default", "count": MANY},
        ),
        kind=("float32", "bfloat16", "4 bits"),
    )
    @pytest.mark.slow
    def test_gradients_are_those_of_a_plain_sum(self, platform, count, kind):
        dtype = "bfloat16" if kind == "bfloat16" else "float32"
        module = mlp(None if kind == dtype else 4, dtype)
        rows, slopes = rows_of(count, dtype=dtype), rows_of(count, 1)
        rows[count // 2 :] = rows[-1]  # Two experts get several tiles.

        def value_and_gradients(mix):
            def run(module, rows):
                out, pull_back = jax.vjp(lambda *x: mix(*x).astype(jnp.float32), module, rows)
                leaves = jax.tree.leaves((out, pull_back(jnp.asarray(slopes))))
                return [x for x in leaves if x.dtype != jax.dtypes.float0]

            return jax.jit(run)(module, rows)

        with as_on(platform):
            got = value_and_gradients(lambda x, rows: sliced(x).mixed(Stack(x, LAYER), rows))
        want = value_and_gradients(lambda x, rows: plainly_mixed(sliced(x), rows))
        for x, y in zip(got, want, strict=True):  # The scales of 4 bits are bfloat16 too.
            self.assertEqual(x.dtype, y.dtype)
            share = 3e-2 if jnp.bfloat16 in (x.dtype, rows.dtype) else 1e-5
            assert_close(np.float32(x), np.float32(y), share)

    @parameterized.parameters(FEW, MANY)
    def test_no_row_depends_on_another_by_a_bit(self, count):
        rows = rows_of(count)
        want = mixed(grouped.branchless, mlp(), rows)
        for others in (rows_of(count, seed=1), np.full_like(rows, np.nan)):
            others[1::2] = rows[1::2]
            chex.assert_trees_all_equal(mixed(grouped.branchless, mlp(), others)[1::2], want[1::2])

    @parameterized.parameters(1, 16, 700)
    def test_tiles_hold_each_pair_once_and_one_chosen_expert_each(self, height):
        random = np.random.default_rng(0)
        for chosen in (random.integers(16, size=999), np.full(500, 3), np.array([9, 2])):
            tiles = jax.jit(grouped.tiles_of, static_argnums=(1, 2))(chosen, 16, height)
            owners, pairs = map(np.asarray, tiles)
            rows, columns = np.nonzero(pairs < len(chosen))
            np.testing.assert_array_equal(np.sort(pairs[rows, columns]), np.arange(len(chosen)))
            np.testing.assert_array_equal(chosen[pairs[rows, columns]], owners[rows])
            self.assertContainsSubset(owners, chosen)
            self.assertLessEqual(pairs.size, len(chosen) + 16 * height)


if __name__ == "__main__":
    absltest.main()
