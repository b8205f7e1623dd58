"""Answers a file of records, for `anchor-jax generate --data`."""
