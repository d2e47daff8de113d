"""Dynamic mask attention. See docs/dynamic_mask.md."""
