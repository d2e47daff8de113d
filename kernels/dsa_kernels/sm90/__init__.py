"""Parts that all Hopper kernels share."""
