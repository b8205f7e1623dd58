"""More than one device: several on one host, and two processes over loopback."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType

from anchor_jax import AnchorConfig
from anchor_jax.evaluation import measure
from anchor_jax.models import KVCache, Llama, generate
from anchor_jax.models.runtime import cache as caches
from anchor_jax.models.runtime.llama import with_weights
from anchor_jax.models.weights import checkpoint
from anchor_jax.tuning import make_step, merge, split
from tests import support

CONFIG = AnchorConfig(theta=4.0, step=1)
MESHES = (
    ("Explicit", {"model": 4}),
    ("Auto", {"model": 4}),
    ("Explicit", {"sequence": 4, "model": 2}),
    ("Auto", {"sequence": 8, "model": 1}),
)


def run_model(folder, mesh):
    model = Llama.from_pretrained(folder, "float32", CONFIG, mesh=mesh)
    tokens = support.random_tokens(1, 700)
    # Every pass has 256 rows and one capacity, so they share a compile.
    _, prefix = model.prefill(tokens[:, :500], max_length=1024, chunk_size=256)
    logits, cache = model.prefill(tokens[:, 500:], cache=prefix.copy())
    grown = caches.grown(cache.copy(), 1536, mesh)
    return {
        "logits": np.asarray(logits).tolist(),
        "new": generate(model, tokens[:, 500:], cache=prefix, max_new_tokens=4),
        "shards": [
            list(x.addressable_shards[0].data.shape)
            for x in (jax.tree.leaves(model.layers.mlp.up_proj)[0], cache.keys, grown.keys)
        ],
        "grew_intact": bool((whole(grown.keys)[:, :, :1024] == whole(cache.keys)).all()),
    }


def whole(x):
    return np.asarray(x) if x.is_fully_addressable else process_allgather(x, tiled=True)


def meshes_on_eight(folder):
    """The results of each of `MESHES`."""
    with absltest.TestCase().assertRaisesRegex(ValueError, "sequence=2,model=4 would work"):
        Llama.from_pretrained(folder, mesh=jax.make_mesh((8,), ("model",)))
    results = []
    for kind, sizes in MESHES:
        mesh = jax.make_mesh(tuple(sizes.values()), tuple(sizes), (AxisType[kind],) * len(sizes))
        is_current = kind == "Explicit" and "sequence" not in sizes
        with jax.set_mesh(mesh) if is_current else contextlib.nullcontext():
            results.append(run_model(folder, mesh))
    return results


def quantized_on_two(folder):
    """With adapters on every projection. Returns the logits without a mesh and with one."""
    results = []
    for mesh in (None, jax.make_mesh((2,), ("model",), (AxisType.Auto,))):
        model, adapters = Llama.from_pretrained(folder, attention=None, bits=4, mesh=mesh), {}
        for module in checkpoint.projections(model.config):
            for name, x in checkpoint.abstract_adapter(model.config, module, 2).items():
                adapters[name] = np.random.default_rng(0).standard_normal(x.shape, x.dtype) / 8
        results.append(np.asarray(with_weights(model, adapters)([[3, 1, 4]])).tolist())
    test, (weights, frozen) = absltest.TestCase(), split(model, full=True)
    with test.assertRaisesRegex(ValueError, "on a mesh cannot be tuned"):
        make_step(lambda w: merge(w, frozen)([[3]]).sum())(weights, jax.random.key(0), 1.0)
    with test.assertRaisesRegex(ValueError, "must divide the 2 scales"):
        Llama.from_pretrained(folder, bits=4, mesh=jax.make_mesh((4,), ("model",)))
    return results


def model_on_one_of_two_hosts(folder, port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    jax.config.update("jax_enable_compilation_cache", False)  # As the manual says for CPUs.
    return [run_model(folder, jax.make_mesh((2,), (axis,))) for axis in ("model", "sequence")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def families_on_six():
    mesh, errors = jax.make_mesh((3, 2), ("sequence", "model"), (AxisType.Auto,) * 2), []
    for name in ("olmo3", "qwen3_moe", "phi3"):
        want = np.load(support.DATA / name / "golden.npz")
        model = Llama.from_pretrained(support.DATA / name, "float32", None, mesh=mesh)
        errors.append(float(np.abs(model.prefill(want["tokens"])[0] - want["lasts"][3]).max()))
        assert generate(model, want["tokens"][:, :60], max_new_tokens=12) == [
            want["greedy"].tolist()
        ]
    return errors


def more_on_four(folder, path):
    def results(mesh):
        model = Llama.from_pretrained(folder, attention=AnchorConfig(budget=0.3, step=1), mesh=mesh)
        tokens = support.random_tokens(2, 701)
        logits, cache = model.prefill(tokens, np.arange(701) >= np.array([[0], [150]]))
        cache.save(path, model)
        more, _ = model.prefill(tokens[:, :5], cache=KVCache.load(path, model))
        recall = measure(model, tokens[0]).recalls
        return [np.asarray(x).tolist() for x in (logits, more, recall)]

    return results(None), results(
        jax.make_mesh((2, 2), ("sequence", "model"), (AxisType.Auto,) * 2)
    )


@functools.cache
def plain():
    return run_model(support.tiny_folder(), None)


class ParallelTest(parameterized.TestCase):
    def on_four(self, function, *arguments):
        return support.finish(support.start(function, *arguments, JAX_NUM_CPU_DEVICES="4"))[0]

    def assert_equals_plain(self, result, ways, shares=1):
        np.testing.assert_allclose(result["logits"], plain()["logits"], atol=1e-4)
        self.assertEqual(result["new"], plain()["new"])
        keys = [[2, 1, capacity // shares, 4 // ways, 8] for capacity in (1024, 1536)]
        self.assertEqual(result["shards"], [[2, 128 // ways, 64], *keys])
        self.assertTrue(result["grew_intact"])

    @pytest.mark.slow
    def test_tensor_and_sequence_parallel(self):
        process = support.start(meshes_on_eight, support.tiny_folder(), JAX_NUM_CPU_DEVICES="8")
        for (kind, sizes), result in zip(MESHES, support.finish(process)[0], strict=True):
            with self.subTest(f"{kind} {sizes}"):
                self.assert_equals_plain(result, sizes["model"], sizes.get("sequence", 1))

    @pytest.mark.slow
    def test_quantized_weights_and_adapters(self):
        alone, sharded = self.on_four(quantized_on_two, support.tiny_folder())
        np.testing.assert_allclose(sharded, alone, atol=1e-4)

    @pytest.mark.slow
    def test_every_kind_of_layer_with_lengths_that_do_not_divide(self):
        errors, _ = support.finish(support.start(families_on_six, JAX_NUM_CPU_DEVICES="6"))
        np.testing.assert_array_less(errors, 1e-4)

    @pytest.mark.slow
    def test_a_padded_batch_its_dense_end_a_saved_cache_and_eval(self):
        arguments = (support.tiny_folder(), str(support.scratch(self) / "cache"))
        for alone, sharded in zip(*self.on_four(more_on_four, *arguments), strict=True):
            np.testing.assert_allclose(sharded, alone, atol=1e-4)

    @pytest.mark.slow
    def test_two_processes(self):
        folder, port = support.tiny_folder(), free_port()
        hosts = [support.start(model_on_one_of_two_hosts, folder, port, rank) for rank in (0, 1)]
        for host in hosts:
            self.addCleanup(host.kill)
        for host in hosts:
            by_heads, by_tokens = support.finish(host)[0]
            self.assert_equals_plain(by_heads, 2)
            self.assert_equals_plain(by_tokens, 1, 2)


class ClusterTest(absltest.TestCase):
    def start(self, *words):
        address, pipe, hosts = f"127.0.0.1:{free_port()}", subprocess.PIPE, []
        env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
        for rank in (0, 1):
            flags = [f"--coordinator={address}", "--num-processes=2", f"--process-id={rank}"]
            command = [sys.executable, "-m", "anchor_jax", *words, "--mesh=sequence=2", *flags]
            streams = {"stdin": pipe, "stdout": pipe, "stderr": pipe, "text": True}
            hosts.append(
                self.enter_context(subprocess.Popen(command, env=env, cwd=support.ROOT, **streams))
            )
            self.addCleanup(hosts[-1].kill)
        return hosts

    @pytest.mark.slow
    def test_the_first_alone_answers_and_it_ends_when_the_other_is_killed(self):
        flags = ("--model", support.tiny_folder(), "--max-new-tokens=4")
        kept = support.scratch(self)
        self.enter_context(mock.patch.dict(os.environ, JAX_COMPILATION_CACHE_DIR=str(kept)))
        first, second = self.start("chat", "--json", *flags)
        print("Why?", file=first.stdin, flush=True)
        answer = first.stdout.readline() or self.fail(first.stderr.read())
        self.assertEqual(
            json.loads(answer)["tokens"], support.command_json("generate", "Why?", *flags)["tokens"]
        )
        self.assertEmpty(list(kept.glob("*prefill_step*")))  # A second run would hang on it.
        second.kill()
        self.assertNotIn("tokens", "".join(second.communicate()))
        _, errors = first.communicate("And then?\n", timeout=120)
        self.assertNotEqual(first.returncode, 0)
        self.assertRegex(errors, "(?i)error")

    def test_a_mesh_that_cannot_work_is_refused_with_one_that_would(self):
        count = jax.device_count()
        _, _, err = support.command(
            "prefill", "--model", support.tiny_folder(), f"--mesh=sequence={count + 1}"
        )
        self.assertIn(f"--mesh sequence={count},model=1 would work", err)


if __name__ == "__main__":
    absltest.main()
