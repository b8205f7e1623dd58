"""What sparse prefill costs a model in accuracy, and the setting that costs it least."""

from anchor_jax.evaluation.calibration import calibrate
from anchor_jax.evaluation.measurement import measure
from anchor_jax.evaluation.report import Report

__all__ = ["Report", "calibrate", "measure"]
