"""The QuZO step, for any loss and any pytree."""

import collections
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from anchor_jax.models.runtime.prompts import check_count
from anchor_jax.models.weights import quantized
from anchor_jax.models.weights.checkpoint import with_layer
from anchor_jax.models.weights.quantized import Quantized
from anchor_jax.tuning.noise import TRIAL, UPDATE, perturbation, round_stochastically

_ONTO_GRID = 3  # The stream of a matrix's key that rounds its move to whole steps of its grid.
_SHARED_DRAW = 2**22  # Entries. Small leaves share a draw, since each draw is slow to compile.


def make_step(
    loss: Callable[..., Any],
    *,
    eps: float = 1e-3,
    queries: int = 1,
    perturbation_bits: int | None = 4,
    clip: float | None = None,
    hold: bool = False,
) -> Callable[..., tuple[Any, jax.Array]]:
    """A jit-compiled step that lowers `loss(weights, *args)` without differentiating it.

        step = make_step(loss)
        weights, value = step(weights, key, learning_rate, *args)

    Every leaf of `weights` is tuned, and is a float32 array or `Quantized`; pass what is frozen in
    `args`. The step consumes `weights`, and needs a new key each time. `value` is the mean of the
    losses that it saw. If one is not finite, neither is `value`, and that query changes nothing.
    The loss gets a perturbed copy of each float leaf, so keep those small, as adapters are.

    Args:
        loss: Returns a scalar. A `Quantized` leaf makes its perturbation when it is widened.
        eps: The size of the perturbation.
        queries: Directions in a step. Each costs two evaluations, and is applied before the next.
        perturbation_bits: From 2 to 8. None does not round the perturbation, which is MeZO.
        clip: Bounds the size of the measured slope.
        hold: For a loss with discrete choices, whose flipping would add noise. It is then called
            as `value, held = loss(weights, held, *args)`: with None for a query's first
            evaluation, and for the second with what the first returned.

    Returns:
        The step. Its `key` is a JAX random key, and its `learning_rate` a scalar.
    """
    check_count("queries", queries)
    for name, size in (("eps", eps), ("clip", 1.0 if clip is None else clip)):
        if not (isinstance(size, numbers.Real) and 0 < size < math.inf):
            raise ValueError(f"{name} must be a number above 0, got {size!r}")
    if perturbation_bits not in (None, *range(2, 9)):
        raise ValueError(f"perturbation_bits must be 2 to 8, or None, got {perturbation_bits!r}")

    @functools.partial(jax.jit, donate_argnums=0)
    def step[Tree](
        weights: Tree, key: jax.Array, learning_rate: ArrayLike, *args: object
    ) -> tuple[Tree, jax.Array]:
        _check(weights)

        def query(weights: Tree, key: jax.Array) -> tuple[Tree, jax.Array]:
            def evaluate(size: ArrayLike, held: object = None) -> tuple[jax.Array, object]:
                near = perturbed(weights, key, size, perturbation_bits)
                value, held = loss(near, held, *args) if hold else (loss(near, *args), None)
                if jnp.shape(value) != () or jnp.result_type(value).itemsize < 4:
                    raise ValueError(f"loss must return a float32 scalar, got {jax.typeof(value)}")
                return value, held

            # Either way one evaluation follows the other, so that they share their memory.
            holds_something = hold and jax.eval_shape(evaluate, eps)[1] is not None
            if holds_something:
                above, held = evaluate(eps)
                above, held, size = lax.optimization_barrier((above, held, jnp.float32(-eps)))
                below, _ = evaluate(size, held)
            else:
                (above, below), _ = lax.map(evaluate, jnp.array([eps, -eps], jnp.float32))

            slope = (above - below) / (2 * eps)
            slope = jnp.where(jnp.isfinite(slope), jnp.clip(slope, clip and -clip, clip), 0)
            size = (-slope * learning_rate / queries).astype(jnp.float32)
            moved = _shifted(weights, key, size, perturbation_bits, UPDATE, _onto_grid)
            return moved, above / 2 + below / 2

        weights, values = lax.scan(query, weights, jax.random.split(_typed(key), queries))
        return weights, values.mean()

    return step


