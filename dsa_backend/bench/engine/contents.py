"""Random weights and pages with which the indexers have a real model's work to do."""

import re

import torch
from torch import Tensor, nn

import dsa_kv_cache
from dsa_backend.bench.workloads.lists import waves
from dsa_kernels.formats import FP8_INDEX_BYTES, INDEX_DIM, LATENT_DIM, ROPE_DIM

# Fitted so that, at 32K, neighbours' lists overlap as the `real` ones of the kernel cases do.
_EMBEDDING_SLOPE, _EMBEDDING_NOISE, _ROTARY_SHARE = 0.6, 0.12, 0.2
_EMBEDDING_SIZE = 64.0  # dwarfs what the layers add
_ROWS_AT_ONCE, _VALUES_AT_ONCE = 1 << 16, 1 << 28
_FP8_SCALE = 2.0**-6
_DECODE_COPY = re.compile(r"\bdecode_\w+_weight$")


@torch.inference_mode()
def randomise_weights(model: nn.Module) -> None:
    """vLLM's dummy weights are so small that all scores crowd together, unlike a real model's."""
    torch.manual_seed(0)
    # Only a checkpoint's loader writes these copies for a fused decode. They may hold NaNs.
    copies = [(name, x) for name, x in model.named_buffers() if _DECODE_COPY.search(name)]
    for name, weight in (*model.named_parameters(), *copies):
        if "weight_scale" in name:
            weight.fill_(_FP8_SCALE)
        elif weight.ndim > 1:
            spread = weight.shape[-1] ** -0.5 / (_FP8_SCALE if weight.itemsize == 1 else 1)
            for part in weight.split(max(1, _VALUES_AT_ONCE // weight[0].numel())):
                part.copy_(torch.empty_like(part, dtype=torch.float32).normal_(std=spread))
        elif "norm" in name:
            weight.fill_(name.endswith("weight"))


@torch.inference_mode()
def correlate_neighbours(model: nn.Module) -> None:
    """Make consecutive tokens alike, so that in a prompt that counts up they select alike."""
    for name, weight in model.named_parameters():
        if name.endswith("embed_tokens.weight"):
            _fill_with_waves(weight)
        elif name.endswith("indexer.proj.weight"):
            _damp_rotary_channels(weight[: len(weight) // (INDEX_DIM + 1) * INDEX_DIM])
        elif name.endswith("indexer.wq_b.weight"):
            _damp_rotary_channels(weight)


@torch.inference_mode()
def separate_tokens(model: nn.Module) -> None:
    """Keep tokens unrelated through every layer, so that they spread over keys and experts."""
    for name, weight in model.named_parameters():
        if name.endswith("embed_tokens.weight"):
            weight.normal_(std=_EMBEDDING_SIZE)


@torch.inference_mode()
def randomise_pages(model: nn.Module) -> None:
    for module in model.modules():
        if (pool := getattr(module, "kv_cache", None)) is not None:
            randomise_pool(pool)


def randomise_pool(pool: Tensor) -> None:
    if pool.ndim > 3:  # keys and values
        pool.normal_()
        return
    for pages in pool.split(_ROWS_AT_ONCE // pool.shape[1]):
        slots = torch.arange(pages.shape[0] * pages.shape[1], device=pool.device)
        width = INDEX_DIM if pool.shape[2] == FP8_INDEX_BYTES else LATENT_DIM + ROPE_DIM
        rows = torch.randn(len(slots), width, dtype=torch.bfloat16, device=pool.device)
        if width == INDEX_DIM:
            dsa_kv_cache.write_index_keys(pages, rows, slots)
        else:
            dsa_kv_cache.write_latent(pages, rows[:, :LATENT_DIM], rows[:, LATENT_DIM:], slots)


def _damp_rotary_channels(query_weight: Tensor) -> None:
    """RoPE alone would turn the index queries too fast."""
    rotary = query_weight.unflatten(0, (-1, INDEX_DIM))[:, :ROPE_DIM]
    rotary.copy_(_ROTARY_SHARE * rotary.float())


def _fill_with_waves(embedding: Tensor) -> None:
    features = waves(torch.arange(len(embedding), device=embedding.device), _EMBEDDING_SLOPE)
    directions = torch.randn(features.shape[1], embedding.shape[1], device=embedding.device)
    for rows, part in zip(embedding.split(8192), features.split(8192), strict=True):
        values = part @ directions
        rows.copy_(_EMBEDDING_SIZE * (values + _EMBEDDING_NOISE * torch.randn_like(values)))
