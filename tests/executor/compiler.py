"""Gets a kernel's PTX and its launch from Mosaic, with no GPU."""

import atexit
import dataclasses
import functools
import re

import jax

from tests import deviceless
from tests.executor.program import Kernel, Unsupported

_COMPILED = {}
_DUMPS = {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_HOST_LLVM": "1"}


def compile_kernel(gpu, function, *arguments):
    """The one Mosaic kernel that `function` launches, and the shapes of what it returns."""
    # A launch is one device's, also inside a `shard_map`.
    with deviceless.gpus(gpu), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        lowered = deviceless.export(function, *arguments)
    lowered = dataclasses.replace(lowered, _get_vjp=None)  # Now it can be pickled.
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in lowered.out_avals]
    # Mosaic compiles a module once a process, and so prints it only once.
    key = gpu, re.search(r'kernel_hash = "[^"]*"', lowered.mlir_module())[0]
    if key not in _COMPILED:
        _COMPILED[key] = _process_for(gpu).submit(_compile, gpu, lowered, arguments).result()
    return _COMPILED[key], lowered.out_tree.unflatten(results)


@functools.cache
def _process_for(gpu):
    """Mosaic compiles for one architecture a process."""
    pool = deviceless.new_process(deviceless.KERNELS_ALONE | _DUMPS)
    atexit.register(pool.shutdown)
    return pool


def _compile(gpu, lowered, arguments):
    with deviceless.gpus(gpu) as (device,):
        _, log = deviceless.logged(deviceless.compile_on, device, lowered.call, *arguments)
    return _read(log)


def _read(log):
    ptx = log[log.index(".version") : log.index("$L__func_end0") + len("$L__func_end0")]
    # The host's code loads pointers from the launch's buffers, and stores them as the parameters.
    host = re.search(r"define \w+ @\w+_mosaic_gpu\(.*?\n}", log, re.DOTALL)[0]
    table = re.search(r"(%\d)\)", host)[1]
    slots = dict(re.findall(rf"(%\d+) = getelementptr ptr, ptr {table}, i32 (\d+)", host))
    slots[table] = "0"
    loads = re.findall(r"(%\d+) = load ptr, ptr (%\d+)", host)
    pointers = {name: int(slots[slot]) for name, slot in loads if slot in slots}
    buffers = [pointers[x] for x in re.findall(r"store ptr (%\d+),", host) if x in pointers]
    launch = re.search(r"@mosaic_gpu_(launch_kernel|build_kernel_spec)\(.*", host)[0]
    sizes = [int(x) for x in re.findall(r"i32 (\d+)", launch)]
    if len(buffers) != ptx.count("\t.param") or max(sizes[3:6]) > 1:
        raise Unsupported("the executor launches no clusters, and passes no TMA descriptors")
    return Kernel(
        name=re.search(r"\.entry (\w+)_mosaic_gpu_kernel", ptx)[1],
        ptx=ptx,
        buffers=tuple(buffers),
        grid=tuple(sizes[:3]),
        threads=sizes[6],
        shared_bytes=sizes[9],
        registers=int(re.search(r"Used (\d+) registers", log)[1]),
        spilled_bytes=int(re.search(r"(\d+) bytes spill stores", log)[1]),
    )
