"""The kernels for Ampere and all that came after, which multiply with mma. Head sizes 16 to 256."""

from anchor_jax.pallas_kernels.ampere.attend import attend_lists
from anchor_jax.pallas_kernels.ampere.options import Options
from anchor_jax.pallas_kernels.mosaic.anchor import score_anchors
from anchor_jax.pallas_kernels.mosaic.columns import lay_out
from anchor_jax.pallas_kernels.mosaic.decode import attend_in_splits
from anchor_jax.pallas_kernels.mosaic.expand import expand_lists
from anchor_jax.pallas_kernels.mosaic.select import select_keys

__all__ = [
    "Options",
    "attend_in_splits",
    "attend_lists",
    "expand_lists",
    "lay_out",
    "score_anchors",
    "select_keys",
]
