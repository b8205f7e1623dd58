"""Stands in for a GPU: each Mosaic kernel becomes a host callback that executes its PTX."""

import collections
import copy
import dataclasses
import functools
import inspect
import threading

import jax
import numpy as np

from anchor_jax import backends
from tests import deviceless
from tests.executor.compiler import compile_kernel
from tests.executor.machine import Machine
from tests.executor.program import Fault


class Gpu:
    """One of `deviceless.GPUS`.

    Attributes:
        counts: By kernel name, what its launches did. See `Machine.launch`.
        last: By kernel name, its `Kernel`, and its buffers as they were before its last launch.
        seed: Of the order in which thread blocks and warps run.
        on_launch: Gets each kernel's name when a launch has ended.
    """

    def __init__(self, name):
        self.name, self.seed, self.on_launch = name, 0, lambda _: None
        self.counts, self.last = collections.defaultdict(collections.Counter), {}
        self._lock, self._kernels = threading.Lock(), {}
        self._machine_for = functools.lru_cache(32)(Machine)

    def driver(self, backend, **options):
        with deviceless.gpus(self.name):
            real = backends.named(backend).configured(**options)
        kernels = self._kernels.setdefault(real.kernels, _Cached(real.kernels))
        executed = _executed(type(real.options))(**vars(real.options), gpu=self)
        return dataclasses.replace(real, kernels=kernels, options=executed)

    def call(self, launch, *arguments):
        """What `launch(*arguments)` would do on this GPU. Refs among them are updated."""
        is_ref = [isinstance(jax.typeof(x), jax.ref.AbstractRef) for x in arguments]
        arrays = [x[...] if ref else x for x, ref in zip(arguments, is_ref, strict=True)]
        updated = np.flatnonzero(is_ref)

        def pure(*arrays):
            refs = {i: jax.new_ref(arrays[i]) for i in updated}
            outs = launch(*(refs.get(i, x) for i, x in enumerate(arrays)))
            return [jax.freeze(x) for x in refs.values()], outs

        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        kernel, results = compile_kernel(self.name, pure, *shapes)
        if kernel.shared_bytes > deviceless.GPUS[self.name][2]:
            raise Fault(f"{kernel.name} takes {kernel.shared_bytes} bytes of shared memory")
        machine = self._machine_for(kernel)

        def execute(*arrays):
            arrays = [np.array(x) for x in arrays]
            outs = jax.tree.map(_poisoned, results[1])
            buffers = [*arrays, *jax.tree.leaves(outs), *(arrays[i] for i in updated)]
            with self._lock:
                self.last[kernel.name] = kernel, copy.deepcopy(buffers)
                self.counts[kernel.name] += machine.launch(buffers, self.seed)
            self.on_launch(kernel.name)
            return [arrays[i] for i in updated], outs

        news, outs = jax.pure_callback(execute, results, *arrays)
        for i, new in zip(updated, news, strict=True):
            arguments[i][...] = new
        return outs


def _poisoned(shape):
    """NaN, or -1: a GPU does not clear a kernel's outputs."""
    return (
        np.full(shape.size * shape.dtype.itemsize, 0xFF, "u1")
        .view(shape.dtype)
        .reshape(shape.shape)
    )


@functools.cache
def _executed(options_type):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Executed(options_type):
        gpu: Gpu

        def kernel(self, *arguments, **keywords):
            return functools.partial(self.gpu.call, super().kernel(*arguments, **keywords))

    return Executed


class _Cached:
    """A package of kernels under `jit`, so that a shape is compiled once for all the tests."""

    def __init__(self, package):
        for name, member in vars(package).items():
            if inspect.isfunction(member) and (static := inspect.getfullargspec(member).kwonlyargs):
                member = jax.jit(member, static_argnames=static)
            setattr(self, name, member)
