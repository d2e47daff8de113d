"""Grouped-query models that select blocks of tokens.

vLLM builds their sparse layers without asking for a backend. So each model's module adopts such
a layer once the model has loaded, and before its caches are planned.
"""

PAGE_SIZE = 128
