"""KDA on a GPU: whole sequences through fla-core, and a Triton decode step over state slots."""
