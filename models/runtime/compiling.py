"""`jax.jit` for a model's whole pass, with the compiler options that suit its device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax._src.core import trace_state_clean

from anchor_jax.models.decoder.model import Decoder
from anchor_jax.system import hardware

# On a CPU, XLA gives float32 matmuls to YNNPACK. Its older kernels are a third faster on a prompt's
# tall ones, so leave YNNPACK the reductions alone.
_CPU_FLOAT32 = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
# Its bfloat16 ones are twice as fast as either. A CPU that has them runs 512-bit vectors well.
_CPU_BFLOAT16 = {"xla_cpu_prefer_vector_width": 512}


class ModelJit[Result]:
    """Of a function whose first argument is a model. Only an outermost `jit` can take options.

    The keywords are `jax.jit`'s.
    """

    def __init__(self, function: Callable[..., Result], **keywords: Any) -> None:
        self._plain = jax.jit(function, **keywords)
        self._in_float32 = jax.jit(function, compiler_options=_CPU_FLOAT32, **keywords)
        self._in_bfloat16 = jax.jit(function, compiler_options=_CPU_BFLOAT16, **keywords)
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Any) -> Result:
        return self._for(arguments[0])(*arguments)

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        return self._for(arguments[0]).lower(*arguments)

    def _for(self, model: Decoder) -> jax.stages.Wrapped:
        weight = model.embed_tokens.get_value()
        if not trace_state_clean():
            return self._plain
        if not (isinstance(weight, jax.Array) and next(iter(weight.devices())).platform == "cpu"):
            return self._plain
        return self._on_cpu(model)

    def _on_cpu(self, model: Decoder) -> jax.stages.Wrapped:
        if model.dtype == "float32":
            return self._in_float32
        return self._in_bfloat16 if hardware.is_faster_in_bfloat16() else self._plain


class PrefillJit[Result](ModelJit[Result]):
    """Of a function whose passes multiply in the model's `product_dtype`.

    That depends on the weights' values, so under another `jit` they multiply in its `dtype`.
    """

    def __init__(self, function: Callable[..., Result], **keywords: Any) -> None:
        @functools.wraps(function)
        def rounding(model: Decoder, *arguments: object) -> Result:
            return function(model._rounding(), *arguments)

        super().__init__(function, **keywords)
        self._rounding = jax.jit(rounding, compiler_options=_CPU_BFLOAT16, **keywords)

    def _on_cpu(self, model: Decoder) -> jax.stages.Wrapped:
        return self._rounding if model.product_dtype != model.dtype else super()._on_cpu(model)
