"""Calibration, step 2: each head's density and error at several budgets, from one dense pass.

Only a few groups are tried. A whole prefill's density is worked out from the share of their
candidates that those kept.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from anchor_jax.core.mask import Mask
from anchor_jax.evaluation.subject import Call, Layout, Subject
from anchor_jax.op.sharding import whole_along_tokens
from anchor_jax.pallas_kernels.blocks import BLOCK
from anchor_jax.selection.config import AnchorConfig

# The budgets that are tried, as nats below 1.
USUAL_NATS = np.array([-1.5, 0, 1, 1.75, 2.5, 3.25, 4, 4.75, 5.5, 7, 9, 16], np.float32)
# For a density that those do not reach, as with random weights. As many, to share their compile.
LOOSE_NATS = np.array([-64, -45, -32, -24, -18, -14, -11, -8.5, -6.5, -5, -3.75, -2.5], np.float32)
_TRIED_GROUPS = 4  # Evenly spread, up to the last whole one.


class Curves(NamedTuple):
    nats: np.ndarray  # [tried budgets], rising.
    densities: np.ndarray  # [global layers, N, tried budgets], of a whole prefill.
    errors: np.ndarray  # Likewise: what the head adds to the KL, roughly.

    def joined(self, tighter: "Curves") -> "Curves":
        return Curves(*(np.concatenate(both, -1) for both in zip(self, tighter, strict=True)))


def try_budgets(
    subject: Subject,
    tokens: np.ndarray,
    layout: Layout,
    config: AnchorConfig,
    sensitivities: np.ndarray,
    nats: np.ndarray,
) -> tuple[np.ndarray, Curves]:
    """The outputs of the dense pass, and the curves at the budgets `exp(-nats)`."""
    starts = tried_starts(layout, config.step)
    budgets = np.broadcast_to(np.exp(-nats), (*sensitivities.shape[:3], len(nats)))
    instrument = _TryBudgets(config, tuple(starts.tolist()))
    dense, tried = subject.run(tokens, instrument, _Given(sensitivities, budgets))
    kept = np.asarray(tried.kept)[layout.global_layers]  # [global layers, B, N, budgets, groups]
    errors = np.asarray(tried.errors)[layout.global_layers].mean((1, 4), np.float64)
    if not np.isfinite(errors).all():
        raise FloatingPointError("the model's activations are not finite; try float32")

    shares = kept.sum(1) / _count_candidates(layout, config.step, starts).sum(0)
    densities = _densities(layout, config.step, starts, shares.reshape(-1, len(starts)))
    return dense, Curves(nats, densities.reshape(errors.shape), errors)


def tried_starts(layout: Layout, step: int) -> np.ndarray:
    """Where the tried groups start. They are whole, and have candidates. There may be none."""
    size = step * BLOCK
    whole = np.arange(layout.longest // size) * size
    useful = whole[_count_candidates(layout, step, whole).any(0)]
    if len(useful) < 2:
        return useful
    starts = np.intersect1d(_spread(whole), useful)
    # In packed documents, the even spread may fall on groups at which one has just begun.
    return starts if len(starts) > 1 else _spread(useful)


def least_density(layout: Layout, step: int) -> float:
    """Of a prefill that keeps no stripes."""
    return float(_densities(layout, step, np.zeros(1), np.zeros((1, 1)))[0])


def _spread(starts: np.ndarray) -> np.ndarray:
    """The last of each of `_TRIED_GROUPS` equal parts."""
    ends = np.ceil(np.arange(1, _TRIED_GROUPS + 1) * len(starts) / _TRIED_GROUPS).astype(int)
    return np.unique(starts[ends - 1])


def _count_candidates(layout: Layout, step: int, starts: np.ndarray) -> np.ndarray:
    """[B, groups], of the groups at `starts`."""
    low, high = jax.device_get(_mask_candidates(layout.mask, step, starts[None]))
    return high - low


def _densities(layout: Layout, step: int, starts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """[n], of prefills whose groups at `starts` keep `shares` [n, groups] of their candidates."""
    all_starts = np.arange(0, layout.longest, step * BLOCK)
    all_shares = np.array([np.interp(all_starts, starts, share) for share in shares])  # [n, G]
    kept = all_shares * _count_candidates(layout, step, all_starts)[:, None]  # [B, n, G]
    dense_from = layout.mask.stop - layout.dense_rows
    return np.asarray(_mask_density(layout.mask, step, kept, dense_from)).mean(0)


_mask_candidates = jax.jit(Mask.candidates, static_argnames="step")
_mask_density = jax.jit(Mask.density, static_argnames="step")


class _Given(NamedTuple):
    sensitivities: np.ndarray  # In one layer, [1, N, value size].
    budgets: np.ndarray  # [1, N, tried budgets]


class _Tried(NamedTuple):
    """Each is [B, N, tried budgets, tried groups]."""

    kept: jax.Array  # The stripes' counts.
    errors: jax.Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _TryBudgets:
    """An instrument: dense attention, and on the side the op on each tried group and budget."""

    config: AnchorConfig
    starts: tuple[int, ...]

    def __call__(self, call: Call, given: _Given) -> tuple[jax.Array, _Tried]:
        dense = call.dense()
        starts, tried_budgets = np.meshgrid(self.starts, np.arange(given.budgets.shape[-1]))

        def try_one(pair: tuple[jax.Array, jax.Array]) -> _Tried:
            start, budget = pair
            return self._try(call, dense, given.sensitivities, start, given.budgets[..., budget])

        tried = lax.map(try_one, (starts.ravel(), tried_budgets.ravel()))

        def by_head(x: jax.Array) -> jax.Array:
            """From [tried budgets * tried groups, B, N]."""
            return jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:], *starts.shape)

        return dense, jax.tree.map(by_head, tried)

    def _try(
        self,
        call: Call,
        dense: jax.Array,
        sensitivities: np.ndarray,
        start: jax.Array,
        budgets: np.ndarray,
    ) -> _Tried:
        """Of one group at one budget: [B, N]."""
        size = self.config.step * BLOCK

        def rows_of(x: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(whole_along_tokens(x), start, size, axis=1)

        mask = dataclasses.replace(
            call.mask,
            start=jnp.full(len(dense), start, jnp.int32),
            stop=jnp.clip(call.mask.stop, start, start + size),
        )
        # A group alone has none before it to choose its stripes, so it must look ahead.
        group = dataclasses.replace(call, query=rows_of(call.query), mask=mask, lookahead=True)
        sparse = group.sparse(self.config, budgets)
        squared_error = jnp.square(sparse.out.astype(jnp.float32) - rows_of(dense)).mean(1)
        errors = (squared_error * sensitivities[..., : dense.shape[-1]]).sum(-1)
        return _Tried(sparse.kept[..., 0], errors)
