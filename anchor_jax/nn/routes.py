"""The choice, for one call to `AnchorAttention`, among decoding, dense and sparse attention."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from anchor_jax.backends import Implementation
from anchor_jax.core.mask import Mask
from anchor_jax.core.scoring import Scoring
from anchor_jax.nn import aligning, dense_end, shares
from anchor_jax.nn.placing import Stored
from anchor_jax.op import decoding
from anchor_jax.op.dense import dense_attention
from anchor_jax.op.sparse import attend, limit_for
from anchor_jax.selection.config import AnchorConfig


class Call(NamedTuple):
    """What is attended, by whichever route."""

    query: jax.Array  # [B, T, N, D], rotated.
    key: jax.Array  # [B, S, K, D], rotated.
    value: jax.Array  # [B, S, K, D]
    mask: Mask
    scoring: Scoring
    ends: jax.Array | None  # [B], as in `dense_end.py`.


class Result(NamedTuple):
    out: jax.Array  # [B, T, N, D]
    density: jax.Array | None = None  # float32 [B, N], of sparse attention, if it was asked for.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Route:
    """How to attend: the module's settings and the call's arguments, under their own names."""

    config: AnchorConfig | None
    implementation: Implementation
    product_dtype: DTypeLike | None  # What the operands are rounded to.
    decode: bool
    head_thetas: ArrayLike | None
    head_budgets: ArrayLike | None
    lookahead: bool | None
    attend_with: Callable[..., jax.Array] | None
    aligns_segments: bool  # See `aligning.py`. Such a call has no cache and no dense end.
    wants_density: bool

    def check(self, has_cache: bool, has_ends: bool) -> None:
        if self.decode and (not has_cache or self.attend_with is not None):
            raise ValueError("decode=True needs a cache, from init_cache, and no attend_with")
        if has_ends and self.attend_with is not None:
            raise ValueError("prompt_lengths is for the module's own attention, not attend_with")
        can_select = self.config is not None and self.attend_with is None
        for name in ("head_thetas", "head_budgets"):
            if getattr(self, name) is not None and not can_select:
                raise ValueError(f"{name} selects stripes, so it needs a config and no attend_with")

    def attend(self, call: Call, stored: Stored | None) -> Result:
        """`call` has the rows' own keys and values. `stored` has the earlier ones too."""
        if stored is not None and self.decode:
            return self._decode(call, stored)
        if stored is not None and not call.mask.starts_at_zero:
            if self._can_read_in_place(stored):
                return self._dense_in_place(call, stored)
            call = _with_all_keys(call, stored)

        dtype = call.query.dtype
        call = _rounded(call, self.product_dtype or dtype)
        call = call._replace(mask=decoding.within(call.mask, call.key.shape[1]))
        if self.attend_with is not None:
            result = self._replaced(call, self.attend_with)
        elif self.config is None:
            result = self._dense(call)
        else:
            result = self._sparse_by_segment(call, self.config)
        return result._replace(out=result.out.astype(dtype))

    def _can_read_in_place(self, stored: Stored) -> bool:
        is_dense = self.config is None and self.attend_with is None
        return is_dense and stored.axis is None and self.product_dtype is None

    def _decode(self, call: Call, stored: Stored) -> Result:
        out = decoding.decode(
            call.query,
            stored.cache,
            stored.layer,
            call.mask,
            call.scoring,
            stored.axis,
            self.implementation,
        )
        return Result(out)

    def _dense_in_place(self, call: Call, stored: Stored) -> Result:
        out = decoding.dense_over_cache(
            call.query, stored.cache, stored.layer, call.mask, call.scoring, self.implementation
        )
        return Result(out)

    def _dense(self, call: Call) -> Result:
        query, key, value, mask, scoring, _ = call
        return Result(dense_attention(query, key, value, mask, self.implementation, scoring))

    def _sparse_by_segment(self, call: Call, config: AnchorConfig) -> Result:
        aligned = None
        if self.aligns_segments:
            aligned = aligning.alignment(call.mask, config.step, self.lookahead is not False)
        if aligned is None:
            return self._sparse(call, config)
        spread = call._replace(
            query=aligned.spread_rows(call.query),
            key=aligned.spread_keys(call.key),
            value=aligned.spread_keys(call.value),
            mask=aligned.mask,
        )
        result = self._sparse(spread, config, Partial(aligning.Alignment.named, aligned))
        return result._replace(out=aligned.gathered(result.out))

    def _sparse(self, call: Call, config: AnchorConfig, naming: Partial | None = None) -> Result:
        query, key, value, mask, scoring, ends = call
        config, limit = limit_for(query, config, self.head_thetas, self.head_budgets)
        out, _, kept = attend(
            query,
            key,
            value,
            mask,
            config,
            scoring=scoring,
            implementation=self.implementation,
            limit=limit,
            lookahead=self.lookahead,
            naming=naming,
        )
        out = dense_end.applied(
            out, query, key, value, mask, config.step, ends, self.implementation, scoring
        )
        if not self.wants_density:
            return Result(out)
        return Result(out, dense_end.density(mask, config.step, kept, ends))

    def _replaced(self, call: Call, attend_with: Callable[..., jax.Array]) -> Result:
        query, key, value, mask, scoring, _ = call
        optional = {
            "segment_ids": mask.segments,
            "local_window_size": mask.sliding_window,
            "logits_soft_cap": scoring.cap,
            "sink_logits": scoring.sink_logits,
            "lookahead": self.lookahead,
        }
        given = {name: x for name, x in optional.items() if x is not None}
        out = attend_with(
            query, key, value, q_offset=mask.start, key_value_seq_lengths=mask.stop, **given
        )
        if out.shape != query.shape:
            raise ValueError(f"attend_with must return {query.shape}, as query is, got {out.shape}")
        return Result(out)


def _with_all_keys(call: Call, stored: Stored) -> Call:
    """With one layer of the cache, [B, capacity, K, D], in place of the rows' own keys."""
    key = shares.joined(stored.cache.keys[stored.layer], stored.axis)
    value = shares.joined(stored.cache.values[stored.layer], stored.axis)
    return call._replace(key=key, value=value)


def _rounded(call: Call, dtype: DTypeLike) -> Call:
    return call._replace(
        query=call.query.astype(dtype), key=call.key.astype(dtype), value=call.value.astype(dtype)
    )
