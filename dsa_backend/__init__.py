"""DeepSeek Sparse Attention for users: a vLLM backend, offline generation and benchmarks."""
