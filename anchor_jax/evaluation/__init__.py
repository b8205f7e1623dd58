"""Compares sparse prefill with dense attention, on real models."""
