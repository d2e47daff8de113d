"""Multi-head latent attention over the rows that the indexer selected."""
