"""In 16 bits, dense attention waits for its target. It must transform as plain XLA does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from anchor_jax import KVCache
from anchor_jax.core.mask import Mask
from anchor_jax.core.scoring import Scoring
from anchor_jax.op.decoding import attend_to_cache
from anchor_jax.op.dense import dense_attention
from anchor_jax.testing.few_rows import Problem
from anchor_jax.testing.verify import relative_error
from tests import deviceless, support

MASK = Mask(np.int32([30, 2]), np.int32([36, 5]))
QUERY, KEY, VALUE = (
    np.random.default_rng(seed).normal(size=(2, length, heads, 64)).astype(jnp.bfloat16)
    for seed, (length, heads) in enumerate(((6, 4), (40, 2), (40, 2)))
)


def dense(implementation, query, key, value):
    return dense_attention(query, key, value, MASK, implementation)


def decoded(implementation, query, key, value):
    cache = KVCache(key[None], value[None], MASK.stop)
    return attend_to_cache(query, cache, 0, MASK, Scoring(0.1, 9.0), None, implementation)


def windowed(implementation, query, key, value):
    return dense_attention(query, key, value, Mask(MASK.start, MASK.stop, None, 9), implementation)


def gradient(f):
    return jax.grad(lambda *x: jnp.square(f(*x).astype(jnp.float32)).sum(), (0, 1, 2))


def mapped(f):
    return lambda query, *rest: jax.vmap(f, (3, None, None))(jnp.stack([query, -query], 3), *rest)


def second_derivative(f):
    return gradient(lambda *x: gradient(f)(*x)[1])


def tangent(f):
    return lambda *x: jax.jvp(f, x, x)


def kernels_in(function, *arguments):
    return deviceless.export(function, *arguments).mlir_module().count("custom_call @mosaic_gpu")


def on_two_devices():
    """For each way to split a call: the error of its gradient on CPUs, and its kernels on GPUs.

    Then the error of dense attention on an explicit axis.
    """
    mesh, by_head = jax.sharding.Mesh(jax.devices(), "heads"), jax.P(None, None, "heads")
    attend, arrays = functools.partial(decoded, None), (QUERY, KEY, VALUE)
    calls = {
        "whole": attend,
        "manual": jax.shard_map(attend, mesh=mesh, in_specs=by_head, out_specs=by_head),
        "automatic": jax.jit(attend, in_shardings=jax.NamedSharding(mesh, by_head)),
    }
    want = jax.jit(gradient(functools.partial(decoded, "xla")))(*arrays)

    def error(call):
        got = jax.jit(gradient(call))(*arrays)
        return max(relative_error(*np.float64(pair)) for pair in zip(got, want, strict=True))

    found = {name: (error(call), kernels_in(call, *arrays)) for name, call in calls.items()}
    want = np.float64(dense(None, *arrays))[0]
    with jax.set_mesh(jax.make_mesh((2,), ("heads",))):
        got = jax.jit(functools.partial(dense, None))(*jax.device_put(arrays, by_head))
    return found, relative_error(np.float64(got)[0], want)


class DeferredTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("dense", dense, lambda f: f),
        # Its terms are rounded to bfloat16 before they are summed.
        ("dense_second_derivative", dense, second_derivative, 2e-2),
        ("dense_mapped_gradient", dense, lambda f: mapped(gradient(f))),
        ("decoded_tangent", decoded, tangent),
        ("decoded_gradient_of_mapped", decoded, lambda f: gradient(mapped(f))),
        ("windowed_gradient", windowed, gradient),
    )
    @pytest.mark.slow
    def test_a_cpu_gives_what_xla_does(self, attend, transform, tolerance=1e-6):
        got, want = (
            jax.jit(transform(functools.partial(attend, name)))(QUERY, KEY, VALUE)
            for name in (None, "xla")
        )
        for one, other in zip(*map(jax.tree.leaves, (got, want)), strict=True):
            self.assertLess(relative_error(np.float64(one), np.float64(other)), tolerance)

    def test_a_gpu_gets_the_kernel_unless_the_call_is_transformed(self):
        for attend in (dense, decoded):
            call, arrays = functools.partial(attend, None), (QUERY, KEY, VALUE)
            self.assertEqual(kernels_in(call, *arrays), 1)
            self.assertEqual(kernels_in(functools.partial(attend, "xla"), *arrays), 0)
            for transform in (gradient, mapped, tangent):
                self.assertEqual(kernels_in(transform(call), *arrays), 0)

    @pytest.mark.slow
    def test_only_a_call_that_the_compiler_must_split_goes_without_the_kernel(self):
        (found, explicit), _ = support.finish(
            support.start(on_two_devices, JAX_NUM_CPU_DEVICES="2")
        )
        kernels = {name: count for name, (_, count) in found.items()}
        self.assertEqual(kernels, {"whole": 1, "manual": 1, "automatic": 0})
        self.assertLess(max(error for error, _ in found.values()), 1e-2)
        self.assertLess(explicit, 1e-2)

    def test_eager_calls_share_a_compile(self):
        dense(None, QUERY, KEY, VALUE)
        with support.compiles() as names:
            dense(None, -QUERY, KEY, VALUE)
        self.assertEmpty(names)

    @parameterized.parameters("float32", "bfloat16")
    def test_64_bit_mode(self, dtype):
        with jax.enable_x64(True):
            Problem(dtype, 64, 2, ((600, 602),)).verify(None)


if __name__ == "__main__":
    absltest.main()
