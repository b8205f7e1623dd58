"""Long-context decoders in Flax NNX, with sparse prefill."""

from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.models.calibration import Calibration
from anchor_jax.models.config import LlamaConfig
from anchor_jax.models.conversation import Conversation
from anchor_jax.models.runtime.api import generate, stream
from anchor_jax.models.runtime.generation import Generation
from anchor_jax.models.runtime.llama import Llama
from anchor_jax.models.runtime.sampling import checkpoint_sampling
from anchor_jax.models.runtime.scoring import Score, score
from anchor_jax.models.runtime.warm_up import warm_up
from anchor_jax.models.tokenizer import Tokenizer
from anchor_jax.models.weights.quantized import Quantized

__all__ = [
    "Calibration",
    "Conversation",
    "Generation",
    "KVCache",
    "Llama",
    "LlamaConfig",
    "Quantized",
    "Score",
    "Tokenizer",
    "checkpoint_sampling",
    "generate",
    "score",
    "stream",
    "warm_up",
]
