"""Keeps one segment's NaN or infinity from another's rows.

Segments share tiles, and a weight of 0 does not cancel a NaN. So the backends get zeros in its
place, and the rows that can see it are spoilt afterwards.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from anchor_jax.backends.tasks import Attend, Attended, Backward
from anchor_jax.op.sharding import whole_along_tokens


def cleaned(task: Any) -> Any:
    """Any task, with zeros for what is not finite in its query, key and value."""
    if task.mask.segments is None:
        return task
    arrays = {name: x for name, x in task._asdict().items() if name in ("query", "key", "value")}
    return task._replace(**{name: jnp.where(jnp.isfinite(x), x, 0) for name, x in arrays.items()})


def contained(task: Backward) -> Backward:
    """Moves a row's NaN cotangent into its log-sum-exp, which reaches only the keys it sees."""
    if task.mask.segments is None:
        return task
    is_finite = jnp.isfinite(task.d_out)
    return task._replace(
        d_out=jnp.where(is_finite, task.d_out, 0),
        lse=jnp.where(is_finite.all(-1), task.lse, jnp.nan),
    )


def spoilt(task: Attend, attended: Attended) -> Attended:
    """With NaN in the real rows that hold, or can see, what is not finite."""
    query, key, value, mask = task[:4]
    out, lse, kept = attended
    if mask.segments is None:
        return attended
    positions = mask.positions(query.shape[1])  # [B, T]
    is_finite = whole_along_tokens((jnp.isfinite(key) & jnp.isfinite(value)).all(-1))  # [B, S, K]
    # The latest key that is not finite, up to each key; and then up to each row's own, [B, T, K].
    latest = lax.cummax(jnp.where(is_finite, -1, jnp.arange(key.shape[1])[None, :, None]), 1)
    latest = jnp.take_along_axis(latest, positions[..., None], 1, mode="clip")
    sees = (latest >= mask.firsts(positions)[..., None])[..., None]
    is_spoilt = sees | ~jnp.isfinite(query).all(-1).reshape(*sees.shape[:3], -1)
    is_spoilt = is_spoilt.reshape(lse.shape) & mask.is_real(positions)[..., None]
    nans = jnp.where(is_spoilt, jnp.nan, 0)  # Added, so that a loss's NaN reaches the gradients.
    return Attended(out + nans[..., None].astype(out.dtype), lse + nans, kept)
