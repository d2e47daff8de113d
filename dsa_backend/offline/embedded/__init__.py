"""A small engine that runs a transformers model on our cache and operators."""
