"""The Hopper kernels of grouped-query sparse attention."""
