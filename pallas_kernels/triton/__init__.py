"""Pallas Triton kernels, for the NVIDIA GPUs from Ampere on that the Hopper kernels cannot serve.

They take and return what their namesakes in `mosaic` do. JAX has deprecated Pallas Triton, so
nothing outside this folder imports it.
"""

from anchor_jax.pallas_kernels.triton.anchor import score_anchors
from anchor_jax.pallas_kernels.triton.attend import attend_lists
from anchor_jax.pallas_kernels.triton.expand import expand_lists
from anchor_jax.pallas_kernels.triton.options import CANDIDATES, Options
from anchor_jax.pallas_kernels.triton.select import select_keys, weigh_keys

__all__ = [
    "CANDIDATES",
    "Options",
    "attend_lists",
    "expand_lists",
    "score_anchors",
    "select_keys",
    "weigh_keys",
]
