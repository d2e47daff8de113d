"""An engine under HiSparse whose requests arrive prefilled, with their pages on the host."""

import functools
from typing import Any

import torch
from torch import nn

from dsa_backend.bench.engine import contents
from dsa_backend.bench.engine.cases import Engine

_PAGES_AT_ONCE = 1024


def options(engine: Engine) -> dict[str, Any]:
    """For `LLM`. vLLM's second connector stands in for a prefill instance."""
    extras: dict[str, dict[str, Any]] = {
        "HiSparseConnector": {"host_pool_gib": engine.host_bytes / 2**30},
        "DecodeBenchConnector": {"startup_fill": True, "fill_mean": 0},
    }
    connectors = [_connector(name, extra) for name, extra in extras.items()]
    transfer = _connector("MultiConnector", {"connectors": connectors})
    return {"kv_transfer_config": transfer}


def _connector(name: str, extra: dict[str, Any]) -> dict[str, Any]:
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


def randomise_pages(llm: Any) -> None:
    """Index keys share the GPU's pool with the hot buffers, so only their own blocks are filled."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    groups = scheduler.kv_cache_config.kv_cache_groups
    (group,) = (at for at, x in enumerate(groups) if x.layer_names[0].endswith("k_cache"))
    tables = (scheduler.kv_cache_manager.get_block_ids(name)[group] for name in scheduler.requests)
    llm.apply_model(functools.partial(_randomise, [block for table in tables for block in table]))


@torch.inference_mode()
def _randomise(index_blocks: list[int], model: nn.Module) -> None:
    for layer in _offloaded_layers(model):
        host, device = layer.kv_cache, layer.hisparse_cache.view.cache.device
        rows = torch.empty_like(host[:_PAGES_AT_ONCE], device=device)
        contents.randomise_pool(rows)
        for pages in host.split(_PAGES_AT_ONCE):  # no step's time depends on these values
            pages.copy_(rows[: len(pages)])
        if layer.indexer is not None:
            pool = layer.indexer.k_cache.kv_cache
            keys = pool.new_empty((len(index_blocks), *pool.shape[1:]))
            contents.randomise_pool(keys)
            pool[index_blocks] = keys


def hits_and_misses(model: nn.Module) -> tuple[int, int]:
    """Of the selected rows that were not in the GPU's pages, since the last call."""
    runtimes = [layer.hisparse_cache.runtime for layer in _offloaded_layers(model)]
    counters = [runtime.index_group.swap_stats for runtime in runtimes if runtime.is_group_leader]
    hits, misses = map(sum, zip(*(counter.tolist() for counter in counters), strict=True))
    with torch.inference_mode():
        for counter in counters:
            counter.zero_()
    return hits, misses


def _offloaded_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "hisparse_cache", None)]
