"""More than one device: four on one host, and two processes over loopback."""

import contextlib
import functools
import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType

from anchor_jax import AnchorConfig, anchor_attention, select_stripes
from anchor_jax.models import Llama, checkpoint, generate
from anchor_jax.synthetic import striped_inputs
from anchor_jax.tuning import make_step, merge, split
from tests import support

CONFIG = AnchorConfig(theta=4.0, step=1)
COLLECTIVES = r"all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"


def op_on_four(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType[kind.replace("Manual", "Auto")],) * 2)
    spec, lengths = jax.P("data", None, "model", None), np.array([600, 555])
    arrays = striped_inputs(0, (2, 600, 4, 16), 2, jnp.float32, 1)

    def op(query, key, value, lengths):
        options = {"config": CONFIG, "query_seq_lengths": lengths}
        density = select_stripes(query, key, **options).density
        return anchor_attention(query, key, value, **options), density

    want = op(*arrays, lengths)
    if kind == "Manual":
        specs = {
            "in_specs": (spec,) * 3 + (jax.P("data"),),
            "out_specs": (spec, jax.P("data", "model")),
        }
        op = jax.shard_map(op, mesh=mesh, **specs)
    placed = (*jax.device_put(arrays, jax.NamedSharding(mesh, spec)), lengths)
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


def run_model(folder, mesh):
    model = Llama.from_pretrained(folder, attention=CONFIG, mesh=mesh)
    tokens = support.random_tokens(1, 700)
    _, cache = model.prefill(tokens[:, :512], chunk_size=256)
    logits, cache = model.prefill(tokens[:, 512:], cache=cache)
    return {
        "logits": np.asarray(logits).tolist(),
        "new": generate(model, [[5]], cache=cache.copy(), max_new_tokens=4),
        "shards": [
            list(x.addressable_shards[0].data.shape)
            for x in (jax.tree.leaves(model.layers.up_proj)[0], cache.keys)
        ],
    }


def model_on_four(folder, kind):
    mesh = jax.make_mesh((4,), ("model",), (AxisType[kind],))
    with jax.set_mesh(mesh) if kind == "Explicit" else contextlib.nullcontext():
        return run_model(folder, mesh)


def quantized_on_two(folder):
    """With adapters on every projection. Returns the logits without a mesh and with one."""
    results = []
    for mesh in (None, jax.make_mesh((2,), ("model",), (AxisType.Auto,))):
        model, adapters = Llama.from_pretrained(folder, attention=None, bits=4, mesh=mesh), {}
        for module in checkpoint.PROJECTIONS:
            for name, x in checkpoint.abstract_adapter(model.config, module, 2).items():
                adapters[name] = np.random.default_rng(0).standard_normal(x.shape, x.dtype) / 8
        results.append(np.asarray(model._with_weights(adapters)([[3, 1, 4]])).tolist())
    test, (weights, frozen) = absltest.TestCase(), split(model, full=True)
    with test.assertRaisesRegex(ValueError, "on a mesh cannot be tuned"):
        make_step(lambda w: merge(w, frozen)([[3]]).sum())(weights, jax.random.key(0), 1.0)
    with test.assertRaisesRegex(ValueError, "must divide the 2 scales"):
        Llama.from_pretrained(folder, bits=4, mesh=jax.make_mesh((4,), ("model",)))
    return results


def model_on_one_of_two_hosts(folder, port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    return run_model(folder, jax.make_mesh((2,), ("model",)))


@functools.cache
def plain():
    return support.finish(support.start(run_model, support.tiny_folder(), None))[0]


class ShardingTest(parameterized.TestCase):
    def on_four(self, function, *arguments):
        return support.finish(support.start(function, *arguments, JAX_NUM_CPU_DEVICES="4"))[0]

    def assert_equals_plain(self, result, ways):
        np.testing.assert_allclose(result["logits"], plain()["logits"], atol=1e-4)
        self.assertEqual(result["new"], plain()["new"])
        self.assertEqual(result["shards"], [[2, 128 // ways, 64], [2, 1, 1024, 4 // ways, 8]])

    @parameterized.parameters("Explicit", "Auto", "Manual")
    def test_the_op_follows_its_inputs_with_no_communication(self, kind):
        result = self.on_four(op_on_four, kind)
        self.assertLess(result["error"], 1e-5)
        self.assertEqual(result["shard"], [1, 600, 2, 16])
        self.assertEmpty(result["collectives"])

    @parameterized.parameters("Explicit", "Auto")
    def test_tensor_parallel(self, kind):
        self.assert_equals_plain(self.on_four(model_on_four, support.tiny_folder(), kind), 4)

    def test_quantized_weights_and_adapters(self):
        alone, sharded = self.on_four(quantized_on_two, support.tiny_folder())
        np.testing.assert_allclose(sharded, alone, atol=1e-4)

    def test_two_processes(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        folder = support.tiny_folder()
        hosts = [support.start(model_on_one_of_two_hosts, folder, port, rank) for rank in (0, 1)]
        for host in hosts:
            self.addCleanup(host.kill)
        for host in hosts:
            self.assert_equals_plain(support.finish(host)[0], 2)


if __name__ == "__main__":
    absltest.main()
