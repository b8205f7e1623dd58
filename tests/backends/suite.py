"""What every backend must do, in every dtype that it takes. Each has a subclass. All is synthetic.

Offsets and lengths are traced, so most tests share a shape and a setting, and so one compile.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from anchor_jax import AnchorConfig, anchor_attention, backends
from anchor_jax.testing import reference, synthetic
from anchor_jax.testing.verify import Tolerance, relative_error, verify

KEYS, QUERIES = 1500, 230
LAST = KEYS - QUERIES
THETA = AnchorConfig(theta=8.3, step=2)


def striped_inputs(seed, shape, kv_heads, dtype, step=4):
    """Rounded on the host, so that all dtypes share one compile."""
    arrays = synthetic.striped_inputs(seed, shape, kv_heads, step=step)
    return [np.asarray(x).astype(dtype) for x in arrays]


def kernels(name):
    """The real kernels where they can run, and otherwise the interpreter. In several launches."""
    backend, target = backends.named(name), backends.Target.here()
    interpret = backend.objection(jnp.bfloat16, 64, target) is not None
    return dataclasses.replace(backend.configured(target, interpret=interpret), groups_per_launch=1)


def ragged(dtype, head_dim, step):
    """Two sequences that continue a prefix, with NaN in all padding; and where they lie."""
    length = 1100 if step < 8 else step * 128 + 76
    query, key, value = map(np.array, striped_inputs(1, (2, length, 1, head_dim), 1, dtype, step))
    offset = length - 203
    query = query[:, offset:]
    for b, (start, stop) in enumerate([(offset, length - 23), (3, 131)]):
        query[b, stop - start :] = key[b, stop:] = value[b, stop:] = np.nan
    where = {"q_offset": [offset, 3], "key_value_seq_lengths": [length - 23, 131]}
    return (query, key, value), where


def runs(*edges, length=KEYS):
    """Segment ids [1, length] that change at `edges`. Two runs apart have the same id."""
    return (np.arange(length)[:, None] >= np.array(edges)).sum(1, dtype=np.int32)[None] % 2


def dense_float64(query, key, value, offset=0):
    scores = np.einsum("td,sd->ts", *(np.asarray(x, np.float64) for x in (query, key)))
    is_visible = np.arange(len(key)) <= offset + np.arange(len(query))[:, None]
    scores = np.where(is_visible, scores / math.sqrt(key.shape[1]), -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights @ np.asarray(value, np.float64) / weights.sum(1, keepdims=True)


def assert_segments_keep_their_gradients(implementation, dtype, head_dim=64, cap=None):
    """Whatever goes wrong in one segment, the outputs and gradients of the others stay."""
    length, edges = 700, (40, 610)
    options = {"config": AnchorConfig(budget=0.3, step=2), "logits_soft_cap": cap}
    options |= {"segment_ids": runs(*edges, length=length), "implementation": implementation}

    @jax.jit
    def passes(query, key, value, d_out, d_lse):
        op = functools.partial(anchor_attention, return_residual=True, **options)
        (out, _), pull_back = jax.vjp(op, query, key, value)
        return out, *pull_back((d_out, d_lse))

    arrays = striped_inputs(6, (1, length, 1, head_dim), 1, dtype, 2)
    clean = [*map(np.array, arrays), np.array(arrays[2]), np.ones((1, length, 1), np.float32)]
    want, huge = passes(*clean), min(1e20, float(jnp.finfo(dtype).max))
    faults = [((3,), np.nan), ((4,), np.inf), ((0, 1, 2, 3), huge), ((2,), jnp.finfo(dtype).max)]
    for rows in (np.r_[edges[0] : edges[1]], np.r_[: edges[0], edges[1] : length]):
        for changed, fault in faults:
            given = [x.copy() for x in clean]
            for index in changed:
                given[index][:, rows] = fault * np.sign(np.float32(given[index][:, rows]))
            got = [np.float32(x) for x in passes(*given)]
            for ours, theirs in zip(got, want, strict=True):
                others = [np.delete(np.float32(x), rows, 1) for x in (ours, theirs)]
                # The kernels' atomic sums may differ in their last bits.
                slack = 0 if implementation == "xla" else Tolerance.of(dtype).output / 100
                assert relative_error(*others) <= slack, f"{fault} in the inputs {changed}"
            if not np.isfinite(fault):  # It must not vanish from its own segment.
                assert not np.isfinite(got[2][:, rows]).all(-1).any()


class BackendSuite:
    implementation = "xla"
    dtype = jnp.float32
    head_dim = 64
    examples = 6  # Of each property.

    def inputs(self, seed=0, offset=LAST, step=2):
        arrays = striped_inputs(seed, (1, KEYS, 2, self.head_dim), 1, self.dtype, step)
        query, key, value = map(np.array, arrays)
        return query[:, offset : offset + QUERIES], key, value

    def verify(self, arrays, config=THETA, offset=LAST, queries=QUERIES, keys=KEYS):
        return verify(
            *arrays,
            config,
            self.implementation,
            q_offset=[offset],
            query_seq_lengths=[queries],
            key_value_seq_lengths=[keys],
        )

    def attend(self, *arrays, **options):
        op = functools.partial(anchor_attention, implementation=self.implementation, **options)
        return np.asarray(op(*arrays), np.float32)

    def assert_close(self, got, want):
        self.assertLessEqual(relative_error(got, want), Tolerance.of(self.dtype).output)

    def assert_sparse_over_several_tiles(self, result):
        counts = result.stripes.sum(-1).max(-1)
        self.assertGreater(counts.min(), 256)
        self.assertLess(counts.max(), 1024 - 256)

    def test_variance_rule(self):
        self.assert_sparse_over_several_tiles(self.verify(self.inputs()))

    @pytest.mark.slow
    def test_mean_rule(self):
        config = AnchorConfig(rule="mean", theta=8.3, step=3)
        self.assert_sparse_over_several_tiles(self.verify(self.inputs(step=3), config))

    def test_budget(self):
        config = AnchorConfig(budget=0.02, step=2)
        self.assert_sparse_over_several_tiles(self.verify(self.inputs(), config))

    @pytest.mark.slow
    def test_a_theta_for_each_head_with_probes(self):
        config = AnchorConfig(step=2, probes=3)
        query, key, value = self.inputs()
        query[:, -9:] = key[:, -9:] = value[:, -9:] = np.nan
        where = {"q_offset": [LAST], "key_value_seq_lengths": [KEYS - 9], "fused": True}
        arrays = (query, key, value + np.ones(1, value.dtype))
        result = verify(*arrays, config, self.implementation, head_thetas=[3.0, 8.0], **where)
        few, many = result.stripes[0].sum((1, 2))
        self.assertBetween(few, 1, many / 4)

    @pytest.mark.slow
    def test_a_budget_for_each_head_and_the_gradients_through_its_weights(self):
        where = {"q_offset": [LAST], "head_budgets": [0.02, 4], "gradients": True}
        result = verify(*self.inputs(), THETA, self.implementation, **where)
        many, few = result.stripes[0].sum((1, 2))
        self.assertBetween(few, 1, many / 2)

    def test_any_offset_and_lengths_whatever_the_padding_holds(self):
        for seed in range(self.examples):
            random = np.random.default_rng(seed)
            offset, queries = random.integers(LAST), random.integers(1, QUERIES + 1)
            keys = offset + random.integers(1, QUERIES + 1)
            with self.subTest(seed=seed):
                query, key, value = self.inputs(seed, offset)
                stop = min(offset + queries, keys)
                query[:, stop - offset :] = key[:, stop:] = value[:, stop:] = np.nan
                self.verify((query, key, value), THETA, offset, queries, keys)

    @pytest.mark.slow
    def test_lengths_on_and_off_every_boundary(self):
        lengths = [0, 1, 2, 64, 65, 127, 128, 129, 256, 257, 383, 384, 385, 512]
        arrays = striped_inputs(1, (len(lengths), 512, 1, self.head_dim), 1, self.dtype, 1)
        config = AnchorConfig(theta=6.0, step=1)
        verify(*arrays, config, self.implementation, key_value_seq_lengths=lengths, fused=True)

    @pytest.mark.slow
    def test_segments_at_any_offset_and_lengths(self):
        for seed in range(self.examples):
            random = np.random.default_rng(seed)
            offset, queries = random.integers(700, LAST), random.integers(100, QUERIES + 1)
            ids = runs(random.integers(300), *offset + random.integers(-20, queries, seed % 4))
            with self.subTest(seed=seed):
                query, key, value = self.inputs(seed, offset)
                query[:, queries:] = key[:, offset + queries :] = np.nan
                where = {"q_offset": [offset], "query_seq_lengths": [queries], "segment_ids": ids}
                verify(query, key, value, THETA, self.implementation, gradients=True, **where)

    @pytest.mark.slow
    def test_gradients_with_nan_in_the_padding(self):
        arrays, where = ragged(self.dtype, self.head_dim, 2)
        config = AnchorConfig(budget=0.5, step=2)
        verify(*arrays, config, self.implementation, gradients=True, fused=True, **where)

    @pytest.mark.slow
    def test_a_sliding_window_over_segments_with_a_cap_and_sink_logits(self):
        where = {"q_offset": [LAST], "segment_ids": runs(1100, 1400), "sink_logits": [6.0, -1.0]}
        where |= {"local_window_size": 200, "logits_soft_cap": 8.0, "gradients": True}
        result = verify(*self.inputs(), THETA, self.implementation, **where)
        np.testing.assert_array_equal(result.density, 1)

    @pytest.mark.slow
    def test_selection_with_every_feature_and_no_bit_of_another_segment(self):
        config = AnchorConfig(budget=0.05, step=2)
        where = {"q_offset": [LAST], "segment_ids": runs(77, 1430), "sink_logits": [9.0, -1.0]}
        where |= {"logits_soft_cap": 12.0, "fused": True, "gradients": True}
        run = functools.partial(verify, config=config, implementation=self.implementation, **where)
        first, others = run(*self.inputs()), self.inputs(seed=1)
        self.assertBetween(first.density.min(), 0.2, 0.9)
        for changed, kept in ((np.r_[:77, 1430:KEYS], np.s_[:160]), (np.r_[77:1430], np.s_[160:])):
            query, key, value = self.inputs()
            rows = changed[changed >= LAST] - LAST
            query[:, rows] = others[0][:, rows]
            key[:, changed], value[:, changed] = 2 * others[1][:, changed], others[2][:, changed]
            out = run(query, key, value).out
            np.testing.assert_array_equal(out[:, kept], first.out[:, kept])
            self.assertTrue((out[:, rows] != first.out[:, rows]).any())

    @pytest.mark.slow
    def test_no_lookahead_under_a_cap(self):
        arrays = striped_inputs(5, (1, 900, 1, self.head_dim), 1, self.dtype, 1)
        config = AnchorConfig(budget=0.3, step=1)
        where = {"segment_ids": runs(30, length=900), "logits_soft_cap": 12.0, "fused": True}
        result = verify(*arrays, config, self.implementation, lookahead=False, **where)
        self.assertBetween(result.density.min(), 0.2, 0.95)

    def test_one_token(self):
        arrays = striped_inputs(2, (1, 1, 1, self.head_dim), 1, self.dtype)
        np.testing.assert_array_equal(self.attend(*arrays), np.asarray(arrays[2], np.float32))

    @pytest.mark.slow
    def test_batch_of_grouped_heads_with_their_own_offsets(self):
        query, key, value = striped_inputs(3, (2, 700, 4, self.head_dim), 2, self.dtype, 1)
        query = np.stack([query[0, 660:], query[1, 500:540]])
        config = AnchorConfig(theta=6.0, step=1)
        verify(query, key, value, config, self.implementation, q_offset=[660, 500], fused=True)

    def test_no_candidate_kept_or_one_or_all(self):
        query, key, value = self.inputs()
        query[:] = 0
        query[..., 0] = math.sqrt(self.head_dim)  # A key's score is now its first element.
        for name, loud, count in (("none", [], 0), ("one", [777], 1), ("all", slice(None), 1024)):
            with self.subTest(name):
                key[..., 0] = -20
                key[:, 0, :, 0] = key[:, loud, :, 0] = 5
                stripes = self.verify((query, key, value)).stripes
                self.assertEqual(stripes[0, 0, 1].sum(), count)

    def test_infinite_theta_is_dense_attention(self):
        query, key, value = self.inputs()
        out = self.attend(query, key, value, config=self.with_theta(math.inf), q_offset=LAST)
        for head in range(2):
            want = dense_float64(query[0, :, head], key[0, :, 0], value[0, :, 0], LAST)
            self.assert_close(out[0, :, head], want)

    def with_theta(self, theta):
        return dataclasses.replace(THETA, theta=theta)

    def test_nan_reaches_the_rows_that_it_would_in_dense_attention(self):
        query, key, value = self.inputs()
        clean = key.copy()
        key[0, 600, 0, 3] = np.nan  # A candidate.
        self.assertTrue(np.isnan(self.attend(query, key, value, config=THETA, q_offset=LAST)).all())

        clean[0, LAST + 200, 0, 3] = query[0, 20, 1, 5] = np.nan
        want = np.zeros((QUERIES, 2), bool)
        want[200:] = want[20, 1] = True
        out = self.attend(query, clean, value, config=THETA, q_offset=LAST)
        np.testing.assert_array_equal(np.isnan(out[0]).any(-1), want)

    def test_keys_with_a_large_bias(self):
        query, key, value = self.inputs()
        key[..., :4] += np.array([300, -200, 100, 50], key.dtype)
        query[..., :4] /= 64  # Or the bias would drown every other score in rounding.
        self.verify((query, key, value))
        query, key, value = self.inputs()
        key[..., :4] += 30
        self.verify((query, key, value))

    @pytest.mark.slow
    def test_chunks_cut_on_group_boundaries_equal_one_pass(self):
        query, key, value = striped_inputs(4, (1, 640, 1, self.head_dim), 1, self.dtype, 1)
        config = AnchorConfig(theta=5.0, step=1)
        head = reference.Head(query[0, :, 0], key[0, :, 0], 1, self.head_dim**-0.5)
        stripes = head.select("variance", config.theta, None, 0)
        self.assertLess(np.count_nonzero(stripes), (128 + 256) / 2)  # Half of the candidates.
        whole = self.attend(query, key, value, config=config)
        chunk = jax.jit(
            lambda rows, offset: anchor_attention(
                rows, key, value, config=config, q_offset=offset, implementation=self.implementation
            )
        )
        for offset in (384, 512):
            rows = slice(offset, offset + 128)
            self.assert_close(np.asarray(chunk(query[:, rows], offset)), whole[:, rows])
