"""The keys and values of the tokens seen so far."""

import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from anchor_jax.cache import cache_file
from anchor_jax.core.mask import Mask


class History(NamedTuple):
    """What a LongRoPE model needs to compute its cache again."""

    first_tokens: jax.Array  # int32 [B, switch]
    is_long: jax.Array  # bool [B]: whether the keys were rotated for a length past the switch.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class KVCache:
    """What `Llama.prefill` and `AnchorAttention.init_cache` return, and both continue from.

        _, cache = model.prefill(document)
        logits, _ = model.prefill(question, cache=cache.copy())

    Attributes:
        keys: [layers, B, capacity, K, D], rotated. Each sequence starts at 0, with no padding.
        values: Likewise.
        lengths: int32 [B]. Nothing from a sequence's length on is ever read.
    """

    keys: jax.Array
    values: jax.Array
    lengths: jax.Array
    _history: History | None = None

    @property
    def capacity(self) -> int:
        """The most tokens of a sequence that it has room for."""
        return self.keys.shape[2]

    def copy(self) -> "KVCache":
        """A cache to continue from, since the call that is given a cache consumes it."""
        check_alive(self)
        return jax.tree.map(jnp.copy, self)

    def truncate(self, lengths: ArrayLike) -> "KVCache":
        """The first `lengths` tokens, a scalar or [B]. It shares this cache's memory."""
        check_alive(self)
        wanted = lengths if isinstance(lengths, jax.core.Tracer) else np.asarray(lengths)
        has_shape = wanted.shape in ((), self.lengths.shape)
        if not (has_shape and np.issubdtype(wanted.dtype, np.integer)):
            raise ValueError(
                f"lengths must be an integer, or one for each sequence, got {lengths!r}"
            )
        if not any(isinstance(x, jax.core.Tracer) for x in (wanted, self.lengths)):
            held = np.asarray(self.lengths)
            if ((wanted < 0) | (wanted > held)).any():
                raise ValueError(
                    f"lengths must be from 0 to the cache's, {held.tolist()}, got {wanted.tolist()}"
                )
        return dataclasses.replace(self, lengths=jnp.clip(wanted.astype(np.int32), 0, self.lengths))

    def save(self, path: str | os.PathLike[str], model: object) -> None:
        """One safetensors file, which only the `model` that filled this cache can load.

        It holds each sequence up to its length, and nothing that `truncate` cut off.
        """
        check_alive(self)
        arrays = arrays_of(self)
        if not hasattr(model, "_placed"):  # A `Llama` grows a cache; a layer needs the room.
            arrays["capacity"] = np.array(self.capacity, np.int32)
        cache_file.write(Path(path).expanduser(), arrays, model)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], model: object, *, capacity: int | None = None
    ) -> "KVCache":
        """Refuses a file from other weights or other settings.

        Args:
            model: The `Llama`, the `AnchorAttention` or your own module that filled the cache.
            capacity: By default the saved cache's. A `Llama`'s fits its tokens, and grows.
        """
        arrays = cache_file.read(Path(path).expanduser(), model)
        held = arrays["keys"].shape[2]
        if capacity is None:
            capacity = int(arrays["capacity"]) if "capacity" in arrays else held
        elif not isinstance(capacity, int | np.integer) or capacity < held:
            raise ValueError(
                f"capacity must be an integer of at least {held}, to hold {path}, got {capacity!r}"
            )
        room = [(0, 0), (0, 0), (0, capacity - held), (0, 0), (0, 0)]
        for name in ("keys", "values"):
            arrays[name] = np.pad(arrays[name], room)
        return from_arrays(arrays, model)


def arrays_of(cache: KVCache) -> dict[str, np.ndarray]:
    """For a file, with zeros past each sequence's length: what was cut off is not saved."""
    if not cache.keys.is_fully_addressable:
        raise ValueError("a cache that is split over several hosts cannot be saved from one")
    lengths = np.asarray(cache.lengths)
    is_held = np.arange(max(lengths.max(), 1)) < lengths[:, None]
    arrays = {"lengths": lengths}
    for name in ("keys", "values"):
        held = np.asarray(getattr(cache, name))[:, :, : is_held.shape[1]]
        arrays[name] = np.where(is_held[..., None, None], held, np.zeros((), held.dtype))
    if cache._history is not None:
        tokens, is_long = jax.device_get(cache._history)
        arrays["is_long"] = is_long
        arrays["first_tokens"] = tokens * (np.arange(tokens.shape[1]) < lengths[:, None])
    return arrays


def from_arrays(arrays: dict[str, np.ndarray], model: object) -> KVCache:
    """The inverse of `arrays_of`. A `Llama` places the arrays on its mesh."""
    history = None
    if "is_long" in arrays:
        history = History._make(arrays[name] for name in History._fields)
    cache = KVCache(arrays["keys"], arrays["values"], arrays["lengths"], history)  # type: ignore[arg-type]
    return getattr(model, "_placed", jax.device_put)(cache)


def written(
    cache: KVCache,
    layer: jax.Array | int,
    mask: Mask,
    key: jax.Array,
    value: jax.Array,
    axis: str | None = None,
) -> KVCache:
    """With the real rows of [B, T, K, D] in `layer`. The lengths move on with the last layer.

    Along a mesh's `axis`, each device has a share of the cache and takes the rows that fall in it.
    """
    positions = mask.start[:, None] + jnp.arange(key.shape[1])  # [B, T]
    # From positions to places in this device's share. Padding goes past its end, and is dropped.
    places = positions - (0 if axis is None else jax.lax.axis_index(axis) * cache.capacity)
    places = jnp.where((positions < mask.stop[:, None]) & (places >= 0), places, cache.capacity)
    where = (layer, jnp.arange(len(key))[:, None], places)
    return dataclasses.replace(
        cache,
        keys=cache.keys.at[where].set(key, mode="drop"),
        values=cache.values.at[where].set(value, mode="drop"),
        lengths=jnp.where(layer == len(cache.keys) - 1, mask.stop, cache.lengths),
    )


def check_alive(cache: KVCache) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must come from prefill or init_cache, got {type(cache).__name__}")
    if not isinstance(cache.keys, jax.core.Tracer) and cache.keys.is_deleted():
        raise ValueError(
            "this cache was consumed by an earlier call. Go on from the one that prefill returned, "
            "or from the .cache of stream or of generate(details=True); or pass cache.copy() to "
            "use one twice."
        )
