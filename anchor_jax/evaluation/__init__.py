"""What sparse prefill costs a model in accuracy, and the setting that costs it least."""

from anchor_jax.evaluation.calibration import calibrate

__all__ = ["calibrate"]
