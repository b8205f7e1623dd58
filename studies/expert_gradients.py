"""What the gradient of `Llama.loss` costs at each depth: python -m studies.expert_gradients

A mixture of experts is compared with a dense model whose MLP is as wide as all the experts
together. A model of several kinds of layer is compared with one whose layers are alike. Weights and
tokens are random. Attention and the vocabulary are small, so that the work both share hides little.
"""

import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from anchor_jax.models import Llama, LlamaConfig
from anchor_jax.models.weights import checkpoint
from anchor_jax.models.weights.checkpoint import Weights

_SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
_WIDTH = 128  # Of an expert.
_RANK = 8
_RUNS = 3


class Pair(NamedTuple):
    name: str
    model: LlamaConfig
    plain: LlamaConfig  # With as many weights, but for a router's.


class Job(NamedTuple):
    tokens: int
    adapters: bool = False  # The gradient is theirs alone, and not that of all the weights.
    bits: int | None = None
    dtype: str = "float32"


def mixture(layers: int, chosen: int, experts: int) -> Pair:
    both = _SMALL | {"num_hidden_layers": layers, "intermediate_size": experts * _WIDTH}
    own = {"num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": _WIDTH}
    return Pair(
        f"{chosen} of {experts} experts",
        LlamaConfig.from_dict(both | own | {"model_type": "qwen3_moe"}),
        LlamaConfig.from_dict(both | {"model_type": "qwen3"}),
    )


def of_two_kinds(layers: int) -> Pair:
    both = _SMALL | {"model_type": "gemma3_text", "num_hidden_layers": layers}
    both |= {"intermediate_size": 16 * _WIDTH, "sliding_window": 16}
    return Pair(
        "sliding and global",
        LlamaConfig.from_dict(both | {"sliding_window_pattern": 3}),
        LlamaConfig.from_dict(both | {"sliding_window_pattern": 1}),
    )


def shapes(config: LlamaConfig, job: Job) -> tuple[Weights, Weights, jax.ShapeDtypeStruct]:
    """The tuned weights, the frozen ones and the tokens."""
    weights = checkpoint.abstract(config, job.dtype, bits=job.bits)
    tokens = jax.ShapeDtypeStruct((1, job.tokens), jnp.int32)
    if not job.adapters:
        return weights, {}, tokens
    adapters: Weights = {}
    for module in ("q_proj", "k_proj", "v_proj", "o_proj"):  # Experts have none.
        adapters |= checkpoint.abstract_adapter(config, module, _RANK)
    return adapters, weights, tokens


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.grad, argnums=1)
def gradient(config: LlamaConfig, tuned: Weights, frozen: Weights, tokens: jax.Array) -> jax.Array:
    return Llama(config, tuned | frozen, attention=None).loss(tokens)


def compiled_gradient(config: LlamaConfig, job: Job) -> jax.stages.Compiled:
    return gradient.lower(config, *shapes(config, job)).compile()


def temporaries(compiled: jax.stages.Compiled) -> int:
    memory = compiled.memory_analysis()
    assert memory is not None
    return memory.temp_size_in_bytes


def costs(config: LlamaConfig, job: Job) -> tuple[int, float]:
    """The bytes of its compiled temporaries, and the CPU seconds of its quickest run."""
    compiled = compiled_gradient(config, job)
    random = np.random.default_rng(0)
    arguments = jax.tree.map(lambda x: jnp.asarray(_drawn(random, x), x.dtype), shapes(config, job))
    seconds = []
    for _ in range(_RUNS):
        start = time.process_time()
        gradients = jax.block_until_ready(compiled(*arguments))
        seconds.append(time.process_time() - start)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
    return temporaries(compiled), min(seconds)


def _drawn(random: np.random.Generator, like: jax.ShapeDtypeStruct) -> np.ndarray:
    if jnp.issubdtype(like.dtype, jnp.integer):  # Tokens, or quantized weights.
        return random.integers(256, size=like.shape, dtype=np.uint8)
    centred = random.random(like.shape, np.float32) - 0.5
    # Embeddings and norms are large beside the matrices, so tokens stay apart, as do their routes.
    return centred * 4 if len(like.shape) == 2 else centred / 32


def row(pair: Pair, job: Job) -> str:
    memory, seconds = costs(pair.model, job)
    plain_memory, plain_seconds = costs(pair.plain, job)
    cells = (
        pair.name,
        pair.model.num_hidden_layers,
        job.tokens,
        ("adapters" if job.adapters else "all") + (f", {job.bits} bits" if job.bits else ""),
        f"{memory / 1e6:.1f} MB, {memory / plain_memory:.2f}x",
        f"{seconds:.3f} s, {seconds / plain_seconds:.2f}x",
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    print("| Model | Layers | Tokens | Tuned | Temporaries | CPU time |")
    print("|---" * 6 + "|")
    for pair, job in (
        (mixture(2, 4, 32), Job(32)),
        (mixture(24, 4, 32), Job(32)),
        (mixture(24, 4, 32), Job(32, adapters=True, bits=4)),
        (mixture(24, 4, 4), Job(32, adapters=True, bits=4)),
        (mixture(24, 4, 32), Job(32, adapters=True)),
        (mixture(2, 4, 32), Job(1024)),
        (mixture(4, 2, 4), Job(1024, adapters=True)),
        (mixture(4, 4, 4), Job(1024)),
        (of_two_kinds(6), Job(32)),
        (of_two_kinds(48), Job(32)),
    ):
        print(row(pair, job), flush=True)


if __name__ == "__main__":
    main()
