"""A rotary embedding: its base, and how it was stretched for long contexts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.core.mask import Integers
from anchor_jax.nn import rotary

ORIGINAL = "original_max_position_embeddings"
# For each type, the parameters that it needs and those that it may have.
_PARAMETERS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", ORIGINAL), ()),
    "yarn": (
        ("factor", ORIGINAL),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "longrope": (("short_factor", "long_factor", ORIGINAL), ("factor", "attention_factor")),
}
# To transformers, the first two say nothing, and a 0 in any of the rest is the same as its absence.
_UNREAD = ("finetuned", "attn_factor")
_UNSET_BY_ZERO = ("mscale", "mscale_all_dim", "beta_fast", "beta_slow")


@dataclasses.dataclass(frozen=True)
class Rope:
    radians: tuple[float, ...]  # A position, for each pair of dimensions.
    amplitude: float  # YaRN scales queries and keys as it rotates them.
    reach: int  # The context that YaRN's own parameters promise; otherwise 0.
    # LongRoPE turns every position of a sequence by these, once it is longer than `switch`.
    long_radians: tuple[float, ...] = ()
    switch: int | None = None

    @classmethod
    def from_parameters(cls, given: Mapping[str, Any], head_dim: int) -> "Rope":
        """From `rope_parameters`, or `rope_scaling` with `rope_theta` added."""
        rest = {
            name: value
            for name, value in given.items()
            if not (value is None or name in _UNREAD or (name in _UNSET_BY_ZERO and value == 0))
        }
        legacy_kind = rest.pop("type", "default")
        kind = rest.pop("rope_type", legacy_kind)
        if not isinstance(kind, str) or kind not in _PARAMETERS:
            raise ValueError(f"RoPE type {kind!r} is not supported; use one of {[*_PARAMETERS]}")
        needed, optional = _PARAMETERS[kind]
        for name, value in rest.items():
            if name not in (*needed, *optional, "rope_theta", "partial_rotary_factor", ORIGINAL):
                raise ValueError(f"RoPE parameter {name!r} is not supported with type {kind!r}")
            is_list = name in ("short_factor", "long_factor")
            numbers = value if is_list and isinstance(value, list | tuple) else [value]
            if name != "truncate" and not all(
                isinstance(x, int | float) and 0 < x < math.inf for x in numbers
            ):
                raise ValueError(f"RoPE parameter {name} must be a positive number, got {value!r}")
        share = rest.get("partial_rotary_factor", 1)
        if share > 1 or (head_dim := int(head_dim * share)) % 2 or not head_dim:
            raise ValueError(
                f"partial_rotary_factor must leave an even part of a head, got {share}"
            )
        if missing := [name for name in needed if name not in rest]:
            raise ValueError(f"RoPE type {kind!r} needs {', '.join(missing)}")

        base, factor = rest.get("rope_theta", 10000.0), rest.get("factor", 1.0)
        original = rest.get(ORIGINAL, 0)
        radians = rotary.frequencies(head_dim, base)
        if kind == "longrope":
            return cls._long(rest, radians)
        # Each type slows some share of each frequency by `factor`.
        slowed: np.ndarray | float = 1.0
        amplitude, reach = 1.0, 0
        if kind == "llama3":
            low, high = rest["low_freq_factor"], rest["high_freq_factor"]
            turns = radians * original / (2 * math.pi)
            slowed = np.clip((high - turns) / max(high - low, 1e-9), 0, 1)
        elif kind == "yarn":
            slowed = _yarn_ramp(rest, head_dim, base, original)
            amplitude, reach = _yarn_amplitude(rest), int(factor * original)
        return cls(tuple((radians * (1 - slowed + slowed / factor)).tolist()), amplitude, reach)

    @classmethod
    def _long(cls, given: Mapping[str, Any], radians: np.ndarray) -> "Rope":
        for name in ("short_factor", "long_factor"):
            if np.shape(given[name]) != radians.shape:
                raise ValueError(f"RoPE parameter {name} must list {len(radians)} numbers")
        short, long = (
            tuple((radians / given[x]).tolist()) for x in ("short_factor", "long_factor")
        )
        if not {"factor", "attention_factor"} & given.keys():
            raise ValueError(f"RoPE type 'longrope' needs factor: the context over {ORIGINAL}")
        growth = math.log(max(given.get("factor", 1), 1), max(given[ORIGINAL], 2))
        amplitude = given.get("attention_factor", math.sqrt(1 + growth))
        return cls(short, amplitude, 0, long, int(given[ORIGINAL]))

    def tables(self, positions: jax.Array, lengths: Integers) -> tuple[jax.Array, jax.Array]:
        """For `positions` [B, T] in sequences whose whole `lengths` are [B, T] or [B, 1]."""
        angles = rotary.angles(positions, np.array(self.radians))
        if self.switch is not None:
            long = rotary.angles(positions, np.array(self.long_radians))
            angles = jnp.where((lengths > self.switch)[..., None], long, angles)
        return jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude


def check_arguments(
    theta: float | None, scaling: Mapping[str, object] | None, head_dim: int
) -> None:
    """A module's `rope_theta` and `rope_scaling` must agree with each other and with its heads."""
    if theta is not None and (head_dim % 2 or not theta > 0):
        raise ValueError(
            "rotary embeddings need a positive rope_theta and an even head size, got "
            f"rope_theta={theta} and head size {head_dim}"
        )
    if scaling is None:
        return
    if theta is None:
        raise ValueError("rope_scaling stretches a rotary embedding, so give rope_theta too")
    if not isinstance(scaling, Mapping):
        raise TypeError(f"rope_scaling must be a dict, as in config.json, got {scaling!r}")
    if (inner := scaling.get("rope_theta", theta)) != theta:
        raise ValueError(f"rope_theta is {theta}, but rope_scaling has its own, {inner}")


def frozen(scaling: Mapping[str, object] | None) -> tuple[tuple[str, object], ...]:
    """In a form that can be hashed, as a module's static values must be."""
    items = sorted(dict(scaling or {}).items())
    return tuple((name, tuple(x) if isinstance(x, list) else x) for name, x in items)


def _yarn_ramp(given: Mapping[str, Any], head_dim: int, base: float, original: int) -> np.ndarray:
    """0 for pairs that turn many times in the original context, and 1 for those that barely do."""

    def pair_with(turns: float) -> float:
        return head_dim / 2 * math.log(original / (2 * math.pi * turns), base)

    first, last = pair_with(given.get("beta_fast", 32)), pair_with(given.get("beta_slow", 1))
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return np.clip((np.arange(head_dim // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_amplitude(given: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(given["factor"], 1))
    if "attention_factor" in given:
        return given["attention_factor"]
    if "mscale" in given and "mscale_all_dim" in given:
        return (1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"])
    return 1 + growth
