"""Grouped-query sparse attention in Triton, and the parts of Native Sparse Attention."""
