"""Converted models in transformers. See docs/convert.md."""
