"""Llama, Qwen and Mistral models in Flax NNX, with sparse prefill."""

from anchor_jax.core.cache import KVCache
from anchor_jax.models.calibration import Calibration
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.decoder.llama import Llama
from anchor_jax.models.runtime.generation import generate, stream
from anchor_jax.models.tokenizer import Tokenizer
from anchor_jax.models.weights.quantized import Quantized

__all__ = [
    "Calibration",
    "KVCache",
    "Llama",
    "LlamaConfig",
    "Quantized",
    "Tokenizer",
    "generate",
    "stream",
]
