"""A transformers model whose attention runs on our paged cache and operators.

The model's own modules do every projection, norm and MLP. They are called, never patched, so the
same object still runs as transformers wrote it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dsa_backend import projections
from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.compressed import CompressedLayers
from dsa_backend.offline.embedded.latent import LatentLayers
from dsa_backend.offline.errors import InputError

_LAYERS: dict[str, type[LatentLayers | CompressedLayers]] = {
    "deepseek_v32": LatentLayers,
    "glm_moe_dsa": LatentLayers,
    "deepseek_v4": CompressedLayers,
    "kimi_linear": LatentLayers,
}
_PAGE_ROWS = 64


def check_config(config: Any) -> None:
    if obstacle := projections.config_obstacle(config, "the embedded runner", _LAYERS):
        raise InputError(obstacle)


def page_size(config: Any, asked: int | None) -> int:
    """The tokens of a page. It holds whole blocks, and by default 64 rows where there are most."""
    ratios = getattr(config, "compress_rates", {"tokens": 1}).values()
    block = math.lcm(*ratios)
    if asked is not None and asked % block:
        raise InputError(f"block_size must be a multiple of {block} for this model, not {asked}")
    return asked or math.lcm(block, _PAGE_ROWS * min(ratios))


def page_bytes(model: Any, size: int, dtype: torch.dtype) -> int:
    """What one page takes in all layers. Windows and states do not grow, and are not counted."""
    device = torch.device("meta")
    cache = Cache(1, size, dtype=dtype, device=device, max_sequences=1, max_step_tokens=1)
    PagedModel(model, cache)
    return sum(pages.stride(0) * pages.itemsize for pages in cache.paged)


class PagedModel:
    def __init__(self, model: Any, cache: Cache) -> None:
        self.cache = cache
        self.layers = _LAYERS[model.config.model_type](model.model, cache)
        self._decoder, self._head = model.model, model.lm_head

    def logits(self, batch: Batch, rows: list[int]) -> Tensor:
        """Cache the batch's tokens, and return the FP32 logits that follow `rows`."""
        hidden = self.layers(self._decoder.embed_tokens(batch.token_ids), batch, rows)
        return self._head(self._decoder.norm(hidden).to(hidden.dtype)).float()
