"""The Hopper kernels around selection and attention in a latent layer's decode step."""
