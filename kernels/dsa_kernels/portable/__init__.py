"""What the operators' Triton kernels share. See docs/portable.md."""
