"""From a key's margin to its *code*: whether it is a stripe, and how many keys it stands for.

A key whose margin is `m` nats has the chance `p = min(exp(m), 1)`, rounded to a *level*: a whole
number of half nats, from 0 to 14. It is a stripe if its *draw* is under `p`, and then has the
weight `1 / p`. Its code is its level plus 1, or 0 if it is dropped. Plane `i` is a bitmask of bit
`i` of the codes. A theta has one plane, since its stripes all have the weight 1.

Everything per key is elementwise, so that XLA and the selection kernel run the same lines.
"""

import jax
import jax.numpy as jnp
from jax import lax

PLANES = 4
NATS_PER_LEVEL = 0.5
_FAINTEST = 2**PLANES - 2  # The highest level.
# Times 2**32, as int32: the golden ratio and the plastic number, whose multiples spread evenly.
_PER_KEY = 2654435769 - 2**32
_PER_GROUP = 3242174889 - 2**32
# With this few, no draw is within rounding of a chance, so every backend decides alike.
_DRAWS = 2**16


def seeds_for(low: jax.Array, high: jax.Array) -> jax.Array:
    """For groups whose candidates are `[low, high)`. Moving a segment does not change its draws."""
    return (high - low) * _PER_GROUP - low * _PER_KEY


def sampled_codes(margins: jax.Array, keys: jax.Array, seeds: jax.Array) -> jax.Array:
    """int32, for keys at the positions `keys`."""
    # "Below", rather than "not above", so that a NaN keeps its key.
    below = jnp.where(margins < 0, margins, 0.0)
    levels = jnp.minimum(0.5 - below * (1 / NATS_PER_LEVEL), float(_FAINTEST)).astype(jnp.int32)
    chances = jnp.exp(levels.astype(jnp.float32) * -NATS_PER_LEVEL)
    draws = ((keys * _PER_KEY + seeds) >> 16) & (_DRAWS - 1)
    is_stripe = draws.astype(jnp.float32) + 0.5 < chances * _DRAWS
    return jnp.where(is_stripe, levels + 1, 0)


def log_weights(codes: jax.Array) -> jax.Array:
    """float32: what a stripe's score is raised by."""
    return jnp.maximum(codes.astype(jnp.float32) - 1, 0) * NATS_PER_LEVEL


def likelier(ours: jax.Array, theirs: jax.Array) -> jax.Array:
    """Of two planes [..., planes, W] from the same draws, each key's code at the higher chance."""
    # Bitmasks [..., W]: whether our code is lower, and whether each side has the key as a stripe.
    is_lower = is_ours = is_theirs = jnp.uint32(0)
    for our, their in zip(jnp.unstack(ours, axis=-2), jnp.unstack(theirs, axis=-2), strict=True):
        is_lower = (~our & their) | (~(our ^ their) & is_lower)  # A higher bit overrules.
        is_ours = is_ours | our
        is_theirs = is_theirs | their
    wins = (is_ours & (is_lower | ~is_theirs))[..., None, :]
    return (ours & wins) | (theirs & ~wins)


def by_byte(codes: jax.Array) -> jax.Array:
    """Moves bit `i` of each code to byte `i`. Shifted and joined, eight keys' make an *octet*."""
    # The product has a copy of the code every 7 bits, so bit `8 * i` is bit `i` of copy `i`.
    return (codes * 0x204081) & 0x1010101


def planes_of(octets: jax.Array, planes: int) -> jax.Array:
    """Integers [..., 4 * W] to uint32 [..., planes, W]."""
    each = [(octets >> 8 * plane).astype(jnp.uint8) for plane in range(planes)]
    stacked = jnp.stack(each, -2).reshape(*octets.shape[:-1], planes, -1, 4)
    return lax.bitcast_convert_type(stacked, jnp.uint32)
