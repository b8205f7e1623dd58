"""Which backend serves a call, and the check that comes before a GPU's first."""

import concurrent.futures
import contextlib
import functools
import json
import os
import signal
import socket
import sys
import time
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from absl.testing import absltest, parameterized
from jax._src import distributed
from jax._src.lib import _jax

from anchor_jax import anchor_attention, backends
from anchor_jax.backends import agreement, choice, toolchain, trial
from anchor_jax.backends.records import Records
from anchor_jax.system import processes
from anchor_jax.testing import few_rows, selftest, verify
from tests import support

SHAPE = backends.Shape(jnp.bfloat16, 64, 4, 4096)
H100, L4 = support.MockGpu(), support.MockGpu("NVIDIA L4", "8.9", 1)


def forget():
    """As a new process would."""
    choice._warn_once.cache_clear()
    trial._once.cache_clear()


def no_warning():
    return warnings.catch_warnings(action="error", category=UserWarning)


class ChoiceTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        forget()

    def lowered(self, platform, dtype=jnp.bfloat16, **options):
        x = jax.ShapeDtypeStruct((1, 256, 1, 64), dtype)
        traced = jax.jit(functools.partial(anchor_attention, **options)).trace(x, x, x)
        return traced.lower(lowering_platforms=(platform,)).as_text()

    @parameterized.parameters(
        ("bfloat16", 128, 9, "mosaic"),
        ("float16", 32, 9, "mosaic_mma"),
        ("bfloat16", 64, 8, "mosaic_mma"),
        ("bfloat16", 128, 10, "mosaic_mma"),
        ("float16", 16, 12, "mosaic_mma"),
        ("bfloat16", 128, 7, "xla"),
        ("bfloat16", 96, 9, "mosaic"),
        ("bfloat16", 80, 9, "xla"),
        ("float32", 128, 9, "xla"),
    )
    def test_the_best_that_fits(self, dtype, head_dim, major, want):
        target = backends.Target("cuda", major)
        self.assertEqual(backends.choose(None, jnp.dtype(dtype), head_dim, target), want)

    @absltest.skipUnless(jax.default_backend() == "cpu", "a GPU would be its own target")
    @pytest.mark.slow
    def test_compiling_with_no_gpu_follows_the_target_and_checks_nothing(self):
        with no_warning(), mock.patch.object(processes, "run_json", side_effect=AssertionError):
            self.assertNotIn("mosaic_gpu", self.lowered("cpu"))
            self.assertIn("mosaic_gpu", self.lowered("cuda"))

    @absltest.skipUnless(jax.default_backend() == "cpu", "needs a CPU as the default device")
    def test_a_gpu_that_is_not_the_default_device_is_found(self):
        gpu = support.MockGpu("NVIDIA L4", "8.9")
        with mock.patch.object(jax, "local_devices", lambda backend: [gpu]):
            self.assertEqual(backends.Target.of("cuda"), backends.Target("cuda", 8, gpu))

    @parameterized.named_parameters(
        ("the default", None, None, H100),
        ("the call's own", L4, None, L4),
        ("the mesh's", None, L4, L4),
        ("another process's", L4._replace(local_hardware_id=7), None, L4),
        ("as another process's default", None, None, L4, L4._replace(local_hardware_id=7)),
    )
    def test_the_gpu_to_check_is_of_the_kind_that_will_run(
        self, device, meshed, want, default=H100
    ):
        self.enter_context(mock.patch.object(jax, "local_devices", lambda backend: [H100, L4]))
        self.enter_context(
            mock.patch.object(jax.extend.backend, "get_default_device", lambda: default)
        )
        abstract = meshed and jax.sharding.AbstractDevice(meshed.device_kind, None, "gpu")
        with jax.sharding.use_abstract_mesh(
            jax.sharding.AbstractMesh((), (), abstract_device=abstract)
        ):
            target = backends.Target.of("cuda", device)
        self.assertEqual(target, backends.Target("cuda", int(want.compute_capability[0]), want))

    def test_a_named_backend_never_falls_back(self):
        with self.assertRaisesRegex(ValueError, "needs an NVIDIA GPU.* compiled for cpu"):
            self.lowered("cpu", implementation="mosaic")

    def test_xla_on_a_gpu_warns_once_unless_it_is_named(self):
        shape, target = SHAPE._replace(dtype=jnp.float32), backends.Target("cuda", 9)
        with no_warning():
            backends.resolve("xla", shape, target)
        with self.assertWarnsRegex(UserWarning, "xla backend on a GPU.* got float32"):
            self.assertIs(backends.resolve(None, shape, target), backends.named("xla"))
        with no_warning():
            backends.resolve(None, shape._replace(keys=8192), target)

    @parameterized.parameters(
        ("12.6.85", True),
        ("12.8.61", False),
        ("12.9.41", False),
        ("12.9.86", True),
        ("13.0.88", True),
    )
    def test_compilers_that_miscompile(self, version, is_good):
        cuda = support.scratch(self)
        (cuda / "bin").mkdir()
        (cuda / "bin/ptxas").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, V{version}'\n")
        (cuda / "bin/ptxas").chmod(0o755)
        self.enter_context(mock.patch.object(toolchain, "lib", mock.Mock(cuda_path=str(cuda))))
        toolchain.ptxas_version.cache_clear()
        self.addCleanup(toolchain.ptxas_version.cache_clear)
        target = backends.Target("cuda", 9)
        if is_good:
            self.assertEqual(backends.choose(None, jnp.bfloat16, 64, target), "mosaic")
            return
        with self.assertWarnsRegex(UserWarning, f"using mosaic_mma.* ptxas {version} miscompiles"):
            backends.resolve(None, SHAPE, target)
        with self.assertRaisesRegex(ValueError, "needs CUDA 12.9.1"):
            backends.resolve("mosaic", SHAPE, target)


