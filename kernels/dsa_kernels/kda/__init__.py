"""Kimi Delta Attention. See docs/kda.md."""
