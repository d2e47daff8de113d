"""Converted models: architectures of ours, on vLLM's Llama and Qwen3-MoE decoders."""
