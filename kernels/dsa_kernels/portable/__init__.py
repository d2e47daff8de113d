"""What the operators' Triton kernels share. See docs/development/portable.md."""
