"""Compiles for an NVIDIA GPU on a machine that has none. One architecture a process."""

import concurrent.futures
import contextlib
import ctypes
import functools
import importlib.metadata
import multiprocessing
import os
import sys
import tempfile

import jax
import numpy as np
import pytest
from absl.testing import absltest
from jax.experimental import topologies

# Compute capability, and the shared memory that a thread block may ask for.
GPUS = {
    "A100": (8, 0, 166912),
    "L4": (8, 9, 101376),
    "H100": (9, 0, 232448),
    "B200": (10, 0, 232448),
    "RTX 5090": (12, 0, 101376),
}

# Environments for `new_process`.
# Mosaic prints ptxas's report, and XLA logs ptxas's warning about any other kernel that spills.
VERBOSE = {"MOSAIC_GPU_DUMP_PTXAS": "1", "TF_CPP_MIN_LOG_LEVEL": "0"}
# For a program of Mosaic's kernels alone, which has nothing to schedule: XLA's model of latencies
# is slow to set up.
KERNELS_ALONE = VERBOSE | {"XLA_FLAGS": "--xla_gpu_enable_analytical_sol_latency_estimator=false"}
# For a program's HLO and memory, which do not depend on how well each fusion is compiled.
HLO_ALONE = {
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations=true "
    "--xla_gpu_experimental_enable_fusion_autotuner=false"
}

_INSTALLED = (d.name.replace("_", "-") for d in importlib.metadata.distributions())
_HAS_COMPILER = "ANCHOR_JAX_NEEDS_COMPILER" in os.environ or any(
    name.startswith("jax-cuda") for name in _INSTALLED
)


def needs_compiler(test):
    """Gives a test, or a class of them, to `make kernels`."""
    test = absltest.skipUnless(_HAS_COMPILER, "needs JAX's CUDA plugin; run `make kernels`")(test)
    return pytest.mark.slow(pytest.mark.compiler(test))


def new_process(env):
    """A pool of one process whose XLA has not started, and will have the flags of `env` alone."""
    context = multiprocessing.get_context("forkserver")
    # These take seconds to import, so each process is a fork of one that has them.
    context.set_forkserver_preload(
        [__name__, "tests.support", "jax.experimental.pallas.mosaic_gpu"]
    )
    return concurrent.futures.ProcessPoolExecutor(1, context, _set_up, (env,))


def _set_up(env):
    os.environ.update({"XLA_FLAGS": ""} | env)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program prints no report.


def logged(function, *arguments):
    """In a `new_process`: what `function` returns, and all that it and the compilers print."""
    scratch = functools.partial(tempfile.TemporaryFile, "w+", errors="replace")
    with scratch() as out, scratch() as err:
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        result = function(*arguments)
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        out.seek(0)
        err.seek(0)
        return result, out.read() + err.read()


def run_apart(env, function, *arguments):
    """`logged`, in a process of its own. Mosaic compiles a kernel, and reports, once a process."""
    with new_process(env) as process:
        return process.submit(logged, function, *arguments).result()


@contextlib.contextmanager
def gpus(name, count=1):
    """Yields `count` devices, with Pallas told that they are its target."""
    major, minor, shared = GPUS[name]
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    target = f"""
        gpu_device_info {{
            threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
            shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
            shared_memory_per_core: {shared + 1024} core_count: 132 fpus_per_core: 128
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
            device_memory_size: 84978434048
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
        }}
        platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}
        device_description_str: "NVIDIA {name}"
    """
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{count}"
    )
    with jax.default_device(topology.devices[0]):
        yield np.array(topology.devices)


def compile_on(device, function, *arguments):
    sharding = jax.sharding.SingleDeviceSharding(device)
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    jitted = function if hasattr(function, "lower") else jax.jit(function)
    return jitted.lower(*placed).compile()


def export(function, *arguments):
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    exporter = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=unchecked)
    return exporter(*arguments)