def child_on_a_mock_gpu():
    """The real child, with `xla` for the kernels, and the trouble that the environment names."""
    backend = json.loads(sys.argv[1])["backend"]
    trouble, right = json.loads(os.environ["TROUBLE"]).get(backend), verify._run

    def start(_):
        if trouble == "no access":
            raise RuntimeError("CUDA_ERROR_DEVICE_UNAVAILABLE")

    def run(*arguments):
        *arguments, settings = arguments
        if trouble == "hang":
            time.sleep(600)
        if trouble == "crash":
            signal.raise_signal(signal.SIGSEGV)
        if trouble == "killed":
            signal.raise_signal(signal.SIGKILL)
        if trouble == "bad address":
            raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS")
        if trouble == "no memory":
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        mask, density, out, *rest = right(*arguments, settings._replace(implementation="xla"))
        return mask, density, out * (1.1 if trouble == "wrong" else 1), *rest

    def decode(*arguments, implementation, right=few_rows.attend_to_cache):
        return right(*arguments) * (1.1 if trouble == "wrong decoding" else 1)

    def compile_it():
        print("{\n  a compiler's dump")
        if trouble == "full disk":
            raise OSError("No space left on device")
        time.sleep(600 * (trouble == "slow compile"))

    run.lower = lambda *_: mock.Mock(compile=compile_it)
    verify._run, few_rows.attend_to_cache, selftest._start_on = run, decode, start
    selftest.HANG_SECONDS = 0.2 if trouble in ("hang", "slow compile") else 300
    selftest.TOKENS = 900  # Enough for a group with candidates.
    selftest.main()


class FirstUseTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        forget()
        self.target, self.tried, self.troubles = support.mock_gpu(self), [], {}
        folder, self.run_json = support.scratch(self), processes.run_json
        (folder / "mock_child.py").write_text(
            "from tests.backends.choice_test import child_on_a_mock_gpu\nchild_on_a_mock_gpu()\n"
        )

        def redirected(arguments, timeout, env, explain):
            self.tried.append(backend := json.loads(arguments[1])["backend"])
            if backend not in self.troubles:
                return {"checked": [json.loads(arguments[1]).get("only", ("bfloat16", 64))]}
            env |= {"TROUBLE": json.dumps(self.troubles), "JAX_PLATFORMS": "cpu"}
            env["JAX_NUMPY_DTYPE_PROMOTION"] = "strict"  # A user's setting, which must not matter.
            with mock.patch.dict(os.environ, PYTHONPATH=f"{folder}{os.pathsep}{support.ROOT}"):
                return self.run_json(["mock_child", arguments[1]], timeout, env, explain)

        self.enter_context(mock.patch.object(processes, "run_json", redirected))

    def choose(self, name=None, dtype=jnp.bfloat16):
        return backends.choose(name, dtype, 64, self.target)

    @pytest.mark.slow
    def test_a_pass_is_silent_and_remembered_for_its_dtype(self):
        self.troubles["mosaic"] = None
        with no_warning():
            self.assertEqual(self.choose(), "mosaic")
            forget()
            self.assertEqual((self.choose(), self.tried), ("mosaic", ["mosaic"]))
        self.troubles.clear()
        self.choose(dtype=jnp.float16)
        self.assertLen(self.tried, 2)

    @parameterized.parameters(
        ("wrong", "the output is off by 0.1"),
        ("wrong decoding", "decoding is off by 0.1"),
        ("hang", "a kernel hung"),
        ("bad address", "ILLEGAL_ADDRESS"),
        ("crash", "exit status -11"),
    )
    @pytest.mark.slow
    def test_a_failure_takes_the_next_backend_in_this_process_and_later_ones(self, trouble, why):
        self.troubles["mosaic"] = trouble
        for _ in range(2):
            with self.assertWarnsRegex(UserWarning, f"will not use its mosaic kernels.*{why}"):
                self.assertEqual(self.choose(), "mosaic_mma")
            forget()
        self.assertEqual(self.tried, ["mosaic", "mosaic_mma"])
        self.assertEqual(self.choose("mosaic"), "mosaic")

    @parameterized.parameters("no access", "no memory", "killed", "slow compile")
    @pytest.mark.slow
    def test_a_kernel_that_could_not_be_checked_is_not_picked(self, trouble):
        self.troubles["mosaic"] = trouble
        if trouble == "slow compile":
            self.enter_context(mock.patch.object(trial, "_FIRST_USE_SECONDS", 10))
        with self.assertWarnsRegex(UserWarning, "will not use its mosaic .* could not check"):
            self.assertEqual(self.choose(), "mosaic_mma")
        with no_warning():
            self.assertEqual((self.choose(), self.tried), ("mosaic_mma", ["mosaic", "mosaic_mma"]))
            self.assertEqual(self.choose("mosaic"), "mosaic")
        forget()
        self.troubles.clear()
        self.assertEqual((self.choose(), self.tried[2:]), ("mosaic", ["mosaic"]))

    @absltest.skipUnless(jax.default_backend() == "cpu", "a GPU would be its own target")
    def test_with_no_child_at_all_no_kernel_is_compiled(self):
        x = jax.ShapeDtypeStruct((1, 256, 1, 64), jnp.bfloat16)
        traced = jax.jit(jax.grad(lambda *x: anchor_attention(*x).sum())).trace(x, x, x)
        with (
            mock.patch.object(jax, "local_devices", lambda backend: [self.target.gpu]),
            mock.patch.object(backends.Target, "told_to_mosaic", contextlib.nullcontext),
            mock.patch.object(processes, "run_json", self.run_json),
            mock.patch.object(sys, "executable", str(support.scratch(self) / "missing")),
            self.assertWarnsRegex(UserWarning, "could not start Python"),
        ):
            self.assertNotIn("mosaic_gpu", traced.lower(lowering_platforms=("cuda",)).as_text())

    def test_backward_kernels_that_could_not_be_checked_are_not_picked(self):
        self.assertEqual(self.choose(), "mosaic")
        with (
            mock.patch.object(processes, "run_json", return_value={"error": "out of memory"}),
            self.assertWarnsRegex(UserWarning, "will not use its mosaic backward kernels"),
        ):
            self.assertIs(backends.resolve(None, SHAPE, self.target, True), backends.named("xla"))

    def test_a_pass_does_not_come_back_when_a_later_failure_is_lost(self):
        self.choose()
        records = Records(self.target.gpu, "mosaic")
        records.record_failure("it was wrong")
        (records.folder / "failed.json").write_text('{"vers')
        forget()
        self.assertEqual((self.choose(), self.tried), ("mosaic", ["mosaic"] * 2))

    @pytest.mark.slow
    def test_a_failed_compile_holds_for_one_process(self):
        self.troubles["mosaic"] = "full disk"
        with self.assertWarnsRegex(UserWarning, "will not use.*No space left"):
            self.assertEqual(self.choose(), "mosaic_mma")
        forget()
        self.troubles.clear()
        self.assertEqual(self.choose(), "mosaic")

    @pytest.mark.slow
    def test_a_failed_selftest_is_heeded_until_one_passes(self):
        self.troubles["mosaic"] = "wrong"
        self.assertEqual(support.command("selftest", "--implementation=mosaic")[0], 1)
        with self.assertWarnsRegex(UserWarning, "will not use"):
            self.assertEqual(self.choose(), "mosaic_mma")
        self.troubles.clear()
        list(selftest.run("mosaic", 60))
        self.tried.clear()
        self.assertEqual((self.choose(), self.tried), ("mosaic", []))

    def test_the_backward_kernels_have_a_verdict_of_their_own(self):
        Records(self.target.gpu, "mosaic-backward").record_failure("it was wrong")
        with self.assertWarnsRegex(UserWarning, "will not use its mosaic backward kernels"):
            self.assertIs(backends.resolve(None, SHAPE, self.target, True), backends.named("xla"))
        self.assertTrue(backends.resolve(None, SHAPE, self.target).has_kernels)

    def test_with_every_kernel_failed_xla_serves(self):
        for name in ("mosaic", "mosaic_mma"):
            Records(self.target.gpu, name).record_failure("it was wrong")
        with self.assertWarnsRegex(UserWarning, "xla backend on a GPU.* has not passed its check"):
            self.assertIs(backends.resolve(None, SHAPE, self.target), backends.named("xla"))

    @parameterized.parameters("driver_version", "ptxas_version", "source_digest", "device")
    def test_a_verdict_is_for_one_toolchain(self, changed):
        Records(self.target.gpu, "mosaic").record_failure("it was wrong")
        if changed == "device":
            self.target = backends.Target("cuda", 9, support.MockGpu("NVIDIA H200"))
        else:
            self.enter_context(mock.patch.object(toolchain, changed, lambda: (99, 0, 0)))
        self.assertEqual((self.choose(), self.tried), ("mosaic", ["mosaic"]))

    def test_a_damaged_record_or_a_cache_that_cannot_be_written(self):
        self.choose()
        (record,) = Records(self.target.gpu, "mosaic").folder.iterdir()
        record.write_text('{"vers')
        forget()
        self.assertEqual((self.choose(), len(self.tried)), ("mosaic", 2))
        forget()
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(record)):
            self.assertEqual(
                (self.choose(), self.choose(), len(self.tried)), ("mosaic",) * 2 + (3,)
            )


