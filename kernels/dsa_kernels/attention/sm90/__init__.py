"""Sparse attention on Hopper. `launch.py` runs on the host; the compiler traces the kernels."""
