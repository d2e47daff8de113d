"""Times whole vLLM engines: ours beside stock vLLM, which for a converted model is dense."""
