"""Gives a dense model indexers. See docs/convert.md."""
