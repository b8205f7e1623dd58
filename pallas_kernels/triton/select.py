"""The selection kernels: a tile of lists against a tile of keys, one block at a time."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from anchor_jax.pallas_kernels import histogram
from anchor_jax.pallas_kernels.blocks import BLOCK, WORD, Ref, div, pad_to, rem
from anchor_jax.pallas_kernels.triton.options import Options

_LISTS, _KEYS = 64, 64  # In one program.
_MOST_MARGINS = 1 << 24  # Floats that `weigh_keys` holds at once.

# Gets a block's `estimate - threshold` [lists, keys], the tile's (batch and KV head, lists, key
# tile), and the output.
type Visit = Callable[[Callable[[jax.Array], jax.Array], tuple[Ref, ...], Ref], None]


@dataclasses.dataclass(frozen=True)
class _Sweep:
    key: jax.Array
    origin: jax.Array
    weights: jax.Array
    thresholds: jax.Array
    stops: jax.Array
    options: Options

    @property
    def lists(self) -> int:
        return pl.cdiv(self.stops.shape[1], _LISTS) * _LISTS

    def run(
        self, name: str, visit: Visit, first: jax.Array, tiles: int, out: jax.ShapeDtypeStruct
    ) -> jax.Array:
        """Visits `tiles` tiles of keys from key `first`, less those with no candidate."""
        batch_size, _, kv_heads, _ = self.key.shape

        def body(*refs: Ref) -> None:
            k_ref, origin_ref, weights_ref, thresholds_ref, stops_ref, first_ref, out_ref = refs
            tile, both = pl.program_id(0), pl.program_id(2)
            batch, head = div(both, kv_heads), rem(both, kv_heads)
            mine = pl.ds(pl.program_id(1) * _LISTS, _LISTS)
            start, stop = first_ref[0] + tile * _KEYS, stops_ref[batch, mine].max()

            @pl.when(start < stop)
            def _() -> None:
                keys = k_ref[batch, jnp.minimum(start + jnp.arange(_KEYS), stop - 1), head, :]
                centred = keys.astype(jnp.float32) - origin_ref[batch, head, :][None, :]
                powers = (centred, centred * centred)[: self.weights.shape[2]]
                features = [x.astype(jnp.bfloat16).T for x in powers]

                def margins(block: jax.Array) -> jax.Array:
                    total = -thresholds_ref[batch, head, block, mine][:, None]
                    for power, feature in enumerate(features):
                        pooled = weights_ref[batch, head, power, block, mine, :]
                        total += jnp.dot(pooled, feature, preferred_element_type=jnp.float32)
                    return total

                visit(margins, (both, mine, tile), out_ref)

        grid = (tiles, self.lists // _LISTS, batch_size * kv_heads)
        return self.options.kernel(body, name, out_shape=out, grid=grid, warps=4)(
            self.key,
            self.origin,
            pad_to(self.weights.astype(jnp.bfloat16), 4, self.lists),
            pad_to(self.thresholds, 3, self.lists),
            pad_to(self.stops, 1, self.lists),
            first[None],
        )


def select_keys(
    key: jax.Array,
    origin: jax.Array,
    weights: jax.Array,
    thresholds: jax.Array,
    stops: jax.Array,
    *,
    options: Options,
) -> jax.Array:
    sweep = _Sweep(key, origin, weights, thresholds, stops, options)
    batch_size, kv_heads, step, lists = thresholds.shape
    tiles, per_tile = pl.cdiv(key.shape[1], _KEYS), _KEYS // WORD

    def visit(margins: Callable[..., jax.Array], at: tuple[Ref, ...], out_ref: Ref) -> None:
        def union(block: jax.Array, kept: jax.Array) -> jax.Array:
            return jnp.where(margins(block) < 0, kept, 1)  # A NaN keeps its key.

        kept = lax.fori_loop(0, step, union, jnp.zeros((_LISTS, _KEYS), jnp.int32))
        bits = kept << (jnp.arange(_KEYS) & (WORD - 1))[None, :]
        words = bits.reshape(_LISTS, per_tile, WORD).sum(axis=2)
        out_ref[at[0], at[1], pl.ds(at[2] * per_tile, per_tile)] = words

    out = jax.ShapeDtypeStruct((batch_size * kv_heads, sweep.lists, tiles * per_tile), jnp.int32)
    words = sweep.run("anchor_select", visit, jnp.int32(0), tiles, out)
    words = words[:, :lists, : pl.cdiv(key.shape[1], WORD)].reshape(batch_size, kv_heads, lists, -1)
    return lax.bitcast_convert_type(words, jnp.uint32)


def weigh_keys(
    key: jax.Array,
    origin: jax.Array,
    weights: jax.Array,
    levels: jax.Array,
    stops: jax.Array,
    *,
    options: Options,
) -> jax.Array:
    """The kernel writes the margins of a chunk of keys, and XLA's scatter bins them."""
    sweep = _Sweep(key, origin, weights, levels, stops, options)
    batch_size, kv_heads, step, lists = levels.shape
    per_key = (batch_size * kv_heads, sweep.lists, step)
    fit = _MOST_MARGINS // (_KEYS * per_key[0] * per_key[1] * step)
    tiles = max(1, min(fit, pl.cdiv(key.shape[1], _KEYS)))
    chunk = tiles * _KEYS

    def visit(margins: Callable[..., jax.Array], at: tuple[Ref, ...], out_ref: Ref) -> None:
        @pl.loop(0, step)
        def _(block: jax.Array) -> None:
            out_ref[at[0], at[1], block, pl.ds(at[2] * _KEYS, _KEYS)] = margins(block)

    def one_chunk(i: jax.Array, mass: jax.Array) -> jax.Array:
        out = jax.ShapeDtypeStruct((*per_key, chunk), jnp.float32)
        margins = sweep.run("anchor_weigh", visit, i * chunk, tiles, out)[:, :lists]
        ids = i * chunk + jnp.arange(chunk)
        return mass + histogram.mass_by_bin(
            margins.reshape(batch_size, kv_heads, lists, step, chunk),
            (ids >= BLOCK) & (ids < stops[:, None, :, None]),
        )

    empty = jnp.zeros((batch_size, kv_heads, lists, histogram.BINS, step), jnp.float32)
    return lax.fori_loop(jnp.int32(0), pl.cdiv(key.shape[1], chunk), one_chunk, empty)
