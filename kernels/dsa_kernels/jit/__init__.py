"""Compile the Hopper kernels, keep them on disk, and load and launch them."""