def perturbed[Tree](weights: Tree, key: jax.Array, size: ArrayLike, bits: int | None) -> Tree:
    """`weights + size * u1`. The weights themselves are never written, so they cannot drift."""
    return _shifted(weights, key, size, bits, TRIAL, _with_offset)


def _shifted[Tree](
    weights: Tree,
    key: jax.Array,
    size: ArrayLike,
    bits: int | None,
    copy: int,
    shift_quantized: Callable[[Quantized, jax.Array, ArrayLike, int | None], Quantized],
) -> Tree:
    """Adds `size` times that copy of u. A stack of `Quantized` gets a key for each matrix."""
    leaves, structure = jax.tree.flatten(weights, _is_quantized)
    keys = jax.random.split(key, len(leaves))
    draws = collections.defaultdict(list)  # The indices of the float leaves that share each draw.
    entries = 0
    for index, leaf in enumerate(leaves):
        if _is_quantized(leaf):
            own_keys = jax.random.split(keys[index], leaf.shape[:-2])
            leaves[index] = shift_quantized(leaf, own_keys, size, bits)
        else:
            entries += leaf.size
            draws[entries // _SHARED_DRAW].append(index)
    for indices in draws.values():
        counts = [leaves[index].size for index in indices]
        noise = size * perturbation(keys[indices[0]], (sum(counts),), bits, copy)
        for index, part in zip(indices, lax.split(noise, counts), strict=True):
            leaves[index] = leaves[index] + part.reshape(leaves[index].shape)
    return jax.tree.unflatten(structure, leaves)


def _with_offset(stack: Quantized, keys: jax.Array, size: ArrayLike, bits: int | None) -> Quantized:
    # A size for each matrix too, so that a scan slices keys and sizes with the codes.
    offset = jax.tree_util.Partial(_offset_function(bits), keys, jnp.full(keys.shape, size))
    return quantized.with_offset(stack, offset)


@functools.cache  # A `Partial` is compared by its function.
def _offset_function(bits: int | None) -> Callable[..., jax.Array]:
    def offset(keys: jax.Array, sizes: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if keys.ndim:
            return jax.vmap(functools.partial(offset, shape=shape[1:]))(keys, sizes)
        return sizes * perturbation(keys, shape, bits, TRIAL)

    return offset


def _onto_grid(stack: Quantized, keys: jax.Array, size: ArrayLike, bits: int | None) -> Quantized:
    """`stack + Q(size * u2)`, in place, one matrix at a time."""
    if keys.ndim:

        def one(index: jax.Array, stack: Quantized) -> Quantized:
            matrix = jax.tree.map(lambda x: x[index], stack)
            return with_layer(stack, _onto_grid(matrix, keys[index], size, bits), (index,))

        return lax.fori_loop(0, len(keys), one, stack)
    change = jnp.asarray(size) * perturbation(keys, stack.shape, bits, UPDATE)
    rounded = functools.partial(round_stochastically, jax.random.fold_in(keys, _ONTO_GRID))
    return quantized.moved(stack, change, rounded)


def _is_quantized(node: object) -> bool:
    return isinstance(node, Quantized)


def _typed(key: jax.Array) -> jax.Array:
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if is_typed else jax.random.wrap_key_data(key)


def _check(weights: object) -> None:
    leaves = jax.tree.leaves_with_path(weights, _is_quantized)
    if not leaves:
        raise ValueError("weights has nothing to tune")
    for path, leaf in leaves:
        if not (_is_quantized(leaf) or leaf.dtype in (jnp.float32, jnp.float64)):
            raise TypeError(
                f"weights{jax.tree_util.keystr(path)} is {leaf.dtype}, which would round a small "
                "step away; make it float32 or Quantized, or pass it in args to freeze it"
            )
