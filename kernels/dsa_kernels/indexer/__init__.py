"""The indexer: scores the visible keys of each query and keeps the best k."""
