"""The key-value cache, and its file."""
