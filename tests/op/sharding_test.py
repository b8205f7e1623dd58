"""The op on four devices of one host."""

import dataclasses
import functools
import gc
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType

from anchor_jax import AnchorConfig, anchor_attention, backends, select_stripes
from anchor_jax.backends import toolchain
from anchor_jax.backends.xla import Xla
from anchor_jax.testing import reference_attention
from anchor_jax.testing.synthetic import striped_inputs
from tests import support

CONFIG = AnchorConfig(theta=4.0, step=1)
COLLECTIVES = r"all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"


def op_on_four(kind):
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (AxisType.Explicit if kind == "Explicit" else AxisType.Auto,) * 2
    )
    spec, lengths = jax.P("data", None, "model", None), np.array([600, 555])
    arrays = striped_inputs(0, (2, 600, 4, 16), 2, jnp.float32, 1)

    def op(query, key, value, lengths):
        ids = jnp.arange(600)[None] > lengths[:, None] // 8
        options = {"config": CONFIG, "query_seq_lengths": lengths, "segment_ids": ids}
        density = select_stripes(query, key, **options).density
        out, pull_back = jax.vjp(functools.partial(anchor_attention, **options), query, key, value)
        return out, density, *pull_back(out)

    want = op(*arrays, lengths)
    if kind == "Manual":
        specs = {
            "in_specs": (spec,) * 3 + (jax.P("data"),),
            "out_specs": (spec, jax.P("data", "model"), *[spec] * 3),
        }
        op = jax.shard_map(op, mesh=mesh, **specs)
    placed = (*jax.device_put(arrays, jax.NamedSharding(mesh, spec)), lengths)
    if kind == "Named by jit":  # While tracing, the arrays' types then show no mesh.
        jitted = jax.jit(op, in_shardings=(*(x.sharding for x in placed[:3]), None))
        compiled = jitted.lower(*arrays, lengths).compile()
    else:
        compiled = jax.jit(op).lower(*placed).compile()
    got = compiled(*placed)
    return {
        "error": max(
            float(np.abs(np.asarray(a) - np.asarray(b)).max())
            for a, b in zip(got, want, strict=True)
        ),
        "shard": list(got[0].addressable_shards[0].data.shape),
        "collectives": re.findall(COLLECTIVES, compiled.as_text()),
    }


def other_uses_on_four():
    """The largest error of each, with more devices than it uses."""
    arrays, op = (
        striped_inputs(0, (2, 600, 4, 16), 2, step=1),
        functools.partial(anchor_attention, config=CONFIG),
    )
    mesh, spec = (
        jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2),
        jax.P("data", None, "model"),
    )
    query, key, value = jax.device_put(arrays, jax.NamedSharding(mesh, spec))
    by_data = {"in_specs": jax.P("data"), "out_specs": jax.P("data"), "axis_names": {"data"}}
    results = (
        jax.vmap(op, (0, None, None))(query[None], key, value)[0],
        jax.jit(jax.shard_map(op, mesh=mesh, **by_data))(query, key, value),
        op(*jax.device_put(arrays, jax.devices()[3])),
    )

    def by_heads(*x):  # The one KV head is on every device, so its gradient is a sum over them.
        specs = {"in_specs": (spec, *[jax.P("data")] * 2), "out_specs": spec}
        return jax.shard_map(op, mesh=mesh, **specs)(*x)

    slopes = [
        jax.jit(jax.grad(lambda k, f=f: f(arrays[0], k, k).mean()))(arrays[1][:, :, :1])
        for f in (op, by_heads)
    ]
    np.testing.assert_allclose(*slopes, atol=1e-7)
    abstract = jax.sharding.AbstractMesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(abstract, spec))
        for x in arrays
    ]
    jax.export.export(jax.jit(op), platforms=["cpu"])(*shapes)
    return [float(np.abs(np.asarray(x) - np.asarray(op(*arrays))).max()) for x in results]


