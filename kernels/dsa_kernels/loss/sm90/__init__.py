"""The Hopper kernels of the indexer's loss."""
