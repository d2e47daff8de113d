"""The steps of the indexer's loss in Triton."""
