"""A transformers model whose attention runs on our paged cache and operators.

The model's own modules do every projection, norm and MLP. They are called, never patched, so the
same object still runs as transformers wrote it.
"""

import math
from typing import Any

from torch import Tensor

from dsa_backend import models, support
from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.compressed import CompressedLayers
from dsa_backend.offline.embedded.latent import LatentLayers
from dsa_backend.offline.errors import InputError

_LAYERS: dict[str, type[LatentLayers | CompressedLayers]] = {
    "latent": LatentLayers,
    "delta": LatentLayers,
    "compressed": CompressedLayers,
}
_PAGE_ROWS = 64


def check_config(config: Any) -> None:
    try:
        support.describe(config, "the embedded runner", _LAYERS)
    except ValueError as error:
        raise InputError(str(error)) from error


def page_size(config: Any, asked: int | None) -> int:
    """The tokens of a page. It holds whole blocks, and by default 64 rows where there are most."""
    ratios = {layer.compression for layer in models.describe(config) if layer.compression} or {1}
    block = math.lcm(*ratios)
    if asked is not None and asked % block:
        raise InputError(f"block_size must be a multiple of {block} for this model, not {asked}")
    return asked or math.lcm(block, _PAGE_ROWS * min(ratios))


class PagedModel:
    def __init__(self, model: Any, cache: Cache) -> None:
        self.cache = cache
        layers = models.describe(model.config)
        self._layers = _LAYERS[layers[0].kind](model.model, layers, cache)
        self._decoder, self._head = model.model, model.lm_head

    def logits(self, batch: Batch, rows: list[int]) -> Tensor:
        """Cache the batch's tokens, and return the FP32 logits that follow `rows`."""
        hidden = self._layers(self._decoder.embed_tokens(batch.token_ids), batch, rows)
        return self._head(self._decoder.norm(hidden).to(hidden.dtype)).float()
