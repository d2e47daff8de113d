"""Grouped-query models that select blocks of tokens.

vLLM builds their sparse layers without asking for a backend. Each model's module has an `adopt`,
which gives such a layer our backend once the model has loaded, and before its caches are planned.
"""

PAGE_SIZE = 128
