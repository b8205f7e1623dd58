"""Times PyTorch once for each line of input. Another Python runs this file."""

import os
import sys
import time
from collections.abc import Callable

import torch

Work = Callable[[], object]  # No `type` statement, since that Python may be older than ours.


def attention(*arguments: str) -> Work:
    arrays = _arrays(*arguments)
    return lambda: _attend(*arrays)


def gradients(*arguments: str) -> Work:
    arrays = [x.requires_grad_() for x in _arrays(*arguments)]
    d_out = torch.randn_like(arrays[0])
    return torch.enable_grad()(lambda: torch.autograd.grad(_attend(*arrays), arrays, d_out))


def _arrays(
    tokens: str, heads: str, kv_heads: str, head_dim: str, dtype: str
) -> list[torch.Tensor]:
    """Query [1, N, T, D], and key and value [1, K, T, D]."""
    shapes = ((1, int(count), int(tokens), int(head_dim)) for count in (heads, kv_heads, kv_heads))
    return [torch.randn(shape, dtype=getattr(torch, dtype)) for shape in shapes]


def _attend(*arrays: torch.Tensor) -> torch.Tensor:
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*arrays, is_causal=True, enable_gqa=True)


def prefill(name: str, tokens: str, dtype: str, layers: str = "") -> Work:
    """The work of `Llama.prefill`: a cache and the last logits. Its time does not depend on ids."""
    model = _pretrained(name, dtype)
    if layers:
        model.model.layers = model.model.layers[: int(layers)]
    ids = torch.randint(model.config.vocab_size, (1, int(tokens)))
    return lambda: model(ids, use_cache=True, logits_to_keep=1)


def decoding(name: str, context: str, steps: str, dtype: str) -> Work:
    """Greedy steps of transformers' model, after a synthetic cache of `context` tokens."""
    import transformers

    model = _pretrained(name, dtype)
    config = model.config
    cache = transformers.DynamicCache()
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    shape = (2, 1, config.num_key_value_heads, int(context), head_dim)  # Keys, then values.
    for layer in range(config.num_hidden_layers):
        cache.update(*torch.randn(shape, dtype=model.dtype), layer)

    def run() -> None:
        token = torch.zeros((1, 1), dtype=torch.long)
        for _ in range(int(steps)):
            token = model(token, past_key_values=cache).logits.argmax(-1)
        cache.crop(-int(steps))

    return run


def _pretrained(name: str, dtype: str) -> torch.nn.Module:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(os.path.expanduser(name), dtype=dtype)


@torch.no_grad()
def main() -> None:
    makers: dict[str, Callable[..., Work]] = {
        "attention": attention,
        "gradients": gradients,
        "prefill": prefill,
        "decoding": decoding,
    }
    _, name, *arguments = sys.argv
    run = makers[name](*arguments)
    for _ in sys.stdin:
        start = time.perf_counter()
        run()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