class SeveralHostsTest(absltest.TestCase):
    """JAX's real store, which this process asks as one host after another."""

    def setUp(self):
        super().setUp()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        service = _jax.get_distributed_runtime_service(address, 1)
        self.addCleanup(service.shutdown)
        client = _jax.get_distributed_runtime_client(address, 0)
        client.connect()
        self.addCleanup(client.shutdown)
        self.enter_context(mock.patch.object(distributed.global_state, "client", client))

    def next_host(self, result):
        """Its records are its own, and its check would give `result`."""
        forget()
        self.enter_context(mock.patch.object(processes, "run_json", return_value=result))
        return support.mock_gpu(self)

    def test_all_avoid_kernels_that_the_first_could_not_check(self):
        for result in ({"error": "out of memory"}, {"checked": [("bfloat16", 64)]}):
            target = self.next_host(result)
            with self.assertWarnsRegex(UserWarning, "could not check on this GPU: out of memory"):
                self.assertEqual(backends.choose(None, jnp.bfloat16, 64, target), "xla")

    def test_all_take_the_pass_and_the_tiling_of_the_first(self):
        target = self.next_host({"checked": [("bfloat16", 64)]})
        Records(target.gpu, "mosaic").record_tiling(SHAPE, (128, 128, 3))
        first = backends.resolve(None, SHAPE, target)
        self.assertEqual(first.options.tiling, (128, 128, 3))
        target = self.next_host({"error": "out of memory"})
        self.assertEqual(backends.resolve(None, SHAPE, target), first)
        with self.assertWarnsRegex(UserWarning, "could not check"):  # No pass is for this dtype.
            self.assertEqual(backends.choose(None, jnp.float16, 64, target), "xla")

    def test_a_host_where_they_failed_stops(self):
        backends.choose(None, jnp.bfloat16, 64, self.next_host({"checked": [("bfloat16", 64)]}))
        target = self.next_host({})
        Records(target.gpu, "mosaic").record_failure("it was wrong")
        with self.assertRaisesRegex(RuntimeError, r"on this host \(it was wrong\)"):
            backends.choose(None, jnp.bfloat16, 64, target)

    def test_one_that_asks_meanwhile_waits_for_the_answer(self):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            second = []

            def slowly():
                second.append(pool.submit(agreement.first_answer, "who", lambda: "second", 60))
                concurrent.futures.wait(second, 0.2)
                return "first"

            self.assertEqual(agreement.first_answer("who", slowly, 60), "first")
            self.assertEqual(second[0].result(), "first")


class LongCheckTest(absltest.TestCase):
    @pytest.mark.slow
    def test_it_passes_a_right_backend_and_fails_a_wrong_one(self):
        check = functools.partial(
            selftest.check_long, "xla", 3072, 2, 1, 64, watch=mock.MagicMock()
        )
        self.assertLess(check(), 1e-2)
        wrong = mock.patch.object(selftest, "anchor_attention", lambda query, *_, **__: query)
        with wrong, self.assertRaisesRegex(verify.MismatchError, "sampled rows"):
            check()


if __name__ == "__main__":
    absltest.main()
