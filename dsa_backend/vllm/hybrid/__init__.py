"""Models whose sparse layers alternate with KDA layers: GLM without RoPE, and Kimi K3.1."""
