"""The backends: their interface, their registry, and which one serves a call."""

from anchor_jax.backends.choice import Implementation, check, check_name, choose, resolve
from anchor_jax.backends.interface import Backend, Shape
from anchor_jax.backends.registry import BACKENDS, named
from anchor_jax.backends.target import Target

__all__ = [
    "BACKENDS",
    "Backend",
    "Implementation",
    "Shape",
    "Target",
    "check",
    "check_name",
    "choose",
    "named",
    "resolve",
]
