"""A transformers model whose attention runs on our paged cache and operators.

The model's own modules do every projection, norm and MLP. They are called, never patched, so the
same object still runs as transformers wrote it.
"""

import math
from collections import abc
from typing import Any

from torch import Tensor

from dsa_backend import models
from dsa_backend.offline.embedded.batch import Batch, build_batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.compressed import CompressedLayers
from dsa_backend.offline.embedded.layers import ATTENTIONS, PlainLayers
from dsa_backend.offline.embedded.scheduler import Scheduler, Sequence
from dsa_backend.offline.errors import InputError

STACKS: dict[str, Any] = dict.fromkeys(ATTENTIONS, PlainLayers) | {"compressed": CompressedLayers}
_PAGE_ROWS = 64

# For each chunk: its text's number, its first position, and the logits that follow its tokens.
Logits = abc.Iterator[tuple[int, int, Tensor]]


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
        self._layers = STACKS[layers[0].kind](model.model, layers, cache)
        self._decoder, self._head = model.model, model.lm_head

    def logits(self, batch: Batch, rows: list[int]) -> Tensor:
        """Cache the batch's tokens, and return the FP32 logits that follow `rows`."""
        hidden = self._layers(self._decoder.embed_tokens(batch.token_ids), batch, rows)
        return self._head(self._decoder.norm(hidden).to(hidden.dtype)).float()

    def schedule(self, sequences: abc.Iterable[Sequence]) -> Scheduler:
        cache = self.cache
        cache.release_all()  # an earlier run may have been interrupted
        return Scheduler(sequences, cache, cache.states.num_slots, cache.max_step_tokens)

    def replay(self, texts: abc.Sequence[list[int]], prompt_lengths: abc.Sequence[int]) -> Logits:
        """Run as if the tokens that follow each text's prompt had been sampled."""
        pairs = enumerate(zip(texts, prompt_lengths, strict=True))
        scheduler = self.schedule([Sequence(n, text[:end], len(text)) for n, (text, end) in pairs])
        while chunks := scheduler.next_chunks():
            batch = build_batch(chunks, self.cache)
            logits = self.logits(batch, list(range(len(batch.token_ids))))
            for sequence, start, stop in chunks:
                rows = batch.rows[sequence.id]
                yield sequence.id, start, logits[rows.start : rows.stop]
                if stop == sequence.max_length:
                    scheduler.finish(sequence)
                elif stop == len(sequence.token_ids):
                    sequence.token_ids.append(texts[sequence.id][stop])
