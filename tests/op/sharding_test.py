"""The op on four devices of one host."""

import dataclasses
import functools
import gc
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest
from jax.sharding import AxisType

from anchor_jax import AnchorConfig, anchor_attention, backends, select_stripes
from anchor_jax.backends import toolchain
from anchor_jax.backends.xla import Xla
from anchor_jax.testing import reference_attention
from anchor_jax.testing.synthetic import striped_inputs
from tests import support

CONFIG = AnchorConfig(theta=4.0, step=1)
KINDS = ("Explicit", "Auto", "Named by jit", "Manual")
SPEC = jax.P("data", None, "model", None)
COLLECTIVES = r"all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"


def largest_error(got, want):
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return max(float(np.abs(np.asarray(x) - np.asarray(y)).max()) for x, y in pairs)


def on_four():
    """In one process, which traces the op and finds its results on one device only once."""
    return {kind: op_on_four(kind) for kind in KINDS}, other_uses_on_four(), decoder_on_four()


def mesh_for(kind):
    axis_type = AxisType.Explicit if kind == "Explicit" else AxisType.Auto
    return jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)


def both_passes(query, key, value, lengths):
    ids = jnp.arange(600)[None] > lengths[:, None] // 8
    options = {"config": CONFIG, "query_seq_lengths": lengths, "segment_ids": ids}
    density = select_stripes(query, key, **options).density
    out, pull_back = jax.vjp(functools.partial(anchor_attention, **options), query, key, value)
    return out, density, *pull_back(out)


def op_on_four(kind):
    mesh = mesh_for(kind)
    arrays = striped_inputs(0, (2, 600, 4, 16), 2, step=1)
    lengths = np.array([600, 555])
    op = both_passes
    if kind == "Manual":
        specs = {
            "in_specs": (SPEC,) * 3 + (jax.P("data"),),
            "out_specs": (SPEC, jax.P("data", "model"), *[SPEC] * 3),
        }
        op = jax.shard_map(op, mesh=mesh, **specs)
    placed = (*jax.device_put(arrays, jax.NamedSharding(mesh, SPEC)), lengths)
    if kind == "Named by jit":  # While tracing, the arrays' types then show no mesh.
        jitted = jax.jit(op, in_shardings=(*(x.sharding for x in placed[:3]), None))
        compiled = jitted.lower(*arrays, lengths).compile()
    else:
        compiled = jax.jit(op).lower(*placed).compile()
    got = compiled(*placed)
    return {
        "error": largest_error(got, jax.jit(both_passes)(*arrays, lengths)),
        "shard": list(got[0].addressable_shards[0].data.shape),
        "collectives": re.findall(COLLECTIVES, compiled.as_text()),
    }


def decoder_on_four():
    """The errors of a layer with a traced window and shorter values, and of a dense row of it."""
    query, key, value = striped_inputs(0, (2, 600, 4, 16), 2, step=1)
    arrays = (query, key, value[..., :8])

    def layer(attention, query, key, value, window):
        dense = {"config": None, "q_offset": 599, "local_window_size": window}
        return (
            attention(query, key, value, config=CONFIG, local_window_size=window, lookahead=True),
            attention(query[:, -1:], key, value, **dense),
        )

    errors = []
    for kind in ("Explicit", "Auto", "Manual"):
        mesh = mesh_for(kind)
        placed = jax.device_put(arrays, jax.NamedSharding(mesh, SPEC))
        ours = functools.partial(layer, anchor_attention)
        if kind == "Manual":
            ours = jax.shard_map(ours, mesh=mesh, in_specs=(*[SPEC] * 3, jax.P()), out_specs=SPEC)
        with jax.set_mesh(mesh):
            slopes = jax.grad(lambda *x, f=ours: sum(out.sum() for out in f(*x)), (0, 1, 2))
            traced = jax.eval_shape(slopes, *placed, 99)
        assert [x.shape for x in traced] == [x.shape for x in arrays]
        if kind == "Auto":  # The others give each device a call of its own, on whole arrays.
            for window in (np.array(99), np.array(600)):
                want = layer(reference_attention, *jax.device_get(arrays), window)
                errors.append(largest_error(jax.jit(ours)(*placed, window), want))
    return errors


def other_uses_on_four():
    """The largest error of each, with more devices than it uses."""
    arrays = striped_inputs(0, (2, 600, 4, 16), 2, step=1)
    op = functools.partial(anchor_attention, config=CONFIG)
    mesh = mesh_for("Auto")
    spec = jax.P("data", None, "model")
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
    return [largest_error(x, op(*arrays)) for x in results]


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
    @pytest.mark.slow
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


class ShardingTest(absltest.TestCase):
    @pytest.mark.slow
    def test_on_four_devices(self):
        (by_kind, other_uses, decoder), _ = support.finish(
            support.start(on_four, JAX_NUM_CPU_DEVICES="4")
        )
        for kind in KINDS:
            with self.subTest(f"the op follows its inputs with no communication: {kind}"):
                self.assertLess(by_kind[kind]["error"], 1e-5)
                self.assertEqual(by_kind[kind]["shard"], [1, 600, 2, 16])
                self.assertEmpty(by_kind[kind]["collectives"])
        with self.subTest("vmap, some manual axes, one device and export"):
            self.assertLess(max(other_uses), 1e-5)
        with self.subTest("a traced window, shorter values and dense attention"):
            self.assertLess(max(decoder), 1e-4)


if __name__ == "__main__":
    absltest.main()
