"""Gives a call that the compiler splits a name that JAX's compilation cache can go by.

`custom_partitioning` leaves a placeholder in the program, which holds only the address of the
Python object that will fill it in. The cache's key is a hash of the program. An address differs
between processes and says nothing of the work, so we put a digest of the work in its place.
"""

import hashlib

import jax
from jax._src.custom_partitioning import _sharding_callbacks  # JAX has no public way to name one.
from jax.interpreters import mlir
from jaxlib.mlir import ir

from anchor_jax.backends import toolchain


def name_placeholder(context: mlir.LoweringRuleContext, result: ir.Value, work: object) -> None:
    """Names the placeholder that gives `result`, if the call left one: on one device it does not.

    With the types of the operands, the mesh and our source, `repr(work)` must decide the code.
    """
    attributes = getattr(result.owner, "attributes", {})  # The owner of an argument is a block.
    if "sdy.sharding_rule" not in attributes:  # Only a placeholder has a rule.
        return
    callback = _sharding_callbacks[ir.StringAttr(attributes["backend_config"]).value_bytes]
    versions = (jax.__version__, toolchain.source_digest())
    described = repr((work, tuple(context.avals_in), callback.mesh.abstract_mesh, versions))
    name = hashlib.sha256(described.encode()).hexdigest()

    # JAX holds callbacks weakly, so all programs with this name keep the same one alive.
    context.module_context.add_keepalive(_sharding_callbacks.setdefault(name.encode(), callback))
    attributes["backend_config"] = ir.StringAttr.get(name)
    # `jax_remove_custom_partitioning_ptr_from_cache_key` takes that one out of the key.
    attributes["anchor_jax.work"] = ir.StringAttr.get(name)
