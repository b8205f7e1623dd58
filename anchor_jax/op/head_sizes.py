"""Values whose head size is not that of the queries and keys.

The backends take one head size, so the shorter heads are filled up with zeros. Those add nothing to
a score or an estimate, and so the stripes stay as they are. The scale must be fixed beforehand.
"""

import jax
from jax import lax
from jax.typing import DTypeLike

from anchor_jax import backends
from anchor_jax.pallas_kernels.blocks import pad_to


def equalised(
    query: jax.Array, key: jax.Array, value: jax.Array, implementation: backends.Implementation
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """With one head size."""
    if value.shape[-1] == query.shape[-1]:
        return query, key, value
    size = _that_kernels_take(max(query.shape[-1], value.shape[-1]), query.dtype, implementation)
    query, key, value = (pad_to(x, x.ndim - 1, size) for x in (query, key, value))
    return query, key, value


def trimmed(out: jax.Array, head_dim: int) -> jax.Array:
    """An output, back at its values' own head size."""
    return out if out.shape[-1] == head_dim else lax.slice_in_dim(out, 0, head_dim, axis=-1)


def _that_kernels_take(
    least: int, dtype: DTypeLike, implementation: backends.Implementation
) -> int:
    """The next head size that has kernels, such as 256 for 192; or `least`, if none is near."""
    backends.check_name(implementation)
    with_kernels = [
        backend
        for name, backend in backends.BACKENDS.items()
        if backend.has_kernels and implementation in (None, name)
    ]
    for size in range(least, 2 * least):
        if any(backend.objection(dtype, size, None) is None for backend in with_kernels):
            return size
    return least
