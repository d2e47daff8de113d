"""The Triton kernels that fill a layer's caches and rotate, on every GPU."""
