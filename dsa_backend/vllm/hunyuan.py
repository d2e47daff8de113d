"""Hunyuan, whose attention layer is vLLM's and asks for our backend."""

from typing import Any

from dsa_backend.vllm import indexer, saved
from dsa_backend.vllm.internals import patches


def prepare(worker: Any) -> None:
    patches.plug_in("SparseAttnIndexer", indexer.IndexerLayer)
    patches.rename_weights("HYV4ForCausalLM", saved.hunyuan_weight_name)
