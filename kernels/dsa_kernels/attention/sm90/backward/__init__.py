"""The backward pass on Hopper: dQ, dKV and the gradient of the sink."""
