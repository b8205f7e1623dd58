"""Which backend serves a call."""

import functools
import warnings

import jax.numpy as jnp
from jax.typing import DTypeLike

from anchor_jax.backends import agreement, toolchain, trial
from anchor_jax.backends.interface import Backend, Shape
from anchor_jax.backends.records import Records
from anchor_jax.backends.registry import BACKENDS, named
from anchor_jax.backends.target import Target

# Tests and the tuning sweep pass a configured backend, to pick the interpreter or a tiling.
type Implementation = str | Backend | None


def check(
    implementation: Implementation, dtype: DTypeLike, head_dim: int, target: Target | None = None
) -> None:
    """Raises if a named backend cannot serve. It never falls back."""
    check_name(implementation)
    if isinstance(implementation, str) and (
        reason := named(implementation).objection(dtype, head_dim, target)
    ):
        raise ValueError(
            f"implementation={implementation!r} {reason}; leave it unset for the best that fits"
        )


def check_name(implementation: object) -> None:
    if not isinstance(implementation, Backend | None):
        named(str(implementation))


def choose(implementation: str | None, dtype: DTypeLike, head_dim: int, target: Target) -> str:
    """The named backend; or else the best that fits and, on a real GPU, has passed its check."""
    check(implementation, dtype, head_dim, target)
    return implementation or next(
        name
        for name, backend in BACKENDS.items()
        if not backend.objection(dtype, head_dim, target)
        and _may_run(name, dtype, head_dim, target)
    )


def resolve(
    implementation: Implementation, shape: Shape, target: Target, backward: bool = False
) -> Backend:
    """Ready to run, with the tiling that won the sweep on this GPU if there was one."""
    if isinstance(implementation, Backend):
        return implementation
    name = choose(implementation, shape.dtype, shape.head_dim, target)
    if implementation is None and target.platform == "cuda":
        _explain_if_slower(name, shape, target)
    is_checked = backward and implementation is None and BACKENDS[name].has_gradient_kernels
    if is_checked and not _may_run(name, shape.dtype, shape.head_dim, target, backward):
        return BACKENDS["xla"]
    default = next(iter(named(name).candidates(shape, target)), None)
    return named(name).configured(target, tiling=_swept_tiling(name, shape, target) or default)


def _swept_tiling(name: str, shape: Shape, target: Target) -> tuple[int, ...] | None:
    if target.gpu is None:
        return None
    records = Records(target.gpu, name)
    question = f"{records.name}/tiling-{shape._replace(dtype=jnp.dtype(shape.dtype).name)}"
    tiling = agreement.first_answer(question, lambda: records.tiling(shape), timeout=60)
    return None if tiling is None else tuple(tiling)


def _may_run(
    name: str, dtype: DTypeLike, head_dim: int, target: Target, backward: bool = False
) -> bool:
    if not BACKENDS[name].has_kernels or target.gpu is None:
        return True
    result = trial.first_use(name, target.gpu, dtype, head_dim, backward)
    kernels = f"{name} backward kernels" if backward else f"{name} kernels"
    if "failed" in result:
        _warn_once(
            f"anchor-jax will not use its {kernels}, which failed their check on this GPU: "
            f"{result['error']}\n`anchor-jax selftest` checks them again."
        )
    elif "error" in result:
        _warn_once(
            f"anchor-jax will not use its {kernels}, which it could not check on this GPU: "
            f"{result['error']}\nThe check needs a second process on the GPU, and some free "
            "memory there: XLA_PYTHON_CLIENT_PREALLOCATE=false leaves some. The next run tries "
            f"again. To use the kernels with no check, pass implementation={name!r}."
        )
    return "error" not in result


def _explain_if_slower(name: str, shape: Shape, target: Target) -> None:
    better = list(BACKENDS)[: list(BACKENDS).index(name)]
    reasons = [
        f"{other} {BACKENDS[other].objection(*shape[:2], target) or 'has not passed its check'}"
        for other in better
    ]
    if not BACKENDS[name].has_kernels:
        _warn_once(
            f"anchor-jax is using its {name} backend on a GPU, where it is probably slower than "
            f"dense attention: {'; '.join(reasons)}. Pass implementation={name!r} if that is meant."
        )
    elif curable := [reason for reason in reasons if toolchain.NEEDS_NEWER in reason]:
        _warn_once(f"anchor-jax is using {name}, since the faster {curable[0]}.")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)
