"""Counting tiles, and grouping heads."""

import jax


def ceil_div(x: int, by: int) -> int:
    return -(-x // by)


def spanned(length: int, size: int, lead: int | None = None) -> int:
    """How many tiles `length` rows touch, from `lead` rows into one; None is the worst case."""
    return ceil_div(length + (size - 1 if lead is None else lead), size)


def by_kv_head(x: jax.Array, kv_heads: int) -> jax.Array:
    """[B, T, N, ...] to [B, T, K, N / K, ...]."""
    return x.reshape(*x.shape[:2], kv_heads, -1, *x.shape[3:])
