"""Times PyTorch's causal attention once for each line of input. Another Python runs this file."""

import sys
import time

import torch


def main() -> None:
    tokens, heads, kv_heads, head_dim = map(int, sys.argv[1:5])
    query, key, value = (
        torch.randn(1, count, tokens, head_dim, dtype=getattr(torch, sys.argv[5]))
        for count in (heads, kv_heads, kv_heads)
    )
    for _ in sys.stdin:
        start = time.perf_counter()
        torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
