"""Llama, Qwen and Mistral models in Flax NNX, with sparse prefill."""

from anchor_jax.models.cache import KVCache
from anchor_jax.models.generation import generate, stream
from anchor_jax.models.llama import Llama
from anchor_jax.models.quantized import Quantized
from anchor_jax.models.tokenizer import Tokenizer

__all__ = ["KVCache", "Llama", "Quantized", "Tokenizer", "generate", "stream"]
