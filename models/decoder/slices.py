"""One layer of stacked arrays, read in a loop, with a gradient whose cost is that of one layer.

The cotangent of `stack[number]` is a whole stack, mostly of zeros. A loop that adds those up takes
time that grows with the square of its depth. So the loop also carries each stack, as a *sink*,
whose cotangent is written in place, a layer at a time. A *twin* is a slice of a sink. Only its
cotangent matters: nothing reads it, so nothing copies it.
"""

import jax
from jax import lax


def with_twins[Tree](sinks: Tree, number: jax.Array) -> tuple[Tree, Tree]:
    """The sinks to carry on, and their twins for the layer of that `number`."""
    leaves, structure = jax.tree.flatten(sinks)
    # Apart, so that frozen ones get no cotangent.
    pairs = [_with_twin(x, number) for x in leaves]
    carried, twins = zip(*pairs, strict=True)
    return jax.tree.unflatten(structure, carried), jax.tree.unflatten(structure, twins)


def read[Tree](stacks: Tree, number: jax.Array, twins: Tree) -> Tree:
    """Each `stack[number]`. Its cotangent goes to its twin."""
    return jax.tree.map(lambda x, twin: _with_tangent_of(twin, x[number]), stacks, twins)


@jax.custom_vjp
def _with_twin(sink: jax.Array, number: jax.Array) -> tuple[jax.Array, jax.Array]:
    return sink, sink[number]


def _forward(sink: jax.Array, number: jax.Array) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    return (sink, sink[number]), number


def _backward(number: jax.Array, cotangents: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
    """A layer has one twin, so its place still holds zeros."""
    d_sink, d_twin = cotangents
    return lax.dynamic_update_index_in_dim(d_sink, d_twin, number, 0), None


_with_twin.defvjp(_forward, _backward)


@jax.custom_jvp
def _with_tangent_of(twin: jax.Array, value: jax.Array) -> jax.Array:
    return value


_with_tangent_of.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
