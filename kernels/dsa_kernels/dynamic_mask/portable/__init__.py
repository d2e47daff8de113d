"""Dynamic mask attention in Triton, for any GPU from SM80. See docs/dynamic_mask.md."""
