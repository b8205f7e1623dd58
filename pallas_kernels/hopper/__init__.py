"""The kernels for Hopper, which multiply with wgmma. Head sizes 64 to 256."""

from anchor_jax.pallas_kernels.hopper.attend import attend_lists
from anchor_jax.pallas_kernels.hopper.key_gradients import key_gradients
from anchor_jax.pallas_kernels.hopper.options import Options
from anchor_jax.pallas_kernels.hopper.query_gradients import query_gradients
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
    "key_gradients",
    "lay_out",
    "query_gradients",
    "score_anchors",
    "select_keys",
]
