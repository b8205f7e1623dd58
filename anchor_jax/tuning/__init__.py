"""Fine-tuning from forward passes alone: QuZO (Zhou et al., EMNLP 2025)."""

from anchor_jax.tuning.parts import merge, split
from anchor_jax.tuning.quzo import make_step

__all__ = ["make_step", "merge", "split"]
