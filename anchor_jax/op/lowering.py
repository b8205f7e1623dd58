"""What the primitives that pick their backend when they are lowered have in common."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir

from anchor_jax import backends

type OfArrays = Callable[[Sequence[jax.Array]], Sequence[jax.Array]]


def register(primitive: Primitive, rule: Callable[..., Sequence[ir.Value]]) -> None:
    """`rule` takes the platform's name, then what a lowering rule takes."""
    mlir.register_lowering(primitive, functools.partial(rule, "this platform"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform=platform)


def mesh_of(context: mlir.LoweringRuleContext) -> jax.sharding.AbstractMesh:
    """That of the first operand, which is the query."""
    return _operand_types(context)[0].sharding.mesh


def target_of(platform: str, context: mlir.LoweringRuleContext) -> backends.Target:
    # Where there may be several devices, either the compile or the arrays' mesh says which.
    assigned = getattr(context.module_context.axis_context, "device_assignment", None)
    device = assigned[0] if assigned else mesh_of(context).abstract_device
    return backends.Target.of(platform, device)


def in_32_bits(function: OfArrays) -> Callable[..., Sequence[jax.Array]]:
    """It takes the arrays one by one. Indices and floats are 32-bit whatever the user enabled."""

    def flat(*arrays: jax.Array) -> Sequence[jax.Array]:
        with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
            return function(arrays)

    return flat


def lower(
    function: OfArrays,
    target: backends.Target,
    context: mlir.LoweringRuleContext,
    operands: Sequence[ir.Value],
) -> Sequence[ir.Value]:
    # Inside a user's `shard_map` all of this is local, so forget how the types vary over the mesh.
    plain = [ShapedArray(x.shape, x.dtype, sharding=x.sharding) for x in _operand_types(context)]
    with target.told_to_mosaic():
        return mlir.lower_fun(in_32_bits(function))(context.replace(avals_in=plain), *operands)


def _operand_types(context: mlir.LoweringRuleContext) -> list[ShapedArray]:
    """Our primitives take arrays only, and no tokens or references."""
    return [x for x in context.avals_in if isinstance(x, ShapedArray)]
