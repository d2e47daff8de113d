"""Sparse attention over grouped-query keys and values."""
