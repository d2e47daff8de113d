"""Sparse attention in Triton, for any GPU from SM80. See docs/development/portable.md."""
