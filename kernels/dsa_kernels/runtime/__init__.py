"""What the operators share: the choice of implementation, compiled kernels, scratch memory."""
