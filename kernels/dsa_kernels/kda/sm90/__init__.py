"""The Hopper kernels of Kimi Delta Attention: the forward pass over whole sequences."""
