"""The indexer in Triton, for GPUs without a tuned kernel. See docs/development/portable.md."""
