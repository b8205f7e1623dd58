"""Everything that differs between the JAX versions we support, or that JAX does not make public."""

from collections.abc import Iterable

import jax
import numpy as np
from jax import Ref
from jax.experimental.mosaic.gpu import FragmentedArray
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from anchor_jax.pallas_kernels.mosaic.layouts import Layout

# From 0.12, inline code must declare that it leaves an input array alone.
READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


# Pallas annotates a ref with private types, though what a kernel is given is a `jax.Ref`.
def load_uncoalesced(ref: Ref, layout: Layout) -> jax.Array:
    """A load into any layout, even one whose threads do not read neighbouring addresses."""
    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[arg-type]


def store_uncoalesced(ref: Ref, value: jax.Array) -> None:
    """A store to global memory in whatever layout `value` has. From 0.12 that is opt-in."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)  # type: ignore[arg-type]
    else:
        ref[...] = value


def with_registers(like: FragmentedArray, registers: Iterable[ir.Value]) -> FragmentedArray:
    """In inline code, an array with the layout of `like`. `registers` are in row-major order."""
    shaped = np.fromiter(registers, object).reshape(like.registers.shape)
    return FragmentedArray(_registers=shaped, _layout=like.layout, _is_signed=like.is_signed)
