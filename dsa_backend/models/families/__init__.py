"""One module for each family, with its `FAMILY`. None imports torch or transformers."""
