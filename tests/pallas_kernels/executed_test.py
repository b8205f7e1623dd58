"""The compiled kernels' own PTX, executed with no GPU, against the reference. All is synthetic."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig, anchor_attention, backends, select_stripes
from anchor_jax.core import bits
from anchor_jax.pallas_kernels import sampling
from anchor_jax.pallas_kernels.blocks import Group, Operands
from anchor_jax.testing.synthetic import striped_inputs
from anchor_jax.testing.verify import relative_error, verify
from tests import deviceless, executor
from tests.backends import suite
from tests.executor.compiler import compile_kernel

gpu = functools.cache(executor.Gpu)
BACKEND = {"H100": "mosaic"}  # Every other GPU's is mosaic_mma.
LIMITS = {"theta": AnchorConfig(theta=7.0), "budget": AnchorConfig(budget=0.2)}
DTYPES = ("bfloat16", "float16")


def driver(name, backend=None, **options):
    return gpu(name).driver(backend or BACKEND.get(name, "mosaic_mma"), **options)


def named(*cases):
    return parameterized.named_parameters(("_".join(map(str, case)), *case) for case in cases)


class ExecutedSuite(suite.BackendSuite):
    examples = 3

    @property
    def implementation(self):
        return dataclasses.replace(driver(self.gpu), groups_per_launch=1)


@deviceless.needs_compiler
class HopperSuiteTest(ExecutedSuite, absltest.TestCase):
    gpu, dtype, head_dim = "H100", jnp.bfloat16, 128


@deviceless.needs_compiler
class AmpereSuiteTest(ExecutedSuite, absltest.TestCase):
    gpu, dtype, head_dim = "A100", jnp.float16, 32


@deviceless.needs_compiler
class RaggedTest(parameterized.TestCase):
    """Each case is a batch with offsets and lengths on no boundary, and NaN in its padding."""

    def check(self, implementation, dtype, head_dim, config):
        arrays, where = suite.ragged(dtype, head_dim, config.step)
        result = verify(*arrays, config, implementation, **where)
        self.assertBetween(result.density[0, 0], 0.2, 0.95)

    @named(
        ("H100", "bfloat16", 128, "budget"),
        ("H100", "float16", 64, "theta"),
        ("A100", "bfloat16", 128, "budget"),
        ("L4", "bfloat16", 16, "theta"),
    )
    @pytest.mark.oldest_jax
    def test_default_tiling_in_each_jax(self, name, dtype, head_dim, limit):
        self.check(driver(name), dtype, head_dim, LIMITS[limit])

    # With those above, Hopper has every dtype with every head size and limit.
    @named(
        ("H100", "bfloat16", 64, "budget"),
        ("H100", "bfloat16", 64, "theta"),
        ("H100", "bfloat16", 128, "theta"),
        ("H100", "float16", 64, "budget"),
        ("H100", "float16", 128, "budget"),
        ("H100", "float16", 128, "theta"),
        ("A100", "bfloat16", 32, "budget"),
        ("A100", "float16", 32, "theta"),
        ("A100", "float16", 128, "theta"),
        ("L4", "bfloat16", 64, "theta"),
        ("L4", "float16", 16, "budget"),
        ("L4", "float16", 64, "budget"),
        ("B200", "bfloat16", 128, "budget"),
        ("RTX 5090", "float16", 64, "theta"),
    )
    def test_default_tiling(self, name, dtype, head_dim, limit):
        self.check(driver(name), dtype, head_dim, LIMITS[limit])

    @parameterized.parameters(itertools.product(("H100", "L4"), (96, 256)))
    def test_head_sizes_96_and_256_with_segments_and_gradients(self, name, head_dim):
        arrays, where = suite.ragged("bfloat16", head_dim, 2)
        where["segment_ids"] = np.tile(suite.runs(70, 1050, length=1100), (2, 1))
        config = AnchorConfig(budget=0.2, step=2)
        result = verify(*arrays, config, driver(name), gradients=name == "H100", **where)
        self.assertBetween(result.density[0, 0], 0.2, 0.95)

    @parameterized.parameters(*DTYPES)
    def test_scores_that_keep_outgrowing_their_rows_top(self, dtype):
        """By a nat a tile in some rows and thirty in others, which takes both ways of `lazy.py`."""
        query, key, value = map(np.array, striped_inputs(0, (1, 768, 1, 128), 1, dtype, 2))
        query, key[..., 0] = query[:, 512:], np.arange(768)[:, None] // 64 * 8
        query[..., 0] = np.resize([0, 1.5, 42, -9, 0, 0, 6], 256)[:, None]
        it = driver("H100", tiling=(256, 64, 4))
        verify(query, key, value, AnchorConfig(theta=np.inf, step=2), it, q_offset=512)

    def test_lists_longer_than_a_chunk_of_the_expansion(self):
        random, it, keys = np.random.default_rng(0), driver("H100"), 9000
        codes = random.integers(16, size=(2, keys)) * (random.random((2, keys)) < [[0.3], [0.4]])
        planes = bits.pack(codes[None, :, None, None] >> np.arange(4)[:, None] & 1 > 0)
        group = Group(offset=0, start=8704, stop=8999, say_stop=8999, low=300, high=8576)
        settings = {"keys": keys, "kv_heads": 1, "nats": 2.0, "has_lead_in": True}
        lists = it.kernels.expand_lists(
            planes, np.int32([[group]]), jnp.int32(0), **settings, options=it.options
        )
        np.testing.assert_array_equal(np.argsort(lists.ranks), [1, 0])  # The longer one first.
        for ids, dropped, _, biases, mine in zip(*map(np.asarray, lists), codes, strict=True):
            mine = np.r_[[0] * 172, [1] * 128, mine[300:8576], [1] * 423]
            want = np.flatnonzero(mine)
            self.assertEqual(dropped, 8999 - len(want))
            entries = dropped % 128 + np.arange(len(want))
            np.testing.assert_array_equal(ids[: entries[-1] + 1], [0] * entries[0] + list(want))
            np.testing.assert_array_equal(biases[entries], (mine[want] - 1) / 4)

    def test_a_fault_stays_in_its_segment(self):
        suite.assert_segments_keep_their_gradients(driver("H100"), jnp.bfloat16, cap=9.0)

    def test_more_probes_than_one_sweep_takes(self):
        self.check(driver("L4"), "bfloat16", 128, AnchorConfig(budget=0.2, step=4, probes=8))

    def test_probes_under_a_theta_with_a_wide_step(self):
        self.check(driver("H100"), "bfloat16", 64, AnchorConfig(theta=6.0, step=9, probes=4))

    def test_a_whole_prompt_with_several_heads(self):
        arrays = striped_inputs(0, (1, 1200, 6, 64), 1, jnp.bfloat16)
        verify(*arrays, AnchorConfig(budget=0.5), driver("H100"), fused=True)

    def test_the_fallback_on_hopper(self):
        self.check(driver("H100", "mosaic_mma"), "bfloat16", 32, LIMITS["budget"])

    @parameterized.parameters(itertools.product(("H100", "A100"), (64, 128), (1, 2)))
    def test_other_tilings(self, name, head_dim, place):
        tiling = driver(name).options.offers(head_dim)[place]
        arrays, where = suite.ragged("bfloat16", head_dim, 4)
        config = LIMITS["budget"]
        stripes = select_stripes(*arrays[:2], config=config, implementation="xla", **where)
        got, want = (
            np.float32(anchor_attention(*arrays, stripes=stripes, implementation=x, **where))
            for x in (driver(name, tiling=tiling), "xla")
        )
        self.assertLess(relative_error(got, want), 1e-2)


@deviceless.needs_compiler
class SelectionTest(parameterized.TestCase):
    """The selection kernel alone, with as many lists as a long prompt gives them."""

    KEYS, HEAD_DIM = 2300, 128

    def problem(self, step, lists):
        """A run on inputs that are exact in bfloat16; each key's margins; and the candidates."""
        random = np.random.default_rng(0)
        key = random.integers(-4, 5, (1, self.KEYS, 1, self.HEAD_DIM)) / 2
        origin = random.integers(-1, 2, (1, 1, self.HEAD_DIM)) / 2
        weights = random.integers(-8, 9, (1, 1, 2, step, lists, self.HEAD_DIM)) / 32
        weights[:, :, 1] /= 16
        levels = random.normal(5, 1, (1, 1, step, lists))
        stops = np.sort(random.integers(128, self.KEYS + 1, (1, lists)))
        centred = key[0, :, 0] - origin[0]
        margins = weights[0, 0, 0] @ centred.T + weights[0, 0, 1] @ centred.T**2
        margins = (margins - np.float32(levels)[0, 0, :, :, None]).swapaxes(0, 1)
        # A group for each list, in one launch.
        weights = np.einsum("bkpsld->bklspd", weights)[:, :, None, :, None]
        levels = levels.swapaxes(2, 3)[:, :, None, :, None, :, None]
        groups = np.zeros((1, lists, 6), np.int32)
        groups[..., 4], groups[..., 5] = 128, stops

        def planes(it, seeds=None):
            tests = (np.float32(weights), np.float32(levels), None, seeds)
            sweeps = it.kernels.lay_out(*tests, options=it.options)
            given = (jnp.bfloat16(key), np.float32(origin), sweeps, groups, jnp.int32(0))
            return it.kernels.select_keys(*given)[0, 0]

        ids = np.arange(self.KEYS)
        return planes, margins, (ids >= 128) & (ids < stops.T)

    SHAPES = (("H100", 4, 72), ("H100", 7, 20), ("H100", 32, 9), ("L4", 4, 40), ("L4", 13, 5))

    @parameterized.parameters(*SHAPES)
    def test_select(self, name, step, lists):
        planes, margins, is_candidate = self.problem(step, lists)
        kept = bits.unpack(planes(driver(name))[:, 0], self.KEYS)
        largest = margins.max(1)
        is_clear = is_candidate & (np.abs(largest) > 1e-4)
        np.testing.assert_array_equal(np.asarray(kept)[is_clear], largest[is_clear] >= 0)
        self.assertBetween((largest >= 0).mean(), 0.05, 0.95)

    @parameterized.parameters(*SHAPES)
    def test_sample(self, name, step, lists):
        planes, margins, is_candidate = self.problem(step, lists)
        seeds = np.random.default_rng(1).integers(-(2**31), 2**31, (1, lists), np.int32)
        ids, largest = jnp.arange(self.KEYS), margins.max(1)
        got = bits.numbers_at(planes(driver(name), seeds[None]), ids)
        want = np.asarray(sampling.sampled_codes(jnp.float32(largest), ids[None], seeds.T))
        is_clear = is_candidate & (np.abs(2 * largest % 1 - 0.5) > 1e-3)
        np.testing.assert_array_equal(got[is_clear], want[is_clear])
        self.assertContainsSubset(range(5), want[is_clear])

    def test_the_same_input_gives_the_same_stripes_in_any_order(self):
        it, results = driver("H100"), []
        query, key, _ = striped_inputs(0, (1, 1700, 2, 64), 1, jnp.bfloat16)
        self.addCleanup(setattr, gpu("H100"), "seed", 0)
        for seed in (1, 2):
            gpu("H100").seed = seed
            stripes = select_stripes(query[:, 1536:], key, q_offset=1536, implementation=it)
            results.append(np.asarray(stripes.weights()))
        np.testing.assert_equal(*results)
        self.assertBetween((results[0][..., 128:1408] > 0).mean(), 0.1, 0.9)


