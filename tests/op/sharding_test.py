"""The op on four devices of one host."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType

from anchor_jax import AnchorConfig, anchor_attention, select_stripes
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
