"""DeepSeek Sparse Attention for users: a vLLM backend, conversion, generation and fine-tuning.

Importing the package lets transformers load converted models. It imports no other package.
"""

from dsa_backend.models.auto import register_on_import

register_on_import()
