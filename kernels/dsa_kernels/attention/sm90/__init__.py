"""Sparse attention on Hopper. See docs/development/kernels.md."""