def _on_automatic_axes():
    mesh = jax.make_mesh((2,), ("model",), (AxisType.Auto,))
    arrays = np.random.default_rng(0).normal(size=(3, 1, 64, 2, 8)).astype(np.float32)
    return jax.device_put(tuple(arrays), jax.NamedSharding(mesh, jax.P(None, None, "model")))


def _lowered(arrays, **options):
    return jax.jit(lambda *x: anchor_attention(*x, **options)).lower(*arrays)


def through_the_cache(scales):
    """For each scale, without and with the flag: whether JAX's cache hit, and the error."""
    arrays, events, found = _on_automatic_axes(), [], []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    for drops_pointer in (False, True):
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", drops_pointer)
        for scale in scales:
            jax.clear_caches()
            # A program must compile though its twins, from before and after it, are gone.
            twins = [_lowered(arrays, scale=scale) for _ in range(3)]
            lowered = twins[1]
            del twins
            jax.clear_caches()
            gc.collect()
            events.clear()
            got = lowered.compile()(*arrays)
            has_hit = "/jax/compilation_cache/cache_hits" in events
            want = reference_attention(*jax.device_get(arrays), scale=scale)
            found.append((has_hit, float(np.abs(np.asarray(got) - want).max())))
    return found


@dataclasses.dataclass(frozen=True)
class OtherKernels(Xla):
    tiling: int


def programs_that_differ():
    """Each as JAX's cache sees it under the flag, which is less than it sees without."""

    def text(**options):
        return re.sub(r'backend_config = "\w+"', "", _lowered(arrays, **options).as_text())

    arrays = _on_automatic_axes()
    texts = [
        text(),
        text(scale=1.0),
        text(logits_soft_cap=5.0),
        text(local_window_size=5),
        text(local_window_size=6),
        text(config=AnchorConfig(step=2)),
        text(config=AnchorConfig(probes=1)),
        text(config=AnchorConfig(rule="mean", budget=0.015, probes=4)),
    ]
    for tiling in (1, 2):  # As after a failed check, or a sweep.
        with mock.patch.object(backends, "resolve", return_value=OtherKernels(tiling)):
            texts.append(text())
    with mock.patch.object(toolchain, "source_digest", return_value="of another release"):
        texts.append(text())
    texts.append(text())
    return [texts.index(x) for x in texts]


class CompilationCacheTest(absltest.TestCase):
    def test_a_second_process_hits_and_gets_its_own_plan(self):
        env = {
            "JAX_NUM_CPU_DEVICES": "2",
            "JAX_COMPILATION_CACHE_DIR": str(support.scratch(self)),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        for scales, want in (([0.25], [False] * 2), ([1.0, 0.25], [False, True] * 2)):
            found, _ = support.finish(support.start(through_the_cache, scales, **env))
            hits, errors = zip(*found, strict=True)
            self.assertLess(max(errors), 1e-5)
            self.assertSequenceEqual(hits, want)

    def test_the_key_holds_the_plan_the_backend_and_our_source(self):
        firsts, _ = support.finish(support.start(programs_that_differ, JAX_NUM_CPU_DEVICES="2"))
        self.assertEqual(firsts, [*range(11), 0])


class ShardingTest(parameterized.TestCase):
    @parameterized.parameters("Explicit", "Auto", "Named by jit", "Manual")
    def test_the_op_follows_its_inputs_with_no_communication(self, kind):
        result = support.finish(support.start(op_on_four, kind, JAX_NUM_CPU_DEVICES="4"))[0]
        self.assertLess(result["error"], 1e-5)
        self.assertEqual(result["shard"], [1, 600, 2, 16])
        self.assertEmpty(result["collectives"])

    def test_vmap_some_manual_axes_one_device_and_export(self):
        errors, _ = support.finish(support.start(other_uses_on_four, JAX_NUM_CPU_DEVICES="4"))
        self.assertLess(max(errors), 1e-5)


if __name__ == "__main__":
    absltest.main()