@deviceless.needs_compiler
class CostTest(absltest.TestCase):
    """What the tuning is for, as far as it can be counted."""

    def test_a_budget_on_hopper(self):
        device = gpu("H100")
        device.counts.clear()
        query, key, value = striped_inputs(0, (1, 2048, 1, 128), 1, jnp.bfloat16)
        where = {"q_offset": 1536, "implementation": device.driver("mosaic")}
        anchor_attention(query[:, 1536:], key, value, **where).block_until_ready()
        counts = dict(device.counts)
        self.assertEqual(counts["anchor_select"]["launches"], 1)  # For estimates and probes.
        self.assertEqual(sum(x["global atomics"] for x in counts.values()), 0)
        # Each of the producer's four warps, once, at the end of each of two thread blocks.
        self.assertEqual(counts["anchor_attend"]["waits for copies"], 4 * 2)

        stripes = select_stripes(query[:, 1536:], key, **where).mask().sum()
        rows = sum(-(-(stripes + 256 + reach) // 64) * 64 for reach in (256, 512))
        gathered = (512 + 2 * rows) * 256 + 4 * rows  # Queries, keys and values; and biases.
        self.assertEqual(counts["anchor_attend"]["bytes gathered"], gathered)

    def test_windows_and_segments_cost_what_they_attend(self):
        arrays = striped_inputs(0, (1, 1536, 1, 64), 1, jnp.bfloat16)
        ids = np.arange(1536)[None] // 256

        def flops(**features):
            device = gpu("H100")
            device.counts.clear()
            op = functools.partial(
                anchor_attention, implementation=device.driver("mosaic"), **features
            )
            jax.block_until_ready(jax.grad(lambda *x: op(*x).sum(), (0, 1))(*arrays))
            return {name: x["tensor core flops"] for name, x in device.counts.items()}

        # Of 128 x 128 pairs: each block's own, and the one before it where that is visible.
        for features, tiles in (({"local_window_size": 128}, 23), ({"segment_ids": ids}, 18)):
            counted = flops(**features)
            for name, matmuls in (("attend", 2), ("dquery", 3), ("dkeys", 4)):
                self.assertBetween(
                    counted.pop(f"anchor_{name}"), 1, tiles * matmuls * 2 * 128**2 * 64
                )
            self.assertEqual(sum(counted.values()), 0)


@deviceless.needs_compiler
class AddressTest(parameterized.TestCase):
    @parameterized.parameters("H100", "A100")
    def test_rows_past_4_gib(self, name):
        """The arrays are zeros that the system never has to find memory for."""
        length, random = 2**24 + 256, np.random.default_rng(0)
        ids = np.int32([[*range(128), *range(length - 256, length)]])
        x, out = (np.zeros((1, length, 1, 128), jnp.bfloat16) for _ in range(2))
        x[0, ids[0], 0] = random.normal(size=(384, 128)) / 2
        spans, dropped = np.int32([[0, length, length - 128]]), np.int32([length - 384])
        operands = Operands(x, x, x, spans, ids, dropped, np.int32([0]), out)
        with deviceless.gpus(name):
            it = backends.named(BACKEND.get(name, "mosaic_mma")).configured()
        attend = functools.partial(it.kernels.attend_lists, step=1, scale=128**-0.5)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        kernel, _ = compile_kernel(
            name, lambda *x: attend(Operands(*x), options=it.options), *shapes[:-2]
        )
        executor.Machine(kernel).launch([*operands[:-2], np.zeros(128, np.float32), out])

        listed = x[0, ids[0], 0]
        want = suite.dense_float64(listed[-128:], listed, listed, offset=256)
        self.assertLess(relative_error(out[0, -128:, 0], want), 1e-2)


if __name__ == "__main__":
    absltest.main()
