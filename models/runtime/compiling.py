"""`jax.jit` for a model's whole pass, with the compiler options that suit its device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax._src.core import trace_state_clean

# On a CPU, XLA gives float32 matmuls to YNNPACK. Its older kernels are a third faster on a prompt's
# tall ones, so leave YNNPACK the reductions alone.
_CPU_FLOAT32 = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}


class ModelJit:
    """Of a function whose first argument is a `Llama`. Only an outermost `jit` can take options."""

    def __init__(self, function: Callable[..., Any], **keywords: Any) -> None:
        self._plain = jax.jit(function, **keywords)
        self._on_cpu = jax.jit(function, compiler_options=_CPU_FLOAT32, **keywords)
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: Any) -> Any:
        return self._for(arguments[0])(*arguments)

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        return self._for(arguments[0]).lower(*arguments)

    def _for(self, model: Any) -> Any:
        weight = model.embed_tokens.get_value()
        if not trace_state_clean():
            return self._plain
        is_on_cpu = isinstance(weight, jax.Array) and next(iter(weight.devices())).platform == "cpu"
        return self._on_cpu if is_on_cpu and model.dtype == "float32" else self._plain
